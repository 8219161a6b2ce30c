"""Runs a graph in NumPy. This folds large constants, and is `cpu` where that does not compile."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from pumice.core import stopping
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfRangeError
from pumice.graph import primitives as p
from pumice.graph.overwriting import Overwriting, readers_first
from pumice.graph.value import Value, compute, in_order


def evaluate(
    outputs: Sequence[Value],
    known: Mapping[Value, NDArray],
    resolve: p.Resolve = int,
    overwriting: Overwriting | None = None,
) -> list[NDArray]:
    """Results may be wider than their 16-bit dtype, and may be views of `known` or of constants."""
    arrays = dict(evaluate_each(outputs, known, resolve, overwriting))
    return [arrays[output] for output in outputs]


def evaluate_each(
    outputs: Sequence[Value],
    known: Mapping[Value, NDArray],
    resolve: p.Resolve = int,
    overwriting: Overwriting | None = None,
) -> Iterator[tuple[Value, NDArray]]:
    """Each as soon as it is there. It is then kept only while another needs it."""
    order, wanted = in_order(outputs, known.__contains__), set(outputs)
    if overwriting:
        order = in_order([*readers_first(order), *outputs], known.__contains__)
    users = Counter([operand for value in order if value not in known for operand in value.inputs])
    users.update(wanted if overwriting else ())  # they stay, so that no update writes over one
    arrays = dict(known)
    for value in order:
        stopping.poll()
        if value not in known:
            result = None
            if overwriting and isinstance(value.primitive, p.UpdateSlice):
                is_last = users[value.inputs[0]] == 1
                result = overwriting.update(value, arrays, resolve, is_last=is_last)
            try:
                operands = (arrays[x] for x in value.inputs)
                arrays[value] = compute(value, [*operands], resolve) if result is None else result
            except OutOfRangeError as error:
                raise OutOfRangeError(f"{value.origin}: {error}") from None
            for operand in value.inputs:
                users[operand] -= 1
                if not users[operand]:
                    del arrays[operand]
        if value in wanted and not overwriting:
            yield value, arrays[value] if users[value] else arrays.pop(value)
    if overwriting:
        yield from ((value, arrays[value]) for value in wanted)


def related(values: Sequence[Value]) -> list[list[Value]]:
    """`values` in groups, of which no two have a computation in common."""
    leaders: dict[Value, Value] = {}

    def leader(value: Value) -> Value:
        while (above := leaders.setdefault(value, value)) is not value:
            leaders[value] = value = leaders[above]
        return value

    for value in in_order(values):
        for operand in (x for x in value.inputs if x.inputs):
            leaders[leader(operand)] = leader(value)
    groups: dict[Value, list[Value]] = {}
    for value in values:
        groups.setdefault(leader(value), []).append(value)
    return list(groups.values())
