"""Col2Im, MaxUnpool and DeformConv."""

from pumice import ops
from pumice.core import sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph.host import host_sizes
from pumice.onnx.operators.nn.conv_pool import sliding_of, window_extents, with_bias
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.indexing import scatter
from pumice.ops.vision import patches


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sliding = sliding_of(x, kernel_shape, strides, (), pads, "NOTSET")
    settings = zip(
        x.shape[2:], sliding.window(x, 2).strides, kernel_shape, sliding.padding, strict=True
    )
    space = [(size - 1) * stride + extent - sum(pair) for size, stride, extent, pair in settings]
    shape = (*x.shape[:2], *space) if output_shape is None else tuple(host_sizes(output_shape))
    if indices.shape != x.shape or len(shape) != x.ndim or any(size < 0 for size in shape):
        raise ShapeError(
            f"cannot unpool {describe(x.shape)} by indices {describe(indices.shape)} "
            f"to {describe(shape)}"
        )
    count = sizes.product(shape)
    places = ops.where(indices < 0, count, indices)  # here they do not count from the end
    return ops.reshape(scatter(ops.full((count,), 0, x.dtype), [places], x), shape)


@operator("Col2Im", since=18)
def col2im(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    space, extents = host_sizes(image_shape), [int(size) for size in host_sizes(block_shape)]
    if any(size < 0 for size in space) or any(width < 0 for width in pads):
        raise ShapeError(f"{describe(space)} with pads {list(pads)} is not a shape")
    return patches.fold(x, space, sliding_of(x, extents, strides, dilations, pads, "NOTSET"))


@operator("DeformConv", since=19)
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sliding = sliding_of(
        x, window_extents(weights, kernel_shape), strides, dilations, pads, "NOTSET"
    )
    result = patches.deformable_conv(x, weights, offsets, mask, sliding, group, offset_group)
    return with_bias(result, bias)
