"""Numbers that are stored as `(code - zero) * scale`. Scales and zeros broadcast to the codes."""

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, INT8, INT32, UINT8, UINT32, DType
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Size
from pumice.graph.custom_vjp import CustomVJP, Values, differentiating, with_vjp, without_gradient
from pumice.graph.value import (
    SMALL,
    Value,
    broadcast_to,
    constant,
    elementwise,
    in_order,
    permute,
    reshape,
)
from pumice.ops.arithmetic import (
    bitcast,
    cast,
    convert,
    equal,
    maximum,
    minimum,
    optimization_barrier,
    where,
)
from pumice.ops.indexing import take
from pumice.ops.quant import narrow
from pumice.ops.quant.packing import pack, unpack, unpack_less
from pumice.ops.rearranging import repeat
from pumice.ops.reduction import reduce
from pumice.ops.shaping import expand_dims, slice_axis

_WIDEST_WINDOW = 15
_ROUNDING = 1.5 * 2**23  # a float32 that is added to it is rounded, into its last bits
_NO_GRADIENT = (
    "a gradient cannot pass through quantisation: use floats there, or `stop_gradient` before it"
)


def _refuse(*_: Values) -> Values:
    raise UnsupportedError(_NO_GRADIENT)


def _coded(x: Value, *sources: Value) -> Value:
    """`x`, which refuses a gradient for `sources`, or for whatever was quantised on the way to it.

    Integers carry no gradient, so each such mark links to the earlier ones, across the codes.
    """
    if not differentiating.get() or x.footprint is not None:
        return x
    marks = [y for y in in_order([x], _ends_gradients) if _is_mark(y)]
    return with_vjp([x], [x, *sources, *marks], _refuse)[0] if sources or marks else x


def _is_mark(x: Value) -> bool:
    return isinstance(x.primitive, CustomVJP) and x.primitive.rule is _refuse


def _ends_gradients(x: Value) -> bool:
    return _is_mark(x) or (
        isinstance(x.primitive, CustomVJP) and len(x.inputs) == x.primitive.count
    )


def _is_weight(x: Value) -> bool:
    return (x.footprint or 0) > SMALL


def _kept(x: Value) -> Value:
    return optimization_barrier(x) if _is_weight(x) else x


def pick_rows(x: Value, rows: Value | None) -> Value:
    return x if rows is None else take(x, rows, 0)


def widen(x: Value, rows: Value | None = None) -> Value:
    """Codes as int32, or as floats. With `rows`, only those of a tensor of two or more axes.

    Weights stay as small as they are, and the kernels that use them decode them.
    """
    if x.dtype.itemsize >= 4 or dtypes.is_float(x.dtype):
        return pick_rows(x, rows)
    if not _is_weight(x):
        return _decode(pick_rows(x, rows))
    if rows is None and x.ndim > 2 and x.shape[-1] <= _WIDEST_WINDOW:
        # These are filters, and nothing moves what is kept: store them as a conv reads them.
        stored = _decode_weight(permute(x, (*range(2, x.ndim), 1, 0)), None)
        return permute(stored, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)))
    return _decode_weight(x, rows)


def _decode(x: Value) -> Value:
    return narrow.decode(x) if x.dtype in dtypes.NARROW else convert(x, INT32)


def _decode_weight(x: Value, rows: Value | None) -> Value:
    bits = dtypes.bits(x.dtype)
    if bits >= 8:
        return _decode(pick_rows(optimization_barrier(x), rows))
    words = bitcast(pack(bitcast(x, UINT8), bits), INT32 if narrow.is_signed(x.dtype) else UINT32)
    return decode_words(words, x.dtype, x.shape[-1], rows)


def decode_words(words: Value, dtype: DType, length: Size, rows: Value | None = None) -> Value:
    """Rows of `length` codes of `dtype`, packed in int32 if that is signed and else in uint32."""
    codes = _fields(words, dtypes.bits(dtype), length, rows)
    return codes if narrow.is_integer(dtype) else narrow.look_up(codes, dtype)


def widen_packed(data: Value, bits: int, length: Size, rows: Value | None = None) -> Value:
    """As `widen`, for bytes whose last axis holds `length` unsigned codes of `bits` each."""
    if bits == 8:
        return widen(slice_axis(data, data.ndim - 1, 0, length), rows)
    # One load of a word serves all the neighbours that a thread takes.
    return _fields(pack(data, 8) if _is_weight(data) else data, bits, length, rows)


