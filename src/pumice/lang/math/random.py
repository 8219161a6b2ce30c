"""The Philox generator, over a kernel's values."""

from functools import partial
from typing import cast

from pumice.core.philox import Kit, block, picked
from pumice.ir.kernel import Op
from pumice.lang.value import IrValue, apply, select

KERNEL = Kit(select, IrValue.cast, IrValue.bitcast, partial(apply, Op.MULTIPLY_HIGH))


def philox(*words: IrValue) -> IrValue:
    """One of the four words for a counter of four and a key of two. The last argument picks it."""
    return cast(IrValue, picked(KERNEL, block(KERNEL, words[:4], words[4:6]), words[6]))
