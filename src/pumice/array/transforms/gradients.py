"""`grad`: a function is recorded at each call, and its gradient is then one more node."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import Context
from typing import Any

import numpy as np

from pumice import autodiff
from pumice.array.core import views
from pumice.array.core.arguments import integers
from pumice.array.core.conversion import OPERANDS, duplicate, to_array
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import picks_of, record
from pumice.array.lazy import execution, tracing
from pumice.array.lazy.programs import Structure, structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, TapeOp, common_device
from pumice.array.transforms import trees
from pumice.array.transforms.parameters import Holder, Member, leaves, parameters
from pumice.core.dtypes import BOOL
from pumice.core.errors import ArgumentError, ShapeError, TracingError
from pumice.core.sizes import Size
from pumice.graph import custom_vjp
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, by_parts, from_parts, to_parts

_BACKWARD_WORK = 3  # with the forward pass, as a multiple of that


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, with what `function` returns before the gradient."""
    numbers = integers("grad", argnums)

    @functools.wraps(function)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if len(set(positions)) < len(numbers):
            raise ArgumentError(f"grad: argnums={argnums} with {len(args)} positional arguments")

        def of_chosen(*chosen: Any) -> Any:
            given = dict(enumerate(args)) | dict(zip(positions, chosen, strict=True))
            return function(*given.values(), **kwargs)

        result, found = _differentiate(of_chosen, tuple(args[i] for i in positions), has_aux)
        return result, found if isinstance(argnums, Sequence) else found[0]

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of `function`, which gives one real number, by the arguments at `argnums`.

    A gradient is nested as its argument is, and that of a module is a dict, by the names of its
    parameters. With `has_aux`, `function` gives the number and anything else, and the new function
    gives the gradient and that.
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, found = both(*args, **kwargs)
        return (found, result[1]) if has_aux else found

    return gradient


def _stop_gradient(x: AnyValue) -> AnyValue:
    return by_parts(custom_vjp.stop_gradient, x)


def stop_gradient(x: Any, /) -> Any:
    """The same values, as constants for `grad`. `x` may be nested."""
    parts, tree = trees.flatten(x)
    if any(isinstance(part, Holder) for part in parts):
        raise ArgumentError("stop_gradient takes arrays: freeze a module, or pass its result")
    stop = functools.partial(record, _stop_gradient, name=tracing.STOP)
    return trees.unflatten(tree, (stop(x) if isinstance(x, Array) else x for x in parts))


def _is_source(place: Member) -> bool:
    if isinstance(place.item, Array | np.ndarray):
        return kind(place.item.dtype) in "fc"
    return isinstance(place.item, float | complex | np.inexact) and not place.is_attribute


@contextmanager
def _holding(
    trace: tracing.TapeTrace, arrays: Sequence[Array], sources: Sequence[Node]
) -> Iterator[list[Node]]:
    """A model's own arrays hold `sources` within `trace`, so that every way to reach them counts.

    Those that are views stand alone meanwhile. Afterwards the list has what each held at the end.
    """
    trace.changed.update((id(x), (x, source)) for x, source in zip(arrays, sources, strict=True))
    after = list[Node]()
    with views.assigning if arrays else nullcontext():
        shown = [(x, x._view) for x in arrays if x._view]
        try:
            for x, _ in shown:
                Context().run(getattr, x, "node")  # outside any trace, it catches up with its base
                x._view = None
            yield after
        finally:
            for x, view in shown:
                x._view = view
    after += [trace.changed.pop(id(x))[1] for x in arrays]


