"""What goes into a table: figures that were checked, or a sign that there is none."""

import math
import sys
import traceback

import numpy as np

FAILED = "**FAILED**"
"""Stands for a result of Pumice's that is wrong or missing, and sets the exit status."""


def relative_error(result, expected):
    result, expected = (np.asarray(array, np.float64) for array in (result, expected))
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def checked(result, expected, tolerance):
    """The error, which must be within `tolerance`."""
    error = relative_error(result, expected)
    if not error <= tolerance:
        raise ValueError(f"the result is off by {error:.1e}, and may be by {tolerance:.0e}")
    return error


def attempt(what, action, *arguments, otherwise=math.nan):
    """A failure is printed, and costs only this value."""
    try:
        return action(*arguments)
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__, -3))
        cause = f"{type(error).__name__}: {error}"[:600]
        print(f"{what} failed. {cause}\n{frames}", end="", file=sys.stderr, flush=True)
        return otherwise


def row(name, cells, *arguments):
    return name, *attempt(name, cells, *arguments, otherwise=[FAILED])


def figure(value, digits=2):
    return "-" if math.isnan(value) else f"{value:.{digits}f}"


def milliseconds(seconds):
    return figure(seconds * 1e3, 3 if seconds < 1e-3 else 2)
