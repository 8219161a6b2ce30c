from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.codegen import spirv
from pumice.core.features import MatrixShape
from pumice.kernels.product import Product
from pumice.runtime.device import Program
from tests.support import devices
from tests.support.running import Compiled, assert_close, normal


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


def variants_of(build, arrays):
    compiled = Compiled(*build[:2], **build[2])
    with mock.patch.object(Product, "choose", autospec=True, side_effect=Product.choose) as choose:
        compiled.report(*arrays)
    return choose.call_args.args[0].variants(compiled.device.features)


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [("gpu", "float32"), ("gpu", "float16"), ("subgroup", "float16"), ("small", "float32")],
)
@pytest.mark.parametrize("sizes", [(300, 264, 328), (131, 67, 301)], ids=str)
def test_every_tiling_with_ragged_edges_and_a_fused_store(profile, dtype, sizes):
    m, n, k = sizes
    arrays = [normal(*shape, dtype=dtype) for shape in ((m, k), (k, n), (n,), (m, n))]
    before = exact(*arrays[:2]) + arrays[2]
    choices = variants_of((layer, profile, {}), arrays)
    assert len({choice.candidate for choice in choices}) > 1 and any(c.split for c in choices)
    for choice in choices:
        with mock.patch.object(Product, "choose", return_value=(choice, 3 if choice.split else 1)):
            results = Compiled(layer, profile)(*arrays)
        assert_close(results[0], before)
        assert_close(results[1], np.maximum(before + arrays[3], 0))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_symbolic_sizes_from_tiny_to_several_tiles(dtype):
    weights = normal(136, 200, dtype=dtype)
    known = Compiled(
        lambda x: ops.matmul(ops.reshape(x, (x.shape[0], 136)), ops.constant(weights)),
        "gpu",
        symbolic=True,
    )
    for rows in (2, 65, 700):
        x = normal(rows, 136, dtype=dtype)
        assert_close(known(x), exact(x, weights))
    assert known.traces == 1


@pytest.mark.parametrize("profile", ["gpu", "subgroup", "small"])
def test_float16_takes_the_best_path_that_the_device_has(profile):
    compiled, x = (
        Compiled(ops.matmul, profile, features={"multiprocessors": 1}),
        normal(256, 256, dtype="f2"),
    )
    features = compiled.device.features
    best = (
        "workgroup"
        if features.workgroup_matrices
        else "subgroup"
        if features.subgroup_matrix
        else "registers"
    )
    assert best in compiled.report(x, x).operations[0].variant


@pytest.mark.parametrize(("precision", "bound"), [("exact", 3e-6), ("high", 1e-5), ("half", 1e-3)])
def test_the_precision_contract(precision, bound):
    a, b = normal(40, 4096), normal(4096, 48)
    compiled = Compiled(lambda x: ops.matmul(x, ops.constant(b)), "gpu", precision=precision)
    result = compiled(a)
    assert result.dtype == np.float32
    assert_close(result, exact(a, b), bound)
    assert compiled.report(a).weight_bytes == b.nbytes // (2 if precision == "half" else 1)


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


@pytest.mark.parametrize("symbolic", [False, True])
def test_workgroup_matrix_code_is_valid_even_where_it_cannot_run(symbolic):
    shapes = (MatrixShape(32, 16, 16, 128), MatrixShape(32, 32, 16, 256))
    features = {"workgroup_matrices": shapes, "shared_bytes": 49152, "multiprocessors": 1}
    weights = [ops.constant(normal(*shape, dtype="float16")) for shape in ((328, 264), (264,))]

    def project(x):
        return layer(ops.reshape(x, (x.shape[0], 328)), *weights, ops.slice_axis(x, 1, 0, 264))

    compiled, codes = Compiled(project, "gpu", symbolic=symbolic, features=features), []

    def emit_only(kernel, features):
        codes.append(spirv.emit(kernel, features))
        return Program(kernel, mock.Mock())

    compiled.device.compile = emit_only
    report = compiled.report(normal(1000, 328, dtype="float16"))
    assert "workgroup" in report.operations[-1].variant
    for code in codes:
        devices.validate(code)
