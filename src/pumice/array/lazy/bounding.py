"""Computes a long chain of recorded work in pieces, so that no graph or kernel grows unbounded."""

import weakref
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

from pumice.array.lazy import tracing
from pumice.array.lazy.execution import compute
from pumice.array.lazy.programs import walk
from pumice.array.lazy.tape import MEBIBYTE, Node
from pumice.core import callers

HEAVY = 192
"""The weight from which a node's work is counted. Weights count what is shared many times over."""
_LEAST_CUT, _ALWAYS_CUT = 64, 192  # operations
_MOST_SPARE_BYTES = 64 * MEBIBYTE
_SPARE_ARRAYS = 4
_MOST_SITES = 1024

_watched: deque[weakref.ref[Node]] = deque()
_sites: set[Hashable] = set()
"""Where users' code was cut. A loop that is always cut at one place gives pieces that are alike."""


def bound(node: Node) -> None:
    if tracing.active.get() is not None:
        node.weight = 1
        return
    length, is_bulky = _measure(node)
    if not is_bulky and length < _LEAST_CUT:
        return
    if (site := _site()) in _sites or is_bulky or length >= _ALWAYS_CUT:
        if len(_sites) > _MOST_SITES:
            _sites.clear()
        _sites.add(site)
        compute([node])
    else:
        node.weight = HEAVY


def _measure(node: Node) -> tuple[int, bool]:
    """The length of its work, and whether that keeps much dead data. It corrects the weights."""
    leaves, steps = walk([node])
    spare = [leaf.nbytes for leaf in leaves if leaf.shape and leaf.holder is None]
    is_bulky = sum(spare) > max(_MOST_SPARE_BYTES, _SPARE_ARRAYS * max(spare, default=0))
    length = len(steps) + sum([len(step.sizes) for step in steps])  # sizes make a kernel long
    if not is_bulky and length < _LEAST_CUT:
        for x in (node, *node.inputs):
            x.weight = min(x.weight, length + len(leaves)) if x.op else x.weight
    return length, is_bulky


def _large_inputs(node: Node) -> list[Node]:
    inputs = node.inputs[0].inputs if node.inputs and node.inputs[0].picks else node.inputs
    return [x for x in inputs if x.nbytes >= MEBIBYTE and x.count >= _SPARE_ARRAYS * node.count]


def watch(node: Node) -> None:
    """Small results of large arrays, as in a history of losses, must not keep them all alive."""
    if not (large := _large_inputs(node)) or tracing.active.get() is not None:
        return
    _watched.append(weakref.ref(node))
    allowed = max(_SPARE_ARRAYS, _MOST_SPARE_BYTES // max(x.nbytes for x in large))
    for _ in range(min(2, len(_watched) - allowed)):
        with suppress(IndexError):  # another thread was first; or a bad index, which a read raises
            if (old := _watched.popleft()()) is None or old.data is not None:
                continue
            if all(x.holder is not None for x in _large_inputs(old)):
                _watched.append(weakref.ref(old))
            elif old.holder is not None:
                compute([old])


def _site() -> Hashable:
    frame = callers.user_frame()
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
