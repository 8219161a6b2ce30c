"""Runs a graph in NumPy. This is the `cpu` device, and how large constants are folded."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfRangeError
from pumice.graph import primitives as p
from pumice.graph.value import Value, compute, in_order


def evaluate(
    outputs: Sequence[Value], known: Mapping[Value, NDArray], resolve: p.Resolve = int
) -> list[NDArray]:
    """Results may be wider than their 16-bit dtype, and may be views of `known` or of constants."""
    order = in_order(outputs, known.__contains__)
    pending = [value for value in order if value not in known]
    users = Counter([*outputs, *(operand for value in pending for operand in value.inputs)])
    arrays = dict(known)
    for value in pending:
        try:
            arrays[value] = compute(value, [arrays[operand] for operand in value.inputs], resolve)
        except OutOfRangeError as error:
            raise OutOfRangeError(f"{value.origin}: {error}") from None
        for operand in value.inputs:
            users[operand] -= 1
            if not users[operand]:
                del arrays[operand]
    return [arrays[output] for output in outputs]
