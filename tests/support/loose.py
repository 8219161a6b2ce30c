"""Runs a kernel's elementwise function in NumPy, as loosely as Vulkan lets a GPU.

Lavapipe rounds quotients and roots correctly, and has a close `exp2`. Real GPUs need do neither,
and differ in whether they fuse `fma` and flush subnormal numbers.
"""

import numpy as np

from pumice.ir.interpreter import ARITHMETIC
from pumice.ir.kernel import Op
from pumice.ir.types import dtype_of
from pumice.kernels.functions import FUNCTIONS
from pumice.lang import bare as pl
from tests.support import devices


def _wide(x):
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def _fused(a, b, c):
    """The error of the product comes from halves of the factors, whose products are exact."""
    if a.dtype == np.float32:
        return (_wide(a) * b + c).astype(a.dtype)
    result = a * b + c
    finite = np.isfinite(a) & np.isfinite(b) & np.isfinite(c)  # long doubles are slow with others
    a, b, c = (_wide(x[finite]) for x in (a, b, c))
    a_high, b_high = (x * (2**32 + 1) - (x * (2**32 + 1) - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    result[finite] = np.where(error == 0, product + c, product + c + error)
    return result


class LooseFunction:
    """With `fuses` it also keeps subnormal numbers. Without, it flushes them."""

    def __init__(self, name, *, fuses):
        self._function, self._fuses = FUNCTIONS[name], fuses
        self._random = np.random.default_rng(0)

    def __call__(self, *operands):
        dtype = operands[0].dtype

        def body():
            values = [pl.tensor(i, dtype).load(0)[0] for i in range(len(operands))]
            pl.tensor("result", dtype).store(0, [self._function(*values)])

        kernel = pl.trace("function", 1, devices.real().features, body).kernel
        self._values, self._lanes = {}, np.arange(operands[0].size)
        self._buffers = [x.reshape(1, -1) for x in (*operands, np.empty_like(operands[0]))]
        with np.errstate(all="ignore"):
            self._run(kernel.body, np.full(operands[0].size, True))
        return self._buffers[-1][0]

    def _run(self, block, active):
        for instruction in block:
            operands = [self._values[operand] for operand in instruction.operands]
            if instruction.op is Op.IF:
                for arm, test in zip(instruction.blocks, (operands[0], ~operands[0]), strict=True):
                    self._run(arm, active & test)
            elif instruction.op is Op.STORE:
                memory, index, value = operands
                memory[index[active], self._lanes[active]] = value[active]
            else:
                self._values[instruction] = self._compute(instruction, operands, active)

    def _compute(self, instruction, operands, active):
        dtype = dtype_of(instruction.result)
        match instruction.op:
            case Op.CONSTANT:
                return np.full(active.shape, instruction.attribute, dtype)
            case Op.BUFFER:
                return self._buffers[instruction.attribute]
            case Op.LOCAL:
                return np.zeros((instruction.result.length, active.size), dtype)
            case Op.LOAD:
                return operands[0][np.where(active, operands[1], 0), self._lanes]
            case Op.BITCAST:
                return operands[0].view(dtype)
            case Op.SELECT:
                return np.where(*operands)
        return self._flushed(self._arithmetic(instruction.op, dtype, *map(self._flushed, operands)))

    def _arithmetic(self, op, dtype, *operands):
        x = operands[0]
        match op:
            case Op.CAST:
                return x.astype(dtype)
            case Op.FMA if self._fuses:
                return _fused(*operands)
            case Op.FMA:
                return self._flushed(x * operands[1]) + operands[2]
            case Op.DIVIDE if dtype.kind == "f":
                quotient = self._off(_wide(x) / operands[1], 2.5, dtype)
                huge = abs(operands[1]) > 1 / np.finfo(dtype).smallest_normal
                return np.where(huge, x * np.copysign(0, operands[1]), quotient)
            case Op.SQRT:
                return self._off(np.sqrt(_wide(x)), 3, dtype)
            case Op.EXP2:
                return self._off(np.exp2(_wide(x)), 3 + 2 * abs(x), dtype)
            case Op.LOG2:
                return np.log2(x) + self._signs(x.size).astype(dtype) * 2.0**-21
        return ARITHMETIC[op](*operands)

    def _signs(self, count):
        return self._random.choice([-1, 1], count)

    def _off(self, exact, ulps, dtype):
        """A float that is up to so many ulp away from `exact`, and mostly near that limit."""
        nearest = exact.astype(dtype)
        step = _wide(np.spacing(np.nextafter(abs(nearest), 0)))
        moved = (exact + self._signs(exact.size) * (ulps - 0.5) * step).astype(dtype)
        normal = np.minimum(abs(moved), abs(nearest)) >= np.finfo(dtype).smallest_normal
        return np.where(normal & np.isfinite(moved) & np.isfinite(nearest), moved, nearest)

    def _flushed(self, x):
        if self._fuses or x.dtype.kind != "f":
            return x
        return np.where(abs(x) < np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x)
