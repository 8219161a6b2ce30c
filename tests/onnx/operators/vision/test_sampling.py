"""Resizing, warping, borders and rearrangements, at symbolic sizes, against onnxruntime."""

from unittest import mock

import numpy as np
import pytest

import pumice
from pumice.execution.trace import function
from tests.support.running import assert_close, model, normal, reference, session

pytestmark = pytest.mark.parametrize("profile", ["cpu", "gpu"])

PICTURE = "(float[n,4,h,w] x) => (float[?,?,?,?] y)"
SHAPES = (2, 4, 12, 14), (3, 4, 14, 16)


def floats(*numbers):
    return np.array(numbers, np.float32)


def ints(*numbers):
    return np.array(numbers, np.int64)


def resize(mode, transformation="half_pixel", more="", inputs="x, , s"):
    attributes = f'mode="{mode}", coordinate_transformation_mode="{transformation}"{more}'
    return f"y = Resize<{attributes}>({inputs})"


def case(nodes, opset=21, **weights):
    return model(f"{PICTURE} {{ {nodes} }}", opset, **weights)


SIZED, CROPPED = "x, , , s", "x, r, , s"
ROI = floats(0.25, -0.2, 0.8, 1)
CASES = {
    "doubled": case(resize("nearest"), s=floats(1, 1, 2, 3)),
    "nearest thirds": case(resize("nearest", "asymmetric"), s=floats(1, 1, 1 / 3, 0.6)),
    "nearest for nn": case(
        resize("nearest", "tf_half_pixel_for_nn", ', nearest_mode="floor"', "x, r, s"),
        11,
        r=floats(),
        s=floats(1, 1, 1.5, 0.75),
    ),
    "linear": case(resize("linear", "half_pixel_symmetric"), s=floats(1, 1, 1.7, 0.6)),
    "corners": case(resize("linear", "align_corners", ", axes=[3,-2]", SIZED), s=ints(9, 31)),
    "computed sizes": case(
        "t = Shape(x) s = Mul(t, f) " + resize("linear", inputs=SIZED), f=ints(1, 1, 2, 2)
    ),
    "cubic": case(resize("cubic", more=", exclude_outside=1"), s=floats(1, 1, 2, 0.75)),
    "antialias": case(
        resize("linear", more=", antialias=1, axes=[2,3]", inputs=SIZED), s=ints(5, 3)
    ),
    "aspect": case(
        resize("linear", more=', axes=[2,3], keep_aspect_ratio_policy="not_larger"', inputs=SIZED),
        s=ints(32, 32),
    ),
    "crop": case(
        resize("linear", "tf_crop_and_resize", ", axes=[2,3], extrapolation_value=7.0", CROPPED),
        r=ROI,
        s=ints(6, 9),
    ),
    "opset 10": case("y = Resize(x, s)", 10, s=floats(1, 1, 0.6, 1.5)),
    "upsample 7": case('y = Upsample<mode="linear", scales=[1.0,1.0,2.0,1.5]>(x)', 7),
    "upsample 9": case("y = Upsample(x, s)", 9, s=floats(1, 1, 2, 2.5)),
    "edge": case('y = Pad<mode="edge">(x, p)', p=ints(0, 0, 3, -2, 0, 1, 0, 4)),
    "reflect": case('y = Pad<mode="reflect", pads=[0,0,1,3,0,0,2,0]>(x)', 10),
    "wrap": case('y = Pad<mode="wrap">(x, p)', p=ints(0, 0, 2, 4, 0, 0, 3, 1)),
    "tile": case("y = Tile(x, r)", r=ints(2, 1, 1, 3)),
    "depth to space": case('y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
    "space to depth": case("y = SpaceToDepth<blocksize=2>(x)"),
    "triangle": case("y = Trilu<upper=0>(x, k)", k=np.int64(-2)),
    "crop or pad": case("y = CenterCropPad<axes=[2,3]>(x, s)", s=ints(7, 21)),
    "warp": case(
        "s = Shape(x) b = Shape<end=1>(x) e = Concat<axis=0>(b, u) m = Expand(t, e)"
        'g = AffineGrid(m, s) y = GridSample<padding_mode="reflection">(x, g)',
        t=floats([[0.9, 0.5, 0.1], [-0.4, 1.2, 0.3]]),
        u=ints(2, 3),
    ),
}


def run(profile, text, opset=21, **feeds):
    return session(model(text, opset), profile).run(None, feeds)[0]


def resize_row(profile, node, x, s):
    kind = {"float32": "float", "uint8": "uint8", "int32": "int32"}[x.dtype.name]
    source = model(f"({kind}[n] x) => ({kind}[?] y) {{ {node} }}", s=s)
    return session(source, profile).run(None, {"x": x})[0]


@pytest.mark.parametrize("name", CASES)
def test_one_trace_serves_other_sizes(profile, name):
    loaded = session(CASES[name], profile)
    with mock.patch.object(function, "Trace", wraps=function.Trace) as traces:
        for shape in SHAPES:
            feeds = {"x": normal(*shape)}
            assert_close(loaded.run(None, feeds)[0], reference(CASES[name], feeds)[0])
    assert traces.call_count == 1


def test_padding_that_wraps_several_times(profile):
    """Against NumPy: some releases of onnxruntime read outside the tensor here."""
    source, x = (
        case('y = Pad<mode="wrap">(x, p)', p=ints(0, 0, 2, 40, 0, 0, 3, 19)),
        normal(*SHAPES[0]),
    )
    expected = np.pad(x, [(0, 0), (0, 0), (2, 3), (40, 19)], "wrap")
    assert_close(*session(source, profile).run(None, {"x": x}), expected)


@pytest.mark.parametrize(("scale", "times", "every"), [(300, 300, 1), (300.5, 601, 2)])
def test_nearest_gives_exact_indices(profile, scale, times, every):
    node = resize("nearest", "asymmetric", ', nearest_mode="floor"')
    result = resize_row(profile, node, np.arange(50, dtype=np.int32), floats(scale))
    assert_close(result, np.arange(int(50 * scale)) * every // times)


def test_positions_past_32_bits_are_exact(profile):
    old, new = 70_001, 90_007
    node = resize("nearest", "asymmetric", ', nearest_mode="floor"', SIZED)
    result = resize_row(profile, node, np.arange(old, dtype=np.int32), ints(new))
    assert_close(result, np.arange(new) * old // new)


@pytest.mark.parametrize(("mode", "expected"), [("pytorch_half_pixel", 0), ("half_pixel", 4.5)])
def test_linear_to_one_element(profile, mode, expected):
    node = resize("linear", mode, inputs=SIZED)
    assert resize_row(profile, node, floats(*range(10)), ints(1)).tolist() == [expected]


@pytest.mark.parametrize("scale", [1 / 3, 0.7, 1.3, 2.1, 0.53])
def test_lengths_follow_the_float32_product(profile, scale):
    source = model(
        "(float[n] x) => (int64[1] y) { r = Resize(x, , s) y = Shape(r) }", s=floats(scale)
    )
    loaded = session(source, profile)
    for size in (7, 9, 10, 30, 31, 90, 100):
        feeds = {"x": np.zeros(size, np.float32)}
        assert loaded.run(None, feeds) == reference(source, feeds)


def test_integers_round_and_saturate(profile):
    x, node = np.array([0, 255, 255, 0, 7], np.uint8), resize("cubic")
    exact = resize_row("cpu", node, x.astype(np.float32), floats(2))
    assert exact.min() < -1 and exact.max() > 256
    assert_close(resize_row(profile, node, x, floats(2)), np.clip(np.rint(exact), 0, 255))
    with pytest.raises(pumice.UnsupportedError, match="interpolation of int32"):
        resize_row(profile, node, x.astype(np.int32), floats(2))


def test_a_computed_region_keeps_pictures_apart(profile):
    node = resize("linear", "tf_crop_and_resize", inputs=CROPPED)
    text = f"(float[n,w] x, float[4] q) => (float[?,?] y) {{ r = Abs(q) {node} }}"
    x = floats([0, 1, 2, 3, 4], [np.nan] * 5)
    feeds = {"x": x, "q": floats(0, 0.25, 1, 1)}
    (result,) = session(model(text, s=ints(2, 3)), profile).run(None, feeds)
    assert_close(result, [[1, 2.5, 4], [np.nan] * 3])


@pytest.mark.parametrize("size", [1, 3])
def test_reflection_wider_than_the_axis(profile, size):
    text = '(float[n] x, int64[2] p) => (float[?] y) { y = Pad<mode="reflect">(x, p) }'
    x = normal(size)
    assert_close(run(profile, text, x=x, p=ints(7, 9)), np.pad(x, (7, 9), "reflect"))


def test_diagonals_and_classes_far_out_of_range(profile):
    x, text = normal(3, 4), "(float[a,b] x, int64 k) => (float[a,b] y) { y = Trilu(x, k) }"
    assert_close(run(profile, text, x=x, k=np.array(-(2**40))), x)
    text = "(int64[n] x, int64 d, float[2] v) => (float[?,?] y) { y = OneHot(x, d, v) }"
    feeds = {"x": ints(1, -1, 2**32, -4), "d": np.array(3), "v": floats(0, 1)}
    assert run(profile, text, **feeds).tolist() == [[0, 1, 0], [0, 0, 1], [0] * 3, [0] * 3]
    assert run(profile, text, 9, **feeds).tolist() == [[0, 1, 0], *[[0] * 3] * 3]


def test_sequence_lengths_are_checked(profile):
    text = "(float[t,b] x, int64[b] n) => (float[t,b] y) { y = ReverseSequence(x, n) }"
    loaded, x = session(model(text), profile), floats([0, 3], [1, 4], [2, 5])
    assert loaded.run(None, {"x": x, "n": ints(0, 2)})[0].tolist() == [[0, 4], [1, 3], [2, 5]]
    for wrong in (4, -1):
        with pytest.raises(IndexError):
            loaded.run(None, {"x": x, "n": ints(1, wrong)})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (case("y = Resize(x)"), "exactly one of scales and sizes"),
        (case(resize("linear"), s=floats(1, 1, 0, 2)), "by the scales"),
        (case(resize("area"), s=floats(1, 1, 2, 2)), "mode must be one of"),
        (case(resize("linear", inputs=SIZED), s=ints(2, 4, -1, 3)), "cannot resize"),
        (case("y = SpaceToDepth<blocksize=5>(x)"), "into blocks of 5"),
        (case("y = Tile(x, r)", r=ints(2, 2)), "cannot tile"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_nodes_are_named(profile, source, message):
    with pytest.raises(pumice.Error, match=message):
        session(source, profile).run(None, {"x": normal(*SHAPES[0])})
