"""`jit`: a function is traced once for each kind of arguments, and then recorded as one node."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from pumice.array import views
from pumice.array.conversion import asarray
from pumice.array.lazy import execution
from pumice.array.lazy.programs import as_op, structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, common_device
from pumice.array.ndarray import Array
from pumice.array.recording import picks_of, stand_in
from pumice.array.traces import tracing, trees
from pumice.array.traces.varying import Floats, Guard, Varying
from pumice.core.dtypes import BOOL
from pumice.core.errors import ArgumentError, TracingError
from pumice.runtime.arrays import DeviceArray

P = ParamSpec("P")
R = TypeVar("R")

_MOST_REPLAYS = 256
_MOST_ALIKE = 16
_DATA = (Array, np.ndarray, np.inexact, DeviceArray)


class _Call(NamedTuple):
    leaves: list[Any]
    tree: trees.Tree | None
    arrays: list[Array]
    floats: list[float]
    key: Hashable


def _take_apart(arguments: Any) -> _Call:
    (leaves, tree), arrays, floats, key = trees.flatten(arguments), [], [], list[Hashable]()
    for leaf in leaves:
        if isinstance(leaf, _DATA):
            arrays.append(x := asarray(leaf))
            key.append((x.shape, x.dtype, x.device, x is leaf))
        elif type(leaf) is float:
            floats.append(leaf)
            key.append(float)
        elif isinstance(leaf, Hashable):
            key.append((type(leaf), leaf))
        else:
            raise ArgumentError(f"jit: a {type(leaf).__name__} is no array, and has no hash")
    return _Call(leaves, tree, arrays, floats, (tree, *key))


class _Replay:
    def __init__(self, function: Callable[..., Any], call: _Call) -> None:
        self._guards: list[Guard] = []
        with tracing.traced() as trace:
            parameters = [stand_in(x) for x in call.arrays]
            inputs = [x.node for x in parameters]
            args, kwargs = trees.unflatten(call.tree, self._stand_ins(call, parameters))
            given = trees.flatten((args, kwargs))
            results, self._tree = trees.flatten(function(*args, **kwargs))
            outputs: list[Node] = []
            self._results = [_result(x, parameters, outputs, trace) for x in results]
        _require_same(given, trees.flatten((args, kwargs)))
        self._assigned = [i for i, x in enumerate(parameters) if x.node is not inputs[i]]
        originals = [leaf for leaf in call.leaves if isinstance(leaf, _DATA)]
        if any(originals[i] is not call.arrays[i] for i in self._assigned):
            raise TracingError("jit: the function assigns to a NumPy array; pass it `asarray(x)`")
        self._first_assigned, self._written = len(outputs), [x for x, _ in trace.written]
        outputs += [parameters[i].node for i in self._assigned] + [x for _, x in trace.written]

        leaves, steps = walk(outputs, trace.is_leaf)
        self._draws = [(counter, x.count) for counter, x in trace.draws.items()]
        inputs += [word.node for x in trace.draws.values() for word in (x.low, x.high)]
        self._late = list(trace.late.values())
        inputs += trace.late
        known = set(inputs)
        around = [node for node in leaves if node not in known]
        holders = [node.holder if node.serial < trace.start else None for node in around]
        self._around = [a if b is None else b for a, b in zip(around, holders, strict=True)]
        self._read, self._work = trace.read, sum(node.work for node in steps)
        structure, self._sizes = structure_of([*inputs, *around], steps, outputs)
        self._op = as_op(getattr(function, "__name__", "jit"), structure)
        self._typed = [(node.shape, node.dtype) for node in outputs]
        self._device = AUTO
        for node in outputs:
            self._device = common_device("jit", self._device, node.device)

    def _stand_ins(self, call: _Call, parameters: Sequence[Array]) -> list[Any]:
        arrays, places = iter(parameters), iter(range(len(call.floats)))

        def stand_in_for(leaf: Any) -> Any:
            if type(leaf) is float:
                return Varying(operator.itemgetter(next(places)), call.floats, self._guards)
            return next(arrays) if isinstance(leaf, _DATA) else leaf

        return list(map(stand_in_for, call.leaves))

    def holds(self, floats: Floats) -> bool:
        is_current = all(array.node is node for array, node in self._read)
        return is_current and all(guard(floats) for guard in self._guards)

    def __call__(self, call: _Call) -> Any:
        targets = [call.arrays[i] for i in self._assigned] + self._written
        if targets:
            self._require_distinct(call.arrays, targets)
        inputs = [x.node for x in call.arrays]
        around = [x.node if isinstance(x, Array) else x for x in self._around]
        execution.compute([*inputs, *around])  # so that each call is the same program
        inputs += [word.node for counter, count in self._draws for word in counter.take(count)]
        inputs += [late(call.floats) for late in self._late]
        operands = (*inputs, *around)
        node = Node((), BOOL, self._device, self._op, operands, self._sizes, self._work, False)
        arrays = picks_of(node, self._typed)
        for target, value in zip(targets, arrays[self._first_assigned :], strict=True):
            views.assign(target, value)
        return trees.unflatten(self._tree, [result(call, arrays) for result in self._results])

    def _require_distinct(self, arguments: Sequence[Array], targets: Sequence[Array]) -> None:
        given = [id(views.base_of(x)) for x in arguments]
        held = (x for x in (*self._around, *self._written) if isinstance(x, Array))
        around = {id(views.base_of(x)) for x in held}
        for base in (id(views.base_of(x)) for x in targets):
            if given.count(base) + (base in around) > 1:
                raise TracingError("jit: the function assigns to an array that it gets twice")


def _require_same(before: tuple[list[Any], Any], after: tuple[list[Any], Any]) -> None:
    if before[1] != after[1] or any(map(operator.is_not, before[0], after[0])):
        raise TracingError(
            "jit: the function changes a list, dict or data class that it was given; "
            "return a new one, or assign to the elements of its arrays"
        )


def _result(
    result: Any, parameters: Sequence[Array], outputs: list[Node], trace: tracing.Trace
) -> Callable[[_Call, Sequence[Array]], Any]:
    """How a call finds `result`. What has to be computed for it joins `outputs`."""
    if isinstance(result, Varying):
        return lambda call, _: result.at(call.floats)
    if not isinstance(result, Array) or trace.is_from_around(result):
        return lambda *_: result
    if (given := next((i for i, x in enumerate(parameters) if x is result), None)) is not None:
        return lambda call, _: call.arrays[given]
    position = len(outputs)
    outputs.append(result.node)
    return lambda _, arrays: arrays[position]


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Trace `function` once, and replay it at the cost of one operation.

    Arrays and floats may change between calls. Another shape, dtype or any other argument traces
    again. Arrays that it reads from around it are followed through assignments to their elements,
    but not when their names are bound to other arrays.
    """
    replays: dict[Hashable, list[_Replay]] = {}
    lock = threading.Lock()

    @functools.wraps(function)
    def replayed(*args: P.args, **kwargs: P.kwargs) -> Any:
        if tracing.active.get() is not None:
            return function(*args, **kwargs)
        call = _take_apart((args, kwargs))
        alike = replays.get(call.key, [])
        if (replay := next((x for x in alike if x.holds(call.floats)), None)) is None:
            replay = _Replay(function, call)
            with lock:
                replays[call.key] = [replay, *alike[: _MOST_ALIKE - 1]]
                if len(replays) > _MOST_REPLAYS:
                    del replays[next(iter(replays))]
        return replay(call)

    return replayed
