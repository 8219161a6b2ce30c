"""`loop` and `cond`, which keep their data on the device."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from pumice.array.core.arguments import integer
from pumice.array.core.conversion import WEAK, ArrayLike, duplicate, scalar, to_array
from pumice.array.core.dtypes import result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import picks_of, tracer
from pumice.array.functions.checking import only_if
from pumice.array.functions.info import shape
from pumice.array.functions.manipulation import reshape
from pumice.array.functions.searching import where
from pumice.array.lazy import execution, tracing
from pumice.array.lazy.inference import infer
from pumice.array.lazy.programs import Structure, structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, TapeOp, common_device
from pumice.array.transforms import trees
from pumice.array.transforms.reads import Reads
from pumice.array.transforms.watching import Watcher, watching
from pumice.compiler.lower.recurrences import MOST_STEPS
from pumice.core.dtypes import BOOL, INT32
from pumice.core.errors import ArgumentError, InputError, ShapeError, TracingError
from pumice.core.sizes import Size
from pumice.graph.loops import repeat
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, from_parts, to_parts

State = TypeVar("State")

_MOST_COUNT = 2**31 - 1


def _require_pure(name: str, trace: tracing.TapeTrace) -> None:
    if trace.changed:
        raise TracingError(
            f"{name}: the function assigns to an array from outside; return a new one"
        )


def _is_steady(reads: Reads, earlier: Reads | None) -> bool:
    """The first step may change Python state that it uses, as when it sets something up."""
    reads.join_aliases()
    if (labels := reads.advanced(earlier)) and earlier:
        raise TracingError(
            f"loop: the body changes `{labels[0]}` and also uses it, but it is traced once, so "
            "every step would see the same value; put that in the state, or compute it from `i`"
        )
    return not labels


def _leaves_like(name: str, tree: trees.Tree | None, result: Any, other: str) -> list[Any]:
    if (leaves := trees.aligned(tree, result)) is None:
        raise ArgumentError(f"{name}: the function's result is not nested as {other} is")
    return leaves


def loop(count: int, body: Callable[[Array, State], State], state: State) -> State:
    """`for i in range(count): state = body(i, state)`, with `body` traced once.

    `i` is an int32 array with no axes. `state` is an array, or tuples, lists, dicts or data classes
    of arrays, and each keeps its shape and dtype. The given arrays do not change.
    """
    if (count := integer("loop", count)) > _MOST_COUNT:
        raise InputError(f"loop: {count:,} steps are more than int32 can number")
    leaves, tree = trees.flatten(state)
    current = [to_array(0, INT32), *map(to_array, leaves)]
    if count < 1:
        return trees.unflatten(tree, map(duplicate, current[1:]))  # type: ignore[no-any-return]
    current, reads = _steps(count, body, tree, current, None)
    if reads is not None:
        current, _ = _steps(count - 1, body, tree, current, reads.final())
    return trees.unflatten(tree, current[1:])  # type: ignore[no-any-return]


def _steps(
    count: int,
    body: Callable[..., Any],
    tree: trees.Tree | None,
    current: list[Array],
    earlier: Reads | None,
) -> tuple[list[Array], Reads | None]:
    """The counter and the states afterwards. With the body's reads, if it took only one step."""
    with tracing.traced() as trace, watching("loop", watcher := Watcher(None), [body]):
        turn, *states = map(tracer, current)
        before, following = [x.node for x in (turn, *states)], turn + 1
        results = _leaves_like("loop", tree, body(turn, trees.unflatten(tree, states)), "the state")
        after = [following, *map(_next_state, current[1:], results)]
        draws = trace.draws.values()
        before += [x.low.node for x in draws] + [x.high.node for x in draws]
        outputs = [x.node for x in (*after, *(x.low + x.count for x in draws))]
    _require_pure("loop", trace)
    is_steady = count == 1 or _is_steady(watcher.reads, earlier)
    count = count if is_steady else 1
    found, steps = walk(outputs, trace.is_leaf)
    closed_over = [node for node in found if node not in before]
    structure, sizes = structure_of([*before, *closed_over], steps, outputs)
    op, device = _repeated(structure), AUTO
    for node in outputs:
        device = common_device("loop", device, node.device)

    for done in range(0, count, MOST_STEPS):
        turns = min(MOST_STEPS, count - done)
        firsts = [counter.take(turns * x.count) for counter, x in trace.draws.items()]
        words = [word for same in zip(*firsts, strict=True) for word in same]
        inputs = (*(x.node for x in (*current, *words)), *closed_over)
        typed, work, _ = infer(op, tuple((x.shape, x.dtype) for x in inputs), (*sizes, turns))
        node = Node((), BOOL, device, op, inputs, (*sizes, turns), work, is_light=False)
        current = list(picks_of(node, typed[: len(current)]))
    if trace.is_urgent:
        execution.compute([x.node for x in current])
    return current, None if is_steady else watcher.reads


def _next_state(old: Array, new: ArrayLike) -> Array:
    new = to_array(new, result_type(old, new) if type(new) in WEAK else None)
    if new.shape != old.shape:
        raise ShapeError(f"loop: a state of shape {old.shape} becomes one of shape {new.shape}")
    if new.dtype != old.dtype:
        raise ArgumentError(f"loop: a state of {old.dtype} becomes {new.dtype}; use `astype`")
    return new


@lru_cache(maxsize=1024)
def _repeated(body: Structure) -> TapeOp:
    """Its first inputs are the states, and its last size is the count."""

    def build(inputs: Sequence[AnyValue], sizes: Sequence[Size]) -> tuple[AnyValue, ...]:
        states, closed_over = inputs[: len(body.outputs)], inputs[len(body.outputs) :]

        def step(_: Value, parts: list[Value]) -> tuple[list[Value], list[Value]]:
            return to_parts(body.build([*from_parts(parts, states), *closed_over], sizes[:-1])), []

        return from_parts(repeat(sizes[-1], to_parts(states), step)[0], states)

    return TapeOp("loop", build)


def cond(
    predicate: Any, if_true: Callable[..., State], if_false: Callable[..., State], *operands: Any
) -> State:
    """`if_true(*operands) if predicate else if_false(*operands)`.

    Only the predicate is read back. Under `jit` or `loop` not even that: both branches are
    computed there, so they must give the same shapes and assign to nothing from outside.
    """
    if tracing.repeating() is None or not isinstance(predicate, Array):
        return (if_true if predicate else if_false)(*operands)
    if predicate.size != 1:
        raise InputError(f"cond: a predicate of shape {predicate.shape} is ambiguous; use `where`")
    with tracing.traced(repeats=False) as trace:
        is_true = reshape(predicate, ()) != 0
        with only_if(is_true):
            firsts, tree = trees.flatten(if_true(*operands))
        with only_if(~is_true):
            seconds = _leaves_like("cond", tree, if_false(*operands), "that of the other")
    _require_pure("cond", trace)
    for a, b in zip(map(shape, firsts), map(shape, seconds), strict=True):
        if a != b:
            raise ShapeError(f"cond: the branches give shapes {a} and {b}")
    chosen = map(where, [reshape(predicate, ())] * len(firsts), firsts, seconds)
    return trees.unflatten(tree, map(scalar, chosen))  # type: ignore[no-any-return]
