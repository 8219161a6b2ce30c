"""Computes a long chain of recorded work in pieces, so that no graph or kernel grows unbounded."""

import sys
from collections.abc import Hashable
from types import FrameType

from pumice.array.lazy.execution import compute
from pumice.array.lazy.programs import walk
from pumice.array.lazy.tape import MEBIBYTE, Node
from pumice.array.traces import tracing

HEAVY = 192
"""The weight from which a node's work is counted. Weights count what is shared many times over."""
_LEAST_CUT, _ALWAYS_CUT = 64, 192  # operations
_MOST_SPARE_BYTES = 64 * MEBIBYTE
_SPARE_ARRAYS = 4
_MOST_SITES = 1024

_sites: set[Hashable] = set()
"""Where users' code was cut. A loop that is always cut at one place gives pieces that are alike."""


def bound(node: Node) -> None:
    if tracing.active.get() is not None:
        node.weight = 1
        return
    leaves, steps = walk([node])
    spare = [leaf.nbytes for leaf in leaves if leaf.holder is None]
    is_bulky = sum(spare) > max(_MOST_SPARE_BYTES, _SPARE_ARRAYS * max(spare, default=0))
    if not is_bulky and len(steps) < _LEAST_CUT:
        node.weight = len(steps) + len(leaves)
    elif (site := _site()) in _sites or is_bulky or len(steps) >= _ALWAYS_CUT:
        if len(_sites) > _MOST_SITES:
            _sites.clear()
        _sites.add(site)
        compute([node])
    else:
        node.weight = HEAVY


def _site() -> Hashable:
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pumice."):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
