"""Runs a graph in NumPy. This is the `cpu` device, and how large constants are folded."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from pumice.core import sizes
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfRangeError, UnsupportedError
from pumice.core.sizes import Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, at_hand, compute, in_order

MOST_PEEKED = 64
"""An input of up to this many elements may decide shapes: each value gets a plan of its own."""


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


def host_array(value: Value) -> NDArray:
    """The elements of `value` while tracing. Sizes stay symbolic where they can."""
    if (array := at_hand(value)) is not None:
        return array
    for source in in_order([value]):
        count = sizes.current(sizes.product(source.shape))
        if isinstance(source.primitive, p.Input) and count > MOST_PEEKED:
            raise UnsupportedError("a size or an option that depends on computed data")
    return evaluate([value], {})[0]


def host_sizes(value: Value) -> list[Size]:
    return list(host_array(value).reshape(-1).tolist())


def host_number(value: Value) -> float:
    (element,) = np.ravel(host_array(value)).tolist()
    return element if isinstance(element, float) else int(element)
