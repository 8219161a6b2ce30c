"""A decoder's cache grows where it lies, and whoever holds a shorter one still sees that."""

import numpy as np
import onnx
import pytest

import pumice
import pumice.array as xp
import pumice.onnxruntime as ort
from pumice.execution.executor import calls
from pumice.runtime.device import Copy
from pumice.runtime.verifier import accesses
from tests.support import devices
from tests.support.running import assert_close, model, normal, reference, session

HEADS, WIDTH = 3, 8
DECODER = model(
    """(float[b,3,1,8] x, float[b,3,t,8] past) => (float[b,3,1,8] y, float[b,3,u,8] present) {
    k = Tanh(x)  present = Concat<axis = 2>(past, k)  turned = Transpose<perm = [0,1,3,2]>(present)
    s = MatMul(x, turned)  w = Softmax(s)  y = MatMul(w, present) }"""
)


def grouped_decoder():
    """As onnxruntime-genai writes it: the lengths come from the mask."""
    text = """<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    graph (float[b,1,48] q, float[b,1,24] x, float[b,3,t,8] past, float[b,3,t,8] past_values,
           int64[b,u] mask) => (float[b,1,48] y, float[b,3,u,8] present, float[b,3,u,8] values) {
    one = Constant<value = int64[1] {1}>()  scalar = Constant<value = int64 {1}>()
    sums = ReduceSum(mask, one)  last = Sub(sums, one)  last32 = Cast<to = 6>(last)
    shape = Shape(mask)  total = Gather(shape, scalar)  total32 = Cast<to = 6>(total)
    y, present, values = com.microsoft.GroupQueryAttention<num_heads = 6, kv_num_heads = 3>(
        q, x, x, past, past_values, last32, total32) }"""
    return onnx.parser.parse_model(text).SerializeToString()


def step(loaded, past, seed):
    feed = {"x": normal(past.shape[0], HEADS, 1, WIDTH, seed=seed), "past": past}
    expected = reference(DECODER, {name: np.asarray(x) for name, x in feed.items()})
    y, present = loaded.run_on_device(None, feed)
    assert_close(y.numpy(), expected[0], 1e-5)
    assert_close(present.numpy(), expected[1], 1e-6)
    return present


def largest_write(loaded):
    """In bytes, of the last call. An update writes as many elements as its grid can hold."""
    commands = [x for level in loaded._replicas[0].executor.device.levels for x in level]

    def written(command):
        if not isinstance(command, Copy) and command.program.kernel.name in ("update", "scatter"):
            return 16 * command.groups * command.program.kernel.threads
        return max(region.size for region, writes in accesses(command) if writes)

    return max(map(written, commands))


@pytest.mark.parametrize("profile", ["gpu", "subgroup", "small", "webgpu", "cuda"])
@pytest.mark.parametrize("batch", [1, 2])
def test_every_cache_keeps_its_elements(profile, batch):
    loaded, caches = session(DECODER, profile), [normal(batch, HEADS, 0, WIDTH)]
    for turn in range(12):
        caches.append(step(loaded, caches[-1], turn))
    copies = [np.asarray(cache) for cache in caches]
    branch = step(loaded, step(loaded, caches[7], 100), 101)
    longer = step(loaded, caches[-1], 102)
    for cache, copy in zip(caches, copies, strict=True):
        np.testing.assert_array_equal(np.asarray(cache), copy)
    np.testing.assert_array_equal(np.asarray(branch)[:, :, :7], copies[7])
    np.testing.assert_array_equal(np.asarray(longer)[:, :, :12], copies[12])


def test_a_token_writes_only_its_own_keys():
    loaded = session(DECODER, "subgroup")
    cache = step(loaded, step(loaded, normal(1, HEADS, 2000, WIDTH), 0), 0)
    assert largest_write(loaded) >= 2000 * HEADS * WIDTH * 4
    for turn in range(5):
        cache = step(loaded, cache, turn)
        assert largest_write(loaded) <= 2010 * HEADS * 4  # the scores


def test_one_extension_reserves_nothing():
    loaded, past = session(DECODER, "gpu"), normal(1, HEADS, 50, WIDTH)
    kept = [step(loaded, past, 0) for _ in range(5)]
    before = pumice.stats()["device_bytes"]
    kept += [step(loaded, past, 0) for _ in range(5)]
    assert pumice.stats()["device_bytes"] - before < 6 * past.nbytes


def test_a_cache_moves_when_its_reserve_is_used_up(monkeypatch):
    monkeypatch.setattr(calls, "_LEAST_RESERVED", 300)
    loaded, cache = session(DECODER, "gpu"), normal(1, HEADS, 2, WIDTH)
    for turn in range(20):
        cache = step(loaded, cache, turn)
    assert cache.shape == (1, HEADS, 22, WIDTH)


def test_a_cache_serves_as_any_other_array_and_outlives_its_session(gpu):
    loaded = pumice.InferenceSession(DECODER, device=gpu)
    cache = step(loaded, step(loaded, normal(2, HEADS, 5, WIDTH), 0), 1)
    expected = cache.numpy()
    feed = {"x": normal(2, HEADS, 1, WIDTH), "past": cache}
    assert_close(loaded.run(None, feed)[1], reference(DECODER, {**feed, "past": expected})[1])
    longer = step(loaded, cache, 2)
    loaded.close()
    doubled = xp.asarray(longer) * 2
    np.testing.assert_array_equal(np.asarray(doubled)[:, :, :7], expected * 2)
    assert longer.device == devices.gpu_id() and longer.numpy().flags.c_contiguous


