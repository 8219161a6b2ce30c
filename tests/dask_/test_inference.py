"""`pumice.dask.run` on the local schedulers."""

import subprocess
import sys
from unittest import mock

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.dask import from_numpy, run
from tests.dask_.models import LOOKUP, NOISY, dense, dense_feed
from tests.support.running import assert_close, measured, model, normal, reference, session


def on_cpu(source, **options):
    return pumice.InferenceSession(source, device="cpu", **options)


def in_blocks(feed, rows):
    return {name: da.from_array(x, chunks=(rows, *x.shape[1:])) for name, x in feed.items()}


def assert_as_onnxruntime(results, source, feed):
    for result, expected in zip(results, reference(source, feed), strict=True):
        assert result.dtype == expected.dtype
        assert_close(np.asarray(result), expected)


@pytest.fixture
def batches():
    """Gives a function for the number of rows in each call so far."""
    real = pumice.InferenceSession.run
    with mock.patch.object(pumice.InferenceSession, "run", autospec=True, side_effect=real) as spy:
        yield lambda: sorted(len(call.args[2]["x"]) for call in spy.call_args_list)


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_inputs_that_are_chunked_differently(profile):
    feed = dense_feed(23)
    lazy = {"x": da.from_array(feed["x"], (10, 3)), "bias": da.from_array(feed["bias"], (7, 2))}
    y, best = run(session(dense(), profile), None, lazy, batch_size=4)
    assert (y.chunks, best.chunks) == (((10, 10, 3), (3,)), ((10, 10, 3),))
    assert (y.dtype, best.dtype) == (np.float32, np.int64)
    assert_as_onnxruntime(dask.compute(y, best), dense(), feed)


@pytest.mark.parametrize(
    ("batch", "batch_size", "sizes"),
    [("n", None, [3, 10]), ("n", 4, [2, 3, 4, 4]), (4, None, [4] * 4), (1, 1, [1] * 13)],
)
def test_each_row_is_run_once_for_all_outputs(batches, batch, batch_size, sizes):
    feed = dense_feed(13)
    outputs = run(on_cpu(dense(batch)), None, in_blocks(feed, 10), batch_size=batch_size)
    assert batches() == []
    assert_as_onnxruntime(dask.compute(*outputs, scheduler="threads"), dense(), feed)
    assert batches() == sizes


def test_only_the_blocks_and_outputs_that_are_asked_for(batches):
    feed = dense_feed(13)
    (best,) = run(on_cpu(dense()), ["best"], in_blocks(feed, 10))
    assert_close(best[11:].compute(), reference(dense(), feed)[1][11:])
    assert batches() == [3]


@pytest.mark.parametrize("rows", [(0, 3, 0, 2), (0,)])
@pytest.mark.parametrize("batch", ["n", 2])
def test_empty_blocks(batches, rows, batch):
    feed = dense_feed(sum(rows))
    outputs = run(on_cpu(dense(batch)), None, in_blocks(feed, rows))
    assert outputs[0].chunks[0] == rows
    assert_as_onnxruntime(dask.compute(*outputs), dense(), feed)
    assert 0 not in batches()


def test_unknown_chunk_sizes():
    feed, kept = dense_feed(12), np.array([1, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0, 1], bool)
    lazy = {name: da.from_array(x, (4, 2))[da.from_array(kept, 4)] for name, x in feed.items()}
    outputs = run(on_cpu(dense()), None, lazy, batch_size=2)
    assert np.isnan(outputs[0].shape[0])
    assert_as_onnxruntime(dask.compute(*outputs), dense(), {k: x[kept] for k, x in feed.items()})


def test_sizes_of_outputs_follow_the_inputs_or_stay_unknown():
    text = "(float[n,t] x) => (float[n,t] same, float[n,u] twice) {"
    source = model(text + "same = Relu(x)  twice = Concat<axis = 1>(x, x) }")
    feed = {"x": normal(5, 3)}
    same, twice = run(on_cpu(source), None, in_blocks(feed, (2, 0, 3)))
    assert same.shape == (5, 3) and np.isnan(twice.shape[1])
    assert_as_onnxruntime(dask.compute(same, twice), source, feed)


def test_other_inputs_go_whole_to_every_call_as_they_were():
    text = "(float[n,4] x, float[4] gains, float shift) => (float[n,4] y) {"
    source = model(text + "scaled = Mul(x, gains)  y = Add(scaled, shift) }")
    x, gains = normal(7, 4), normal(4)
    expected = x * gains + 2
    (y,) = run(on_cpu(source), None, {"x": da.from_array(x, 3), "gains": gains, "shift": 2})
    gains[:] = 0
    assert_close(y.compute(), expected)


@pytest.mark.parametrize("batch", ["n", 4])
def test_our_chunks_stay_on_the_device(own_gpu, batch):
    feed = dense_feed(207)
    lazy = {name: from_numpy(x) for name, x in in_blocks(feed, (200, 0, 7)).items()}
    outputs = run(pumice.InferenceSession(dense(batch)), None, lazy, batch_size=4)
    with measured() as changes:
        results = dask.compute(*outputs)
    assert changes["dispatches"] and not changes["bytes_downloaded"]
    assert all(isinstance(x, xp.Array) for x in (*results, outputs[0]._meta))
    assert_as_onnxruntime(results, dense(), feed)


