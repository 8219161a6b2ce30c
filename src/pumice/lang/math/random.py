"""The Philox generator, over a kernel's values."""

from functools import partial
from typing import cast

from pumice.core.philox import Kit, block, picked
from pumice.ir.kernel import Op
from pumice.lang.value import Value, apply, select

KERNEL = Kit(select, Value.cast, Value.bitcast, partial(apply, Op.MULTIPLY_HIGH))


def philox(*words: Value) -> Value:
    """One of the four words for a counter of four and a key of two. The last argument picks it."""
    return cast(Value, picked(KERNEL, block(KERNEL, words[:4], words[4:6]), words[6]))
