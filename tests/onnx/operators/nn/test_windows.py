"""Convolution and pooling in one, two and three dimensions, against onnxruntime."""

import numpy as np
import pytest

from tests.support.running import assert_close, model, normal, reference, session
from tests.support.sweeps import covering

CONVOLUTIONS = {  # the input, the weights, the attributes
    "1d": ((2, 6, 41), (9, 6, 5), "pads=[2,1], strides=[2], dilations=[2]"),
    "pointwise": ((2, 32, 9, 8), (72, 32, 1, 1), "group=1"),
    "strided pointwise": ((1, 16, 9, 8), (24, 16, 1, 1), "strides=[2,2]"),
    "3x3": ((2, 16, 9, 11), (24, 16, 3, 3), "pads=[1,1,1,1]"),
    "deep": ((1, 64, 5, 5), (16, 64, 3, 3), 'auto_pad="SAME_LOWER", strides=[2,2]'),
    "stem": ((1, 3, 21, 20), (8, 3, 7, 7), "pads=[3,3,2,0], strides=[2,3]"),
    "groups": ((2, 16, 7, 6), (24, 8, 2, 3), 'group=2, auto_pad="SAME_UPPER"'),
    "narrow groups": ((1, 12, 7, 6), (9, 4, 3, 3), "group=3, dilations=[2,1]"),
    "depthwise": ((2, 24, 10, 9), (24, 1, 3, 3), "group=24, pads=[1,1,1,1], strides=[2,1]"),
    "depthwise doubled": ((1, 5, 12, 12), (10, 1, 7, 7), "group=5, pads=[3,3,3,3]"),
    "3d": ((2, 4, 5, 6, 7), (6, 4, 2, 3, 3), "pads=[1,0,1,0,1,1], strides=[1,2,1]"),
    "3d depthwise": ((1, 8, 5, 6, 4), (8, 1, 3, 3, 3), "group=8, pads=[1,1,1,1,1,1]"),
}
POOLS = {
    "1d": ((2, 3, 20), "kernel_shape=[4], strides=[3], pads=[1,2]"),
    "2d": ((1, 8, 11, 12), "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"),
    "overhanging": (
        (2, 3, 10, 9),
        "kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1",
    ),
    "dilated": ((1, 2, 11, 12), "kernel_shape=[2,3], dilations=[3,2]"),
    "same": ((1, 4, 7, 8), 'kernel_shape=[3,4], strides=[2,3], auto_pad="SAME_UPPER"'),
    "3d": ((2, 4, 5, 6, 7), "kernel_shape=[2,3,2], strides=[2,1,2], pads=[0,1,1,1,1,0]"),
}
TYPES = {"float32": "float", "float16": "float16"}


def signature(shape, dtype, symbolic=False):
    sizes = [f"n{axis}" if symbolic and axis != 1 else size for axis, size in enumerate(shape)]
    result = ",".join("?" * len(shape))
    return f"({TYPES[dtype]}[{','.join(map(str, sizes))}] x) => ({TYPES[dtype]}[{result}] y)"


def convolution(name, dtype, stored, symbolic=False):
    """A Relu in front makes the kernel read channels-last."""
    shape, filters, attributes = CONVOLUTIONS[name]
    body = f"{{ r = Relu(x) y = Conv<{attributes}>(r, w, b) }}"
    w, b = (normal(*size, dtype=stored).astype(dtype) for size in (filters, filters[:1]))
    return model(signature(shape, dtype, symbolic) + body, w=w, b=b)


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("profile", "dtype"),
    [("cpu", "float32"), ("small", "float32"), ("gpu", "float16"), ("subgroup", "float16")],
)
@covering("name dtype", "profile dtype")
def test_convolution(profile, dtype, name):
    x = normal(*CONVOLUTIONS[name][0], dtype=dtype)
    (result,) = session(convolution(name, dtype, dtype), profile).run(None, {"x": x})
    (expected,) = reference(convolution(name, "float32", dtype), {"x": x.astype(np.float32)})
    assert_close(result, expected)


@pytest.mark.parametrize("name", ["1d", "3x3", "deep", "groups", "depthwise"])
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_convolution_of_any_size(profile, name):
    source = convolution(name, "float32", "float32", symbolic=True)
    loaded, (_, channels, *space) = session(source, profile), CONVOLUTIONS[name][0]
    for batch, more in ((2, 0), (3, 7), (2, 12)):
        feeds = {"x": normal(batch, channels, *(size + more for size in space))}
        assert_close(*loaded.run(None, feeds), *reference(source, feeds))


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
@pytest.mark.parametrize(("profile", "symbolic"), [("cpu", True), ("gpu", False), ("small", True)])
def test_pooling(profile, symbolic, pool, name):
    shape, attributes = POOLS[name]
    source = model(signature(shape, "float32", symbolic) + f"{{ y = {pool}{attributes}>(x) }}")
    loaded = session(source, profile)
    for more in (0, 1, 2) if symbolic else (0,):
        feeds = {"x": normal(*shape[:2], *(size + more for size in shape[2:]))}
        assert_close(*loaded.run(None, feeds), *reference(source, feeds))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_no_window_starts_in_the_end_padding(profile):
    attributes = "kernel_shape=[3,3,3], strides=[3,3,3], pads=[1,1,1,1,1,1], ceil_mode=1"
    source = model(signature((1, 2, 3, 6, 5), "float32") + f"{{ y = MaxPool<{attributes}>(x) }}")
    (result,) = session(source, profile).run(None, {"x": normal(1, 2, 3, 6, 5)})
    assert result.shape == (1, 2, 2, 3, 2)