@pytest.mark.parametrize("batch", ["n", 4])
def test_bags(batch):
    feed, kept = dense_feed(11), [0, 1, 2, 3, 4, 10]
    rows = db.from_sequence(range(11), partition_size=5).filter(kept.__contains__)
    bags = {"x": rows.map(lambda i: feed["x"][i]), "bias": rows.map(lambda i: [*feed["bias"][i]])}
    results = dask.compute(*run(on_cpu(dense(batch)), None, bags, batch_size=4))
    assert_as_onnxruntime(map(np.stack, results), dense(), {k: x[kept] for k, x in feed.items()})


def test_the_items_of_a_bag_may_differ_in_size_between_batches():
    source, items = model("(float[n,t] x) => (float[n,t] y) { y = Neg(x) }"), [[1], [2, 3], [4]]
    (bag,) = run(on_cpu(source), None, {"x": db.from_sequence(items, 2)}, batch_size=1)
    assert [row.tolist() for row in bag.compute()] == [[-1], [-2, -3], [-4]]


def noise(opened):
    return run(
        opened, ["noise"], {"x": da.zeros((12, 4), dtype="f4", chunks=(4, 4))}, batch_size=2
    )[0]


@pytest.mark.parametrize("attributes", ["", "<seed = 1.0>"])
def test_each_batch_of_each_run_has_its_own_random_numbers(attributes):
    text = f"(float[n,4] x) => (float[n,4] noise) {{ noise = RandomNormalLike{attributes}(x) }}"
    opened = on_cpu(model(text))
    first, second = noise(opened), noise(opened)
    assert len(np.unique(np.concatenate(dask.compute(first, second)))) == 2 * first.size
    np.testing.assert_array_equal(first[8:].compute(), first.compute()[8:])


def test_a_seed_repeats_the_random_numbers():
    same, again, other = (noise(on_cpu(NOISY, seed=seed)).compute() for seed in (1, 1, 2))
    assert (same == again).all() and (same != other).all()


def test_an_error_says_where():
    (y,) = run(on_cpu(LOOKUP), None, in_blocks({"ids": np.arange(8) % 7}, 4), batch_size=1)
    with pytest.raises(IndexError) as caught:
        y.blocks[1].compute()
    assert caught.value.__notes__ == ["in rows 1 to 1 of block 1, on cpu"]


X, BIAS = in_blocks(dense_feed(6), 3).values()
SOME = X[X[:, 0] > -9]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"z": X}, "no input 'z'"),
        ({"x": X.astype("f8")}, r"'x' must be float32 \[n, 4\], got float64 \[6, 4\]"),
        ({"x": BIAS}, r"must be float32 \[n, 4\], got float32 \[6, 3\]"),
        ({"x": X[0]}, r"got float32 \[4\]"),
        ({"x": X[0, 0]}, "no axes"),
        ({"x": X[:5]}, "different numbers of rows"),
        ({"x": SOME, "bias": BIAS.rechunk(2)}, "different numbers of blocks"),
        ({"x": X[:, da.ones(4, dtype=bool, chunks=2)]}, "chunks of unknown sizes"),
        ({"x": normal(6, 4)}, "'x' .* must be a Dask collection too"),
        ({"x": db.from_sequence([1])}, "all arrays or all bags, got Bag for 'x'"),
        (dense_feed(6), "no input is a Dask array"),
    ],
)
def test_bad_inputs_are_refused_at_once(changes, message):
    with pytest.raises(pumice.Error, match=message):
        run(on_cpu(dense()), None, {"x": X, "bias": BIAS} | changes)


@pytest.mark.parametrize(
    ("batch_size", "message"),
    [(0, "positive integer"), (2.0, "positive integer"), (3, "batches of 2 only")],
)
def test_a_bad_batch_size(batch_size, message):
    with pytest.raises(pumice.InputError, match=message):
        run(on_cpu(dense(2)), None, {"x": X, "bias": BIAS}, batch_size=batch_size)


def test_a_path_is_no_session():
    with pytest.raises(pumice.Error, match=r"needs a pumice\.InferenceSession, got str"):
        run("model.onnx", None, {"x": X})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float y) { y = ReduceSum<keepdims = 0>(x) }", "'y' has no axes"),
        ("(seq(float) y) { y = SplitToSequence(x) }", "not a tensor"),
        ("(float[] y) { y = Neg(x) }", "how many axes output 'y' has"),
        ("(float[4,n] y) { y = Transpose(x) }", r"a batch of 3 gave the shape \[4, 3\]"),
        ("(float[n,5] y) { y = Neg(x) }", r"declared float32 \[\?, 5\], but is \[3, 4\]"),
        ("(float[n,m] y) { t = Transpose(x)  y = MatMul(x, t) }", r"rows of shape \(1,\) in one"),
    ],
)
def test_outputs_that_are_no_rows(text, message):
    opened, batch_size = on_cpu(model(f"(float[n,4] x) => {text}")), 2 if "MatMul" in text else 3
    with pytest.raises(pumice.Error, match=message):
        dask.compute(run(opened, None, {"x": X}, batch_size=batch_size))


def test_inputs_with_different_fixed_sizes():
    source = model("(float[1,4] x, float[2,4] z) => (float[2,4] y) { y = Add(x, z) }")
    with pytest.raises(pumice.InputError, match="at different sizes"):
        run(on_cpu(source), None, {"x": X, "z": X})


def test_blocks_of_unknown_sizes_that_differ():
    outputs = run(on_cpu(dense()), None, {"x": SOME, "bias": BIAS.rechunk({0: (2, 4)})})
    with pytest.raises(pumice.InputError, match=r"has 3 rows of input 'x', but [24] of 'bias'"):
        dask.compute(outputs)


def test_without_dask_the_import_says_what_to_install():
    code = "import sys; sys.modules['dask'] = None; import pumice.dask"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: pumice.dask needs `pip install 'dask" in done.stderr
