"""Computes a long chain of recorded work in pieces, so that no graph or kernel grows unbounded."""

import math
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from operator import attrgetter

from pumice.array.lazy import tracing
from pumice.array.lazy.execution import compute
from pumice.array.lazy.programs import walk
from pumice.array.lazy.tape import LEAST_CUT, MEBIBYTE, Node
from pumice.core import callers

_ALWAYS_CUT = 256
_MOST_SPARE_BYTES = 64 * MEBIBYTE
_SPARE_ARRAYS = 4
_MOST_SITES = 1024

_nbytes = attrgetter("nbytes")
_watched: deque[weakref.ref[Node]] = deque()
_sites: set[Hashable] = set()
"""Where users' code was cut. A loop that is always cut at one place gives pieces that are alike."""


def bound(node: Node) -> None:
    """For a node that is due. No chain grows faster than the serial numbers, so few are walked."""
    if tracing.active.get() is not None:
        node.due = node.serial + LEAST_CUT
        return
    most = LEAST_CUT if (site := _site()) in _sites else _ALWAYS_CUT
    if node.serial - node.due >= most - LEAST_CUT and (end := _cut(node, most)):
        if len(_sites) > _MOST_SITES:
            _sites.clear()
        _sites.add(site)
        compute([end])


def _cut(node: Node, most: int) -> Node | None:
    """What to compute, if its work is long or keeps much dead data. If not, it is due later."""
    leaves, steps = walk([node])
    length = len(leaves) + len(steps) + sum([len(step.sizes) for step in steps])
    if length >= most or _is_bulky(leaves):
        # An array that is being updated is stored anyway, and a temporary need not be.
        later = reversed(steps[len(steps) // 2 :])
        return next((x for x in later if _is_update(x) and x.holder is not None), node)
    for x in leaves:
        x.due = math.inf
    for x in steps:
        x.due = node.serial + LEAST_CUT - length
    return None


def _is_update(node: Node) -> bool:
    return node.op is not None and node.op.name == "assign"


def _is_bulky(leaves: Sequence[Node]) -> bool:
    """Whether much of their data is dead."""
    spare = [leaf.nbytes for leaf in leaves if leaf.shape and leaf.holder is None]
    return sum(spare) > max(_MOST_SPARE_BYTES, _SPARE_ARRAYS * max(spare, default=0))


def _large_inputs(node: Node) -> list[Node]:
    inputs = node.inputs[0].inputs if node.inputs and node.inputs[0].picks else node.inputs
    least = _SPARE_ARRAYS * node.count
    return [x for x in inputs if x.count >= least and x.nbytes >= MEBIBYTE]


def watch(node: Node) -> None:
    """Small results of large arrays, as in a history of losses, must not keep them all alive."""
    if tracing.active.get() is not None or not (large := _large_inputs(node)):
        return
    _watched.append(weakref.ref(node))
    if (excess := len(_watched) - _SPARE_ARRAYS) <= 0:
        return
    excess = min(2, excess, len(_watched) - _MOST_SPARE_BYTES // max(map(_nbytes, large)))
    for _ in range(excess):
        try:
            old = _watched.popleft()()
            if not old or old.data is not None or (old.shape and old.holder is None):
                continue
            # A number that only other work holds may be part of a chain that is still to be cut.
            is_early = old.holder is None and node.serial - old.serial < _ALWAYS_CUT
            if is_early or all(x.holder is not None for x in _large_inputs(old)):
                _watched.append(weakref.ref(old))
            else:
                compute([old])
        except IndexError:  # another thread was first; or a bad index, which a read raises
            pass


def _site() -> Hashable:
    frame = callers.user_frame()
    return frame.f_code.co_filename, frame.f_lineno, frame.f_lasti