def _differentiate(
    function: Callable[..., Any], arguments: tuple[Any, ...], has_aux: bool
) -> tuple[Any, Any]:
    places, tree = leaves(arguments, opens=False), trees.flatten(arguments)[1]
    plain = {i: to_array(x.item) for i, x in enumerate(places) if _is_source(x)}
    models = {i: parameters(x.item) for i, x in enumerate(places) if isinstance(x.item, Holder)}
    weights = list({id(x): x for own in models.values() for x in own.values()}.values())
    if not (originals := [*weights, *plain.values()]):
        raise ArgumentError("grad: the argument has no floats, or only frozen ones")
    inputs = [x.node for x in originals]

    with tracing.traced(repeats=False) as trace:
        copies = [*map(duplicate, originals)]
        sources = [x.node for x in copies]
        trace.sources.update(sources)
        tracers = dict(zip(plain, copies[len(weights) :], strict=True))
        given = trees.unflatten(tree, (tracers.get(i, x.item) for i, x in enumerate(places)))
        with _holding(trace, weights, sources[: len(weights)]) as finals:
            results, result_tree = _results(function(*given), has_aux)
            returned = [x.node for x in results if isinstance(x, Array)]
        finals += [x.node for x in tracers.values()]
    ends = zip(originals, sources, finals, strict=True)
    written = [
        *trace.changed.values(),
        *((x, last) for x, first, last in ends if last is not first),
    ]
    if any(x is plain[i] is not places[i].item for x, _ in written for i in plain):
        raise TracingError("grad: the function assigns to an argument that is no `Array`")

    arrays = iter(_record(trace, sources, inputs, [*returned, *(node for _, node in written)]))
    results = [next(arrays)._like(x) if isinstance(x, Array) else x for x in results]
    views.assign_all([(target, next(arrays)) for target, _ in written])
    of_weights = {id(x): next(arrays)._like(x) for x in weights}
    found: dict[int, Any] = {i: next(arrays)._like(x) for i, x in plain.items()}
    for i, own in models.items():
        found[i] = {name: of_weights[id(x)] for name, x in own.items()}
    return trees.unflatten(result_tree, results), trees.unflatten(
        tree, map(found.get, range(len(places)))
    )


def _results(result: Any, has_aux: bool) -> tuple[list[Any], trees.Tree | None]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError("grad: with has_aux, the function must return a pair")
    number = result[0] if has_aux else result
    if isinstance(number, tuple | list) or not isinstance(number, OPERANDS):
        raise ArgumentError(
            f"grad: the function must return one number, not a {type(number).__name__}; "
            "for more, pass has_aux=True"
        )
    if (number := to_array(number)).size != 1:
        raise ShapeError(f"grad: the function must return one number, not shape {number.shape}")
    if kind(number.dtype) != "f":
        raise ArgumentError(f"grad: the function must return a real float, not {number.dtype}")
    return trees.flatten((number, result[1]) if has_aux else number)


def _record(
    trace: tracing.TapeTrace,
    sources: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
) -> Sequence[Array]:
    """`outputs`, and the first one's gradients, with `inputs` in the place of `sources`."""
    ends, steps = walk(outputs, lambda node: trace.is_leaf(node) or node in trace.sources)
    closed_over = [node for node in ends if node not in trace.sources]
    structure, sizes = structure_of([*sources, *closed_over], steps, outputs)
    if tracing.active.get() is None:
        execution.compute([*inputs, *closed_over])  # so that each training step is the same program
    device, work = AUTO, _BACKWARD_WORK * sum(node.work for node in steps)
    for node in outputs:
        device = common_device("grad", device, node.device)
    op = _with_gradients(structure, len(sources))
    node = Node((), BOOL, device, op, (*inputs, *closed_over), sizes, work, is_light=False)
    return picks_of(node, [(x.shape, x.dtype) for x in (*outputs, *sources)])


@functools.lru_cache(maxsize=1024)
def _with_gradients(body: Structure, count: int) -> TapeOp:
    """Its first `count` inputs are the sources."""

    def build(inputs: Sequence[AnyValue], sizes: Sequence[Size]) -> tuple[AnyValue, ...]:
        sources, outputs = inputs[:count], list[AnyValue]()

        def forward(parts: list[Value]) -> list[Value]:
            outputs.extend(body.build([*from_parts(parts, sources), *inputs[count:]], sizes))
            return to_parts(outputs)

        results, found = autodiff.gradients(forward, to_parts(sources))
        return (*from_parts(results, outputs), *from_parts(found, sources))

    return TapeOp("grad", build)
