"""Multiplies quantised tensors as the bytes that they are stored in.

A product of `(a - a_zero) * a_scale` and `(b - b_zero) * b_scale` becomes one of int8, with int32
sums. The zero points are taken off afterwards, through sums of rows and columns, which is exact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pumice import ops
from pumice.compiler.lower.nodes import base
from pumice.core import dtypes, sizes
from pumice.core.dtypes import INT8, INT32, INT64, UINT8
from pumice.core.features import Features
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, constant, full, is_plain_view, permute, reshape
from pumice.ops import arithmetic
from pumice.ops.arithmetic import bitcast
from pumice.ops.rearranging import repeat

_BYTES = (INT8, UINT8)
_LONGEST_EXACT = 2**31 // 255**2  # a K whose sums cannot wrap
_DEEPEST = 16  # steps from codes to an operand


@dataclass(frozen=True)
class _Coded:
    """`(codes - zero) * scale`. Each parameter is a scalar, or has the rank of the codes."""

    source: Value
    """The bytes that the codes are a view of."""
    views: tuple[p.Primitive, ...] = ()
    zero: Value | None = None
    scale: Value | None = None

    def varies(self, axes: Sequence[int]) -> bool:
        shapes = [sizes.terms(x.shape) for x in (self.zero, self.scale) if x and x.ndim]
        return any(shape[axis] != 1 for shape in shapes for axis in axes)

    def signed(self, source: Value) -> tuple[Value, Value]:
        """Codes of int8 from `source`, which is so too, and their zero point as int32."""
        zero = ops.convert(self.zero, INT32) if self.zero else constant(0, INT32)
        zero = zero - 128 if self.source.dtype == UINT8 else zero
        for view in self.views:
            fill = [ops.cast(zero, INT8)] if isinstance(view, p.Pad) else []
            source = apply(view, source, *fill)
        return source, zero


def _parameter(x: Value) -> Value:
    x = x.inputs[0] if isinstance(x.primitive, p.Broadcast) else x
    return reshape(x, ()) if sizes.fixed_count(x.shape) == 1 else x


def _zero_point(x: Value, dtype: dtypes.DType) -> Value | None:
    """`x` as integers, if each is a number of `dtype`."""
    if x.folds:
        (numbers,) = evaluate([x], {})
        with np.errstate(invalid="ignore"):
            return constant(numbers, INT32) if np.all(numbers.astype(dtype) == numbers) else None
    if not (coded := _coded(x)) or coded.zero or coded.scale or _is_padded(coded):
        return None
    return coded.signed(coded.source)[0] if coded.source.dtype == dtype else None


def _coded(x: Value, depth: int = 0) -> _Coded | None:
    primitive = x.primitive
    if x.dtype in _BYTES and not isinstance(primitive, p.OptimizationBarrier) and not _is_view(x):
        return _Coded(x)
    if depth == _DEEPEST or x.folds or not x.inputs:
        return None
    is_step = isinstance(primitive, p.Cast | p.View) or primitive.name in ("subtract", "multiply")
    if not is_step or not (inner := _coded(x.inputs[0], depth + 1)):
        return None
    match primitive:
        case p.OptimizationBarrier():
            return inner
        case p.Cast(dtype) if not dtypes.is_float(x.inputs[0].dtype):
            return inner if dtypes.is_float(dtype) or dtype in (INT32, INT64) else None
        case p.Elementwise("subtract") if not (inner.zero or inner.scale):
            zero = _zero_point(_parameter(x.inputs[1]), inner.source.dtype)
            return replace(inner, zero=zero) if zero and not _is_padded(inner) else None
        case p.Elementwise("multiply") if dtypes.is_float(x.dtype) and not inner.scale:
            return replace(inner, scale=_parameter(x.inputs[1]))
    return _viewed(inner, x) if _is_view(x) else None


def _is_view(x: Value) -> bool:
    if isinstance(x.primitive, p.Pad):
        return x.inputs[1].folds and not evaluate(x.inputs[1:], {})[0].any()
    return is_plain_view(x) and not x.folds


def _is_padded(coded: _Coded) -> bool:
    return any(isinstance(view, p.Pad) for view in coded.views)


def _viewed(coded: _Coded, view: Value) -> _Coded | None:
    old, new = view.inputs[0].shape, view.shape

    def moved(x: Value | None) -> Value | None:
        """None if the view mixes elements for which `x` differs."""
        match view.primitive:
            case _ if not x or not x.ndim:
                return x
            case p.Broadcast():
                return x
            case p.Permute(axes):
                return permute(x, axes)
            case p.Reshape() if old == new:  # it only names sizes anew
                own = zip(sizes.terms(x.shape), new, strict=True)
                return reshape(x, tuple(1 if size == 1 else other for size, other in own))
            case p.Reshape() if new and old[-1] == new[-1]:
                if sizes.fixed_count(x.shape[:-1]) == 1:
                    return reshape(x, (*[1] * (len(new) - 1), new[-1]))
                if sizes.terms(x.shape) == sizes.terms((*old[:-1], 1)):
                    return reshape(x, (*new[:-1], 1))
        return None

    found = _Coded(
        coded.source, (*coded.views, view.primitive), moved(coded.zero), moved(coded.scale)
    )
    is_whole = bool(found.zero) == bool(coded.zero) and bool(found.scale) == bool(coded.scale)
    return found if is_whole else None


def _operands(value: Value, device: Features) -> tuple[_Coded, _Coded] | None:
    if not isinstance(value.primitive, p.Matmul | p.Convolution) or value.folds:
        return None
    if not (a := _coded(value.inputs[0])) or not (b := _coded(value.inputs[1])):
        return None
    is_conv, shape = isinstance(value.primitive, p.Convolution), value.inputs[1].shape
    summed = range(value.ndim - 1) if is_conv else [value.ndim - 2]
    if a.varies(range(value.ndim) if is_conv else [-1]) or b.varies(summed):
        return None
    if not dtypes.is_float(value.dtype) and value.dtype.itemsize <= 4:
        return a, b
    has_matrices = device.subgroup_matrix and device.subgroup_matrix.byte_k_size
    is_fast = device.byte_dots or has_matrices or not dtypes.is_float(value.dtype)
    return (a, b) if is_fast and sizes.product(shape[i] for i in summed) <= _LONGEST_EXACT else None


def _flipped(codes: Value) -> Value:
    """From uint8 to int8 that are 128 less."""
    return bitcast(codes ^ 0x80, INT8) if codes.dtype == UINT8 else codes


def _is_zero(x: Value) -> bool:
    return x.folds and not evaluate([x], {})[0].any()


def _product(value: Value, a: _Coded, b: _Coded, signed: Mapping[Value, Value]) -> Value:
    (left, a_zero), (right, b_zero) = (
        x.signed(signed.get(x.source) or _flipped(x.source)) for x in (a, b)
    )
    primitive = value.primitive
    assert isinstance(primitive, p.Matmul | p.Convolution)
    total = apply(primitive := replace(primitive, widens=True), left, right)
    if isinstance(primitive, p.Matmul):
        rows, summed = ops.reduce("add", ops.convert(left, INT32), [-1]), [-2]
    else:
        ones = full((*right.shape[:-1], primitive.groups), 1, INT8)
        rows, summed = apply(primitive, left, ones), [*range(right.ndim - 1)]
        rows = (
            rows
            if primitive.groups == 1
            else repeat(rows, total.shape[-1] // primitive.groups, rows.ndim - 1)
        )
    columns = ops.reduce("add", ops.convert(right, INT32) - b_zero, summed)
    # The sums come first, so that the product is the latest kernel, and the rest joins that.
    for zero, sums in ((a_zero, columns), (b_zero, rows)):
        if not _is_zero(zero):
            sums = sums if zero.folds and sums.folds else ops.broadcast_to(sums, total.shape)
            total = -zero * sums + total if zero.folds else -(zero * sums) + total
    if not dtypes.is_float(value.dtype):
        return ops.convert(total, value.dtype)
    wide = dtypes.working(value.dtype)
    result, scales = (
        ops.convert(total, wide),
        [ops.convert(x.scale, wide) for x in (a, b) if x.scale],
    )
    if len(scales) == 2 and all(x.folds for x in scales):
        scales = [scales[0] * scales[1]]
    for scale in scales:
        result *= scale
    return ops.convert(result, value.dtype)


def _rounds(coded: _Coded) -> bool:
    """Whether it has a fixed scale that is no power of two."""
    scale = coded.scale
    return bool(scale and scale.folds and np.any(np.frexp(evaluate([scale], {})[0])[0] != 0.5))


def _by_reciprocal(x: Value, divisor: Value) -> Value | None:
    if not (divisor := _parameter(divisor)).folds:
        return None
    numbers = np.abs(evaluate([divisor], {})[0])
    return x * (1 / divisor) if np.all((numbers > 2.0**-100) & (numbers < 2.0**100)) else None


def _stored(order: Sequence[Value], products: Mapping[Value, tuple[_Coded, _Coded]]) -> set[Value]:
    """The codes that cross from one kernel to another. Each that reads them decodes them."""
    numbers = {value: i for i, value in enumerate(order)}
    found = [coded.source for pair in products.values() for coded in pair]
    for value in (x for x in order if dtypes.is_float(x.dtype) and not x.folds and base(x) is x):
        coded = (x for x in map(_coded, value.inputs) if x and x.scale)
        sources = sorted({x.source for x in coded if _is_made(x.source)}, key=numbers.__getitem__)
        # Of several, the last may go on in the kernel that makes it.
        found += sources[:-1] if isinstance(value.primitive, p.Elementwise | p.Cast) else sources
    return set(filter(_is_made, found))


def _is_made(codes: Value) -> bool:
    return isinstance(codes.primitive, p.Cast) and codes.ndim > 0 and not codes.folds


def multiply_bytes(outputs: Sequence[Value], device: Features, *, is_exact: bool) -> list[Value]:
    order = nodes(outputs)
    products = {value: pair for value in order if (pair := _operands(value, device))}
    if not products:
        return list(outputs)
    stored = _stored(order, products)
    signed: dict[Value, Value] = {}
    inexact = set[Value]()
    """The epilogues of products whose scales are applied last, and so round differently anyway."""
    steps = {base(x.inputs[0]) for x in order if x.primitive == p.Elementwise("saturate")}
    """Those that are rounded to codes."""

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if value in stored:
            codes = _flipped(apply(value.primitive, *inputs))
            kept = arithmetic.coded(codes)
            kept = bitcast(kept, UINT8) ^ 0x80 if value.dtype == UINT8 else kept
            signed[kept] = codes
            return kept
        if value in products and (pair := _operands(apply(value.primitive, *inputs), device)):
            inexact.update([value] * (not is_exact and any(map(_rounds, pair))))
            return _product(value, *pair, signed)
        is_step = isinstance(value.primitive, p.Elementwise | p.Cast | p.Bitcast | p.Reshape)
        if not is_step or inexact.isdisjoint(value.inputs):
            return None
        inexact.add(value)
        is_division = value.primitive.name == "divide" and value in steps
        return _by_reciprocal(*inputs) if is_division else None

    return rewrite(outputs, rule)
