"""Determinants, running log-sums, the batch norm in training, and features."""

import numpy as np
import onnx
import pytest

import pumice
from tests.support.nodes import BOTH, check, onnx_reference, run, symbolic
from tests.support.running import assert_close, normal, reference, session


@BOTH
def test_determinants_of_any_size(profile):
    def peer(_, feeds):
        return [np.linalg.det(feeds["x"].astype(np.float64))]

    shapes = [(3, 4, 4), (5, 9, 9), (2, 1, 1), (2, 0, 0), (0, 3, 3)]
    first, second, *rare = ({"x": normal(*shape)} for shape in shapes)
    check("y = Det(x)", profile, first, second, rare=rare, peer=peer)


@BOTH
def test_determinants_that_need_pivots(profile):
    x = np.float32(
        [
            [[0, 1], [1, 0]],
            [[1e-20, 1], [1, 1]],
            [[0, 1], [0, 2]],
            [[1, 2], [2, 4]],
            [[1, 2], [np.nan, 4]],
        ]
    )
    np.testing.assert_array_equal(run("y = Det(x)", profile, {"x": x}), [-1, -1, 0, 0, np.nan])


@BOTH
def test_log_cum_sum_exp(profile):
    x = normal(3, 9000) * np.float32([[1], [300], [1]])
    x[1, :3], x[2, 700], x[2, 8000] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x.astype(np.float64), 1)
    for result, row in zip(
        run("y = LogCumSumExp<axis=1>(x)", profile, {"x": x}), expected, strict=True
    ):
        assert_close(result, row)


@BOTH
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (15, "y, a, b = BatchNormalization<training_mode=1, "),
        (9, "y, a, b, c, d = BatchNormalization<"),
    ],
)
def test_batch_norm_in_training(profile, opset, node):
    weights = {name: normal(3, seed=seed) ** 2 for seed, name in enumerate("stmv")}
    calls = [{"x": normal(*shape) * 3 + 5} for shape in [(4, 3, 5), (6, 3, 9)]]
    options = {"outputs": "float y,float a,float b", "opset": opset, "fixed": ["x1"]}
    check(node + "momentum=0.7>(x, s, t, m, v)", profile, *calls, **options, **weights)


@BOTH
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf(profile, mode):
    body = f"""y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=3,
        max_skip_count=2, ngram_counts=[0,2,6], pool_int64s=[1,3, 0,1,2,2, 3,0,1],
        ngram_indexes=[4,0,1,3,2], weights=[0.5,2.0,3.0,4.0,5.0]>(x)"""
    shapes = [(3, 40), (4, 25), (2, 2)]
    *calls, short = ({"x": np.random.default_rng(0).integers(0, 4, shape)} for shape in shapes)
    check(body, profile, *calls, rare=[short])


@BOTH
@pytest.mark.parametrize(
    ("node", "peer"),
    [
        ("Scaler<offset=[1.0,2.0,3.0], scale=[2.0,0.5,1.5]>(x)", reference),
        ("Binarizer<threshold=0.5>(x)", onnx_reference),
        ("ArrayFeatureExtractor(x, i)", reference),
    ],
)
def test_features(profile, node, peer):
    feeds = {"x": normal(5, 3)}
    proto = onnx.load_from_string(symbolic(f"y = ai.onnx.ml.{node}", feeds, i=[[2, 0]]))
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    source = proto.SerializeToString()
    assert_close(session(source, profile).run(None, feeds)[0], peer(source, feeds)[0])


def test_a_determinant_needs_square_matrices():
    with pytest.raises(pumice.InputError, match="no square matrices"):
        run("y = Det(x)", "cpu", {"x": normal(2, 3)})
