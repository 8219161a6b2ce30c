"""`custom_gradient`: a function that brings the gradient of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pumice.array.core.conversion import to_array
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import picks_of, tracer
from pumice.array.functions.creation import zeros_like
from pumice.array.lazy import tracing
from pumice.array.lazy.programs import Structure, structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, TapeOp, serials
from pumice.array.transforms import trees
from pumice.array.transforms.parameters import is_parameter, leaves
from pumice.core.dtypes import BOOL
from pumice.core.errors import ArgumentError, ShapeError, TracingError
from pumice.core.sizes import Size
from pumice.graph.custom_vjp import Values, with_vjp, without_gradient
from pumice.graph.value import full
from pumice.ops.complex.tensor import AnyValue, from_parts, to_parts


def _floats(item: Any, *, opens: bool) -> dict[str, Array]:
    return {x.name: x.item for x in leaves(item, opens=opens) if is_parameter(x)}


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """`function` returns its result, and a function from the gradient of that to the arguments'.

    Those are a tuple, with a gradient or None for each positional argument; a lone array needs no
    tuple. Callers get only the result.
    """
    name = getattr(function, "__name__", "custom_gradient")

    @functools.wraps(function)
    def with_own_gradient(*args: Any, **kwargs: Any) -> Any:
        operands, start = (
            {key: x.node for key, x in _floats(args, opens=True).items()},
            next(serials),
        )
        pair = function(*args, **kwargs)
        if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
            raise ArgumentError(f"{name} must return its result and the function of its gradient")
        result, backward = pair
        outputs = _floats(result, opens=False)
        if not outputs or not tracing.sources():
            return result

        def replaced(arrays: Sequence[Array]) -> Any:
            known = dict(zip(outputs, arrays, strict=True))
            parts = (known.get(x.name, x.item) for x in leaves(result, opens=False))
            return trees.unflatten(trees.flatten(result)[1], parts)

        results = [x.node for x in outputs.values()]
        with tracing.traced(repeats=False) as trace:
            seeds = [*map(tracer, outputs.values())]
            known = [*(x.node for x in seeds), *results]
            found = _gradients(name, backward(replaced(seeds)), len(args), operands)
        if trace.changed:
            raise TracingError(f"{name}: its gradient assigns to an array from outside")
        ends, steps = walk(found, trace.is_leaf)
        kept = [node for node in ends if node not in known]
        structure, sizes = structure_of([*known, *kept], steps, found)
        used = walk(results, lambda node: node.op is None or node.serial < start)[0]
        others = [x for x in used if x.serial < start and x not in operands.values()]
        inputs = (*results, *operands.values(), *others, *kept)
        op = _custom_op(name, structure, len(results), len(others))
        node = Node((), BOOL, AUTO, op, inputs, sizes, sum(x.work for x in steps), is_light=False)
        return replaced(picks_of(node, [(x.shape, x.dtype) for x in results]))

    return with_own_gradient


def _gradients(name: str, given: Any, count: int, operands: dict[str, Node]) -> list[Node]:
    given = given if isinstance(given, tuple) else (given,)
    if len(given) != count:
        raise ArgumentError(f"{name}: {len(given)} gradients for {count} positional arguments")
    by_name, found = {x.name: x.item for x in leaves(given)}, []
    for key, node in operands.items():
        if key not in by_name and given[int(key.partition(".")[0])] is not None:
            raise ArgumentError(f"{name}: no gradient is nested as argument {key} is")
        like = Array(Node(node.shape, node.dtype, node.device))
        gradient = to_array(by_name[key], node.dtype) if key in by_name else zeros_like(like)
        if gradient.shape != node.shape:
            raise ShapeError(
                f"{name}: argument {key} has shape {node.shape}, and its gradient {gradient.shape}"
            )
        found.append(gradient.node)
    return found


@functools.lru_cache(maxsize=1024)
def _custom_op(name: str, backward: Structure, results: int, others: int) -> TapeOp:
    """Its inputs are the results, the operands, what else those came from, and what is kept."""
    reason = f"{name} uses an array that needs a gradient, and is no positional argument of it"

    def build(inputs: Sequence[AnyValue], sizes: Sequence[Size]) -> tuple[AnyValue, ...]:
        end = results + len(backward.outputs)
        outputs, operands, kept = inputs[:results], inputs[results:end], inputs[end + others :]
        refused = [without_gradient(x, reason) for x in to_parts(inputs[end : end + others])]
        first_kept = len(parts := to_parts(operands)) + len(refused)

        def rule(seeds: Values, values: Values, now: Values) -> Values:
            known = (*from_parts(seeds, outputs), *from_parts(values, outputs))
            found = backward.build([*known, *from_parts(now[first_kept:], kept)], sizes)
            return [*to_parts(found), *(full(x.shape, 0, x.dtype) for x in refused)]

        marked = with_vjp(to_parts(outputs), [*parts, *refused, *to_parts(kept)], rule)
        return from_parts(marked, outputs)

    return TapeOp(name, build)
