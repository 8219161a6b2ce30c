from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from pumice import ops
from pumice.codegen import spirv
from pumice.core.dtypes import BFLOAT16
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.template import Option
from pumice.lang.mma.tiles import Method
from pumice.runtime.device import Program
from tests.support import devices
from tests.support.running import Compiled, assert_close, normal, variants_of
from tests.support.sweeps import covering


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((300,), (300, 40)),
        ((40, 300), (300,)),
        ((5,), (2, 5, 6)),
        ((2, 3, 9, 5), (5,)),
        ((3, 70), (70, 1000)),
        ((1, 5000), (5000, 8)),
        ((2, 3, 9, 5), (5, 11)),
        ((9, 5), (2, 5, 11)),
        ((2, 1, 9, 5), (3, 5, 11)),
        ((9, 1), (1, 11)),
        ((9, 0), (0, 11)),
        ((0, 5), (5, 11)),
    ],
    ids=str,
)
def test_every_rank_and_broadcast(profile, left, right):
    a, b = normal(*left), normal(*right, seed=1)
    assert_close(Compiled(ops.matmul, profile)(a, b), exact(a, b))


@pytest.mark.parametrize(
    ("profile", "dtype"), [("gpu", "float32"), ("gpu", "float16"), ("small", "float16")]
)
@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
@pytest.mark.parametrize("sizes", [(72, 80, 40), (37, 45, 29)], ids=str)
@covering("profile dtype flips", "sizes flips")
def test_transposed_operands(profile, dtype, flips, sizes):
    m, n, k = sizes
    a, b = normal(2, m, k, dtype=dtype), normal(2, k, n, dtype=dtype, seed=1)
    stored = [x.swapaxes(1, 2).copy() if flip else x for x, flip in zip((a, b), flips, strict=True)]

    def product(*operands):
        pairs = zip(operands, flips, strict=True)
        return ops.matmul(*(ops.transpose(x) if flip else x for x, flip in pairs))

    assert_close(Compiled(product, profile)(*stored), exact(a, b))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_strided_operands_are_read_in_place(dtype):
    a, b = normal(90, 100, dtype=dtype), normal(64, 50, dtype=dtype)

    def product(x, y):
        x = ops.slice_axis(ops.slice_axis(x, 0, 89, 5, -1), 1, 8, 40)
        return ops.matmul(x, ops.slice_axis(ops.slice_axis(y, 0, 0, 64, 2), 1, 1, 50, 3))

    compiled = Compiled(product, "gpu")
    assert_close(compiled(a, b), exact(a[89:5:-1, 8:40], b[::2, 1::3]))
    assert compiled.kernels(a, b) == ["matmul"]