def dequantize_blocks(data: Value, bits: int, scale: Value, zero: Value | None) -> Value | None:
    """Weights of bytes [n, blocks, bytes] with an integer `zero` and a `scale` for each block.

    This is `dequantize`, faster, where it applies. `zero` is the middle code unless it is given.
    """
    count, blocks, length = data.shape
    if bits >= 8 or length % 4 or not _is_weight(data):
        return None
    shape = (count, blocks, 1, 1, 1)
    middle = 2.0 ** (bits - 1) if zero is None else convert(reshape(zero, shape), FLOAT32)
    codes = unpack_less(optimization_barrier(expand_dims(pack(data, 8), [-2, -1])), bits, middle)
    weights = convert(codes, scale.dtype) * _kept(reshape(scale, shape))
    return reshape(weights, (count, blocks * length * 8 // bits))


def _fields(words: Value, bits: int, length: Size, rows: Value | None) -> Value:
    words = _kept(expand_dims(words, [-1]))  # in this order, since a load allows few reshapes
    fields = unpack(pick_rows(words, rows), bits)
    return slice_axis(fields, fields.ndim - 1, 0, length)


def over_blocks(x: Value, axis: int, block: int, length: Size) -> Value:
    """Each element along `axis` repeated `block` times, up to `length` in all."""
    count = x.shape[axis]
    if block < 1 or count != (length + block - 1) // block:
        raise ShapeError(f"{count} blocks of {block} do not cover a size of {length}")
    x = _kept(x)  # a part of a large constant would be folded, repeats and all
    return slice_axis(repeat(x, length if count == 1 else block, axis), axis, 0, length)


def centered(x: Value, zero: Value | None, dtype: DType = INT32) -> Value:
    """`x - zero`, as `dtype`."""
    if x.dtype in (INT8, UINT8) and x.ndim > 1 and x.footprint and not _is_weight(x):
        x = optimization_barrier(x)  # small weights too are multiplied as bytes
    x = convert(widen(x), dtype)
    return x if zero is None else x - broadcast_to(convert(widen(zero), dtype), x.shape)


def dequantize(x: Value, scale: Value, zero: Value | None = None) -> Value:
    """The result has the dtype of `scale`."""
    return _coded(centered(x, zero, scale.dtype)) * broadcast_to(scale, x.shape)


def quantize(x: Value, scale: Value, zero: Value) -> Value:
    """The result has the dtype of `zero`."""
    steps = convert(x, FLOAT32) / broadcast_to(convert(scale, FLOAT32), x.shape)
    return to_codes(steps, zero, zero.dtype)


def to_codes(steps: Value, zero: Value | None, dtype: DType, *, saturate: bool = True) -> Value:
    """The nearest code to `steps` above `zero`. NaN becomes the least integer."""
    return _coded(_nearest(steps, zero, dtype, saturate), steps)


def _nearest(steps: Value, zero: Value | None, dtype: DType, saturate: bool) -> Value:
    if dtypes.is_integer(dtype) and dtype not in dtypes.NARROW and steps.dtype == FLOAT32:
        return _nearest_integer(steps, zero, dtype)
    is_integer = narrow.is_integer(dtype)
    steps = elementwise("round", steps) if is_integer else steps
    if zero is not None:  # adding a zero would turn -0 into 0
        steps -= broadcast_to(0 - convert(widen(zero), steps.dtype), steps.shape)
    if is_integer:
        least, greatest = narrow.integer_limits(dtype)
        steps = where(steps > least, minimum(steps, greatest), least)
    if dtype in dtypes.NARROW:
        return narrow.encode(steps, dtype, saturate=saturate)
    return cast(steps, dtype)


def _nearest_integer(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """Of 8 or 16 bits. It ends most kernels of a quantised model, so it takes few instructions."""
    offset = convert(widen(zero), INT32) if zero else constant(0, INT32)
    least, greatest = (convert(n - offset, FLOAT32) for n in narrow.integer_limits(dtype))
    steps = elementwise("saturate", steps, least, greatest)
    return cast(bitcast(steps + _ROUNDING, INT32) + offset, dtype)


def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """Codes of uint8 that span the elements of `x` and 0, then their scale and their zero."""
    x = convert(x, FLOAT32)
    least = minimum(reduce("minimum", x, range(x.ndim), keepdims=False), 0)
    greatest = maximum(reduce("maximum", x, range(x.ndim), keepdims=False), 0)
    scale = where(equal(least, greatest), 1, (greatest - least) / 255)
    zero = quantize(-least, scale, constant(0, UINT8))
    return quantize(x, scale, zero), without_gradient(scale, _NO_GRADIENT), zero