@pytest.mark.parametrize("padding", [0, 3])
def test_group_query_attention_appends_unless_a_sequence_is_shorter(padding):
    source = grouped_decoder()
    loaded, caches = session(source, "subgroup"), [normal(2, HEADS, 900, WIDTH)] * 2
    for turn in range(4):
        mask = np.ones((2, 901 + turn), np.int64)
        mask[1, :padding] = 0
        feed = {"q": normal(2, 1, 48, seed=turn), "x": normal(2, 1, 24, seed=turn), "mask": mask}
        feed |= {"past": caches[0], "past_values": caches[1]}
        expected = reference(source, {name: np.asarray(x) for name, x in feed.items()})
        y, *caches = loaded.run_on_device(None, feed)
        assert_close(y.numpy(), expected[0], 1e-5)
        assert_close(caches[0].numpy(), expected[1])
    assert (largest_write(loaded) < 2 * 900 * HEADS * WIDTH * 4) == (not padding)


@pytest.fixture
def stand_in(gpu, monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", gpu)


def bound_to_shared_buffers(source, caches):
    """A function that runs one token, the values of the caches, and our own session."""
    loaded = ort.InferenceSession(source, providers=["CUDAExecutionProvider"])
    values = [ort.OrtValue.ortvalue_from_numpy(x, "cuda") for x in caches]
    binding = loaded.io_binding()
    binding.bind_output("y")
    for past, present, value in zip(
        ("past", "past_values"), ("present", "values"), values, strict=True
    ):
        binding.bind_ortvalue_input(past, value)
        binding.bind_ortvalue_output(present, value)

    def run(feed):
        for name, x in feed.items():
            binding.bind_cpu_input(name, x)
        loaded.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return run, values, loaded._sess


def token(length, padding=0):
    mask = np.ones((2, length), np.int64)
    mask[1, :padding] = 0
    return {"q": normal(2, 1, 48, seed=length), "x": normal(2, 1, 24, seed=length), "mask": mask}


@pytest.mark.parametrize("padding", [0, 3])
def test_a_buffer_that_is_bound_as_past_and_present_is_written_in_place(stand_in, padding):
    source, caches = grouped_decoder(), [normal(2, HEADS, 900, WIDTH, seed=i) for i in (1, 2)]
    for cache in caches:
        cache[0, :, 9:] = cache[1, :, 9 - padding :] = np.nan
    run, values, loaded = bound_to_shared_buffers(source, caches)
    for length in range(10, 14):
        feed = token(length, padding)
        y, *caches = reference(source, feed | {"past": caches[0], "past_values": caches[1]})
        assert_close(run(feed), y, 1e-5)
        assert largest_write(loaded) < 900 * HEADS * WIDTH * 4
    for value, cache in zip(values, caches, strict=True):
        assert_close(value.numpy()[0, :, :13], cache[0, :, :13])
        assert_close(value.numpy()[1, :, : 13 - padding], cache[1, :, : 13 - padding])


def test_a_shared_buffer_is_whole_after_a_failed_run_and_for_another_holder(stand_in):
    cache = normal(2, HEADS, 20, WIDTH)
    run, values, _ = bound_to_shared_buffers(grouped_decoder(), [cache, cache])
    with pytest.raises(Exception, match="out of range"):
        run(token(5) | {"mask": np.full((2, 5), 9)})
    np.testing.assert_array_equal(values[0].numpy(), cache)
    other = ort.OrtValue.ortvalue_from_numpy(0 * cache, "cuda")
    other.update_inplace(values[0])
    run(token(5))
    np.testing.assert_array_equal(other.numpy(), cache)
    for value in values:
        assert (value.numpy() != cache).any(axis=(0, 1, 3)).nonzero()[0].tolist() == [4]


@pytest.mark.parametrize("misfit", ["shape", "dtype", "shared dtype"])
def test_a_shared_buffer_is_whole_after_an_output_did_not_fit(stand_in, misfit):
    source = model(
        """(float[t,8] past, float[t,8] other, int64[1,1] at, float[1,8] x)
        => (float[t,8] present, int32[t,8] y) {
        present = ScatterND(past, at, x)  sum = Add(present, other)  y = Cast<to = 6>(sum) }"""
    )
    loaded = ort.InferenceSession(source, providers=["CUDAExecutionProvider"])
    cache, binding = normal(20, 8), loaded.io_binding()
    wrong = np.zeros((3, 8), np.int32) if misfit == "shape" else cache
    value, other, y = (ort.OrtValue.ortvalue_from_numpy(x, "cuda") for x in (cache, cache, wrong))
    binding.bind_ortvalue_input("past", value)
    binding.bind_ortvalue_input("other", other)
    binding.bind_cpu_input("at", np.int64([[1]]))
    binding.bind_cpu_input("x", normal(1, 8, seed=1))
    binding.bind_ortvalue_output("present", value)
    binding.bind_ortvalue_output("y", other if misfit == "shared dtype" else y)
    with pytest.raises(Exception, match="the buffer of output 'y' holds"):
        loaded.run_with_iobinding(binding)
    np.testing.assert_array_equal(value.numpy(), cache)