def layer(x, weights, bias, residual):
    """Two results from one store."""
    before = ops.matmul(x, weights) + bias
    return before, ops.relu(before + residual)


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [
        ("gpu", "float16"),
        ("subgroup", "float32"),
        ("registers", "float32"),
        ("small", "float16"),
        ("small", "float64"),
        ("webgpu", "float16"),
        ("cuda", "float16"),
        ("cuda", "float32"),
    ],
)
@pytest.mark.parametrize("sizes", [(200, 136, 520), (131, 67, 1101)], ids=str)
@covering("profile dtype", "sizes")
def test_every_tiling_with_ragged_edges_and_a_fused_store(profile, dtype, sizes):
    m, n, k = sizes
    arrays = [normal(*shape, dtype=dtype) for shape in ((m, k), (k, n), (n,), (m, n))]
    before = exact(*arrays[:2]) + arrays[2]
    choices = variants_of(MatmulTemplate, Compiled(layer, profile), arrays)
    assert len({choice.candidate for choice in choices}) > 1 and any(c.split for c in choices)
    for choice in choices:
        option = Option(choice, 3 if choice.split else 1)
        with mock.patch.object(MatmulTemplate, "options", return_value=[option]):
            results = Compiled(layer, profile)(*arrays)
        tolerance = 1e-5 if choice.candidate.tiling.method is Method.BF16X3 else None
        assert_close(results[0], before, tolerance)
        assert_close(results[1], np.maximum(before + arrays[3], 0), tolerance)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float16", None), ("float64", None)]
)
@pytest.mark.parametrize("flip", [False, True])
def test_ragged_operands_are_packed(dtype, tolerance, flip):
    a, b = normal(2, 515, 69, dtype=dtype), normal(2, 69, 513, dtype=dtype)
    arrays = [x.swapaxes(1, 2).copy() if flip else x for x in (a, b)]

    def product(*operands):
        return ops.matmul(*(ops.transpose(x) if flip else x for x in operands))

    (choice,) = (
        x for x in variants_of(MatmulTemplate, Compiled(product, "subgroup"), arrays) if x.packed
    )
    compiled = Compiled(product, "subgroup")
    with mock.patch.object(MatmulTemplate, "options", return_value=[Option(choice)]):
        assert_close(compiled(*arrays), exact(a, b), tolerance)
        assert compiled.kernels(*arrays) == ["pack", "pack", "matmul"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_symbolic_sizes_from_tiny_to_several_tiles(dtype):
    weights = normal(136, 200, dtype=dtype)
    known = Compiled(
        lambda x: ops.matmul(ops.reshape(x, (x.shape[0], 136)), ops.constant(weights)),
        "gpu",
        symbolic=True,
        precision="exact",
    )
    for rows in (2, 65, 700):
        x = normal(rows, 136, dtype=dtype)
        assert_close(known(x), exact(x, weights))
    assert known.traces == 1


@pytest.mark.parametrize(
    ("profile", "dtype", "precision", "size", "path"),
    [
        ("subgroup", "float16", "exact", 256, "on float16 matrices"),
        ("subgroup", "float32", "half", 256, "on float16 matrices"),
        ("subgroup", "float32", "high", 512, "on bfloat16 matrices"),
        ("subgroup", "float32", "high", 64, "on registers"),
        ("subgroup", "float32", "exact", 512, "on registers"),
        ("small", "float16", "half", 256, "on registers"),
    ],
)
@devices.vulkan_only
def test_the_fastest_path_that_keeps_the_precision(profile, dtype, precision, size, path):
    compiled = Compiled(ops.matmul, profile, precision=precision, features={"cores": 1})
    x = normal(size, size, dtype=dtype)
    assert path in compiled.report(x, x).operations[0].variant


@pytest.mark.parametrize(("precision", "bound"), [("exact", 3e-6), ("high", 1e-5), ("half", 1e-3)])
@pytest.mark.parametrize("signs", [lambda x: x, abs], ids=["mixed", "positive"])
def test_the_precision_contract(precision, bound, signs):
    a, b = signs(normal(40, 4096)), signs(normal(4096, 48))
    features = {"cores": 1}  # so that one workgroup sums the whole depth
    compiled = Compiled(
        lambda x: ops.matmul(x, ops.constant(b)), "subgroup", precision=precision, features=features
    )
    result = compiled(a)
    assert result.dtype == np.float32
    assert_close(result, exact(a, b), bound)
    assert compiled.report(a).weight_bytes == b.nbytes // (2 if precision == "half" else 1)


@devices.vulkan_only
def test_pieces_keep_infinities_nan_and_the_largest_floats():
    compiled = Compiled(ops.matmul, "subgroup", features={"cores": 1})
    a, b = normal(256, 256), normal(256, 256, seed=1) * 100
    a[3, 0], a[4, 5], a[5, 9], b[18, 7], b[0, 9], b[5, 2] = (
        np.inf,
        -np.inf,
        np.nan,
        np.inf,
        -np.inf,
        0,
    )
    a[7, 1] = np.uint32(0x7FFFFFFF).view(np.float32)
    with np.errstate(invalid="ignore"):
        assert_close(compiled(a, b), (a.astype(np.float64)[:, :, None] * b).sum(1), 1e-5)
    assert "bfloat16" in compiled.report(a, b).operations[0].variant
    largest = ml_dtypes.finfo(compiled.device.features.limb_dtype).max.astype(np.float32)
    a, b = np.eye(256, dtype=np.float32) * -(largest * np.float32(1.0039)), np.tanh(b / 100)
    assert_close(compiled(a, b), exact(a, b), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_infinity_reaches_only_its_own_row_and_column(dtype):
    a, b = abs(normal(21, 19, dtype=dtype)) + 1, abs(normal(19, 23, dtype=dtype)) + 1
    a[3, 0], b[18, 7] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_close(Compiled(ops.matmul, "gpu")(a, b), exact(a, b))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64", "bfloat16"])
def test_other_dtypes(dtype):
    a, b = ((normal(*shape) * 1000).astype(dtype) for shape in ((9, 33), (33, 10)))
    assert_close(Compiled(ops.matmul, "gpu")(a, b), exact(a, b))


@devices.vulkan_only
def test_bfloat16_code_is_valid_even_where_it_cannot_run():
    features = {"limb_dtype": BFLOAT16, "cores": 1}
    compiled, codes = Compiled(ops.matmul, "gpu", features=features), []

    def emit_only(kernel, features):
        codes.append(spirv.emit(kernel, features))
        pipeline = mock.Mock(**{"result.return_value.statistics": None})
        return Program(kernel.signature, codes[-1], pipeline, lambda: pipeline)

    compiled.device.compile = emit_only
    report = compiled.report(normal(300, 2000), normal(2000, 264))
    assert "bfloat16" in report.operations[-1].variant
    for code in codes:
        devices.validate(code)
