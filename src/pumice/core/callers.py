"""Finds the user's code on the stack."""

import sys
from types import FrameType


def user_frame() -> FrameType:
    """The innermost frame that is not Pumice's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pumice."):
        frame = frame.f_back
    return frame
