"""`pumice.onnxruntime`, imported by its own name, beside the real one."""

import pickle
import queue
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as real
import pytest

import pumice
import pumice.onnxruntime as ort
from pumice.onnxruntime import routing
from pumice.onnxruntime.capi import onnxruntime_pybind11_state as state
from tests.support import devices
from tests.support.running import assert_close, counted, model, normal, reference

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
W, X = normal(4), normal(3, 4)
MODEL = model("(float[n,4] x) => (float[n,4] y, float[n,4] z) { y = Add(x, w) z = Neg(x) }", w=W)
UNKNOWN = model("(float[4] x) => (float[4] y) { y = com.example.Unknown(x) }")


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    for name, value in vars(routing.Settings()).items():
        monkeypatch.setattr(routing.settings, name, value)
    return routing.settings


@pytest.fixture(params=["cpu", "gpu", "real"])
def anywhere(request, monkeypatch, settings):
    if request.param == "gpu":
        monkeypatch.setenv("PUMICE_DEVICE", devices.gpu_id())
    settings.exclude = ("*",) * (request.param == "real")
    return request.param


def test_a_session_describes_and_runs_as_the_real_one(anywhere, tmp_path):
    proto = onnx.load_from_string(MODEL)
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    onnx.save(proto, tmp_path / "m.onnx")
    seen = []
    for module in (ort, real):
        options = module.SessionOptions()
        assert options.intra_op_num_threads == options.inter_op_num_threads == 0
        options.intra_op_num_threads, options.execution_mode = 1, module.ExecutionMode.ORT_PARALLEL
        options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_free_dimension_override_by_name("n", 3)
        session = module.InferenceSession(tmp_path / "m.onnx", options, [CPU])
        feed = {"x": module.OrtValue.ortvalue_from_numpy(X)}
        seen.append(
            (
                [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()],
                session.get_modelmeta().custom_metadata_map,
                session.get_session_options().get_session_config_entry(
                    "session.intra_op.allow_spinning"
                ),
                session._model_path,
                [y.tolist() for y in session.run([], {"x": X, "y": None}, module.RunOptions())],
                [y.numpy().tolist() for y in session.run_with_ort_values(["z"], feed)],
            )
        )
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    "arguments",
    [
        {"providers": [CUDA, CPU]},
        {"providers": [(CUDA, {"device_id": 0}), CPU]},
        {"providers": (CUDA, CPU), "provider_options": [{}, {}]},
    ],
)
def test_cuda_is_accepted_and_never_comes_first(anywhere, arguments):
    session = ort.InferenceSession(MODEL, **arguments)
    assert {CUDA, CPU} <= {*session.get_providers()} <= {*ort.get_available_providers()}
    assert CUDA not in (session.get_providers()[0], ort.get_available_providers()[0])
    assert session.get_provider_options()[CUDA] == {"device_id": "0"}
    work = counted(lambda: assert_close(session.run(["y"], {"x": X})[0], X + W))
    assert bool(work["dispatches"]) == (anywhere == "gpu") == (ort.get_device() == "GPU")
    session.set_providers([CPU])
    assert CUDA not in session._providers


@pytest.mark.parametrize("providers", [CPU, [1], [(CPU, 1)]])
def test_malformed_providers(providers):
    with pytest.raises(ValueError, match="providers must be"):
        ort.InferenceSession(MODEL, providers=providers)


def test_a_subclass_runs_from_threads():
    class Mine(ort.InferenceSession):
        def __init__(self, source):
            super().__init__(source)
            self.device = "mine"

    session, done = Mine(MODEL), queue.Queue()
    with ThreadPoolExecutor(3) as pool:
        for n, (z,) in enumerate(pool.map(lambda n: session.run(["z"], {"x": X * n}), range(6))):
            np.testing.assert_array_equal(z, -X * n)
    session.run_async(["z"], {"x": X}, lambda *arguments: done.put(arguments), "data")
    (z,), data, message = done.get(timeout=60)
    assert (z.tolist(), data, message) == ((-X).tolist(), "data", "")
    session.run_async(None, {}, lambda *arguments: done.put(arguments), None)
    assert "'x'" in done.get(timeout=60)[2]


def test_errors_have_the_classes_that_programs_catch(anywhere, tmp_path):
    with pytest.raises(state.NoSuchFile):
        ort.InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(state.InvalidProtobuf):
        ort.InferenceSession(b"no model at all")
    session = ort.InferenceSession(MODEL)
    with pytest.raises(state.InvalidArgument) as raised:
        session.run(None, {"x": X.astype(np.float64)})
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), pumice.InputError)
    with pytest.raises(state.Fail, match="terminate"):
        session.run(None, {"x": X}, ort.RunOptions(terminate=True))
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1


def test_a_model_that_does_not_load_names_the_way_out(tmp_path):
    (tmp_path / "odd.onnx").write_bytes(UNKNOWN)
    with pytest.raises(pumice.UnsupportedError, match=r"Unknown.*--exclude odd\.onnx"):
        ort.InferenceSession(tmp_path / "odd.onnx")


def test_options_that_change_results_are_refused_or_honoured(settings):
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(2 * W))
    with pytest.raises(pumice.UnsupportedError, match=r"add_initializer.*--exclude"):
        ort.InferenceSession(MODEL, options)
    library = ort.SessionOptions()
    library.register_custom_ops_library("libmine.so")
    with pytest.raises(pumice.UnsupportedError, match="register_custom_ops_library"):
        ort.InferenceSession(MODEL, library)
    with pytest.raises(pumice.InputError, match="SessionOptions"):
        ort.InferenceSession(MODEL, real.SessionOptions())
    settings.exclude = ("bytes",)
    assert_close(ort.InferenceSession(MODEL, options).run(["y"], {"x": X})[0], X + 2 * W)


def test_the_optimised_model_is_written(tmp_path):
    options = ort.SessionOptions(optimized_model_filepath=str(tmp_path / "o.onnx"))
    ort.InferenceSession(MODEL, options)
    assert_close(reference(options.optimized_model_filepath, {"x": X})[0], X + W)


def test_a_seed_repeats_random_numbers():
    source = model("(float[3,4] x) => (float[3,4] y) { y = RandomNormalLike(x) }")
    draws = []
    for seed in (1, 1, 2):
        ort.set_seed(seed)
        draws.append(ort.InferenceSession(source).run(None, {"x": X})[0].tolist())
    assert draws[0] == draws[1] != draws[2]


def test_bound_outputs_stay_on_the_device(anywhere):
    session = ort.InferenceSession(MODEL, providers=[CUDA])
    binding, values = session.io_binding(), [ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)]
    binding.bind_output("y", "cuda")

    def step():
        binding.bind_ortvalue_input("x", values[-1])
        session.run_with_iobinding(binding)
        values.extend(binding.get_outputs())

    step(), step()
    work = counted(step)
    assert work["bytes_downloaded"] == work["bytes_uploaded"] == 0
    for n, value in enumerate(values):
        assert (value.device_name(), value.shape(), value.element_type()) == ("cuda", [3, 4], 1)
        assert_close(value.numpy(), X + n * W)
    assert_close(binding.copy_outputs_to_cpu()[0], X + 3 * W)


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_bound_buffers_are_read_and_filled_at_each_run(anywhere, place):
    session, z = ort.InferenceSession(MODEL), np.zeros_like(X)
    x = ort.OrtValue.ortvalue_from_numpy(X.copy(), place)
    y = ort.OrtValue.ortvalue_from_shape_and_type([3, 4], np.float32, place)
    binding = session.io_binding()
    binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("z", "cpu", 0, onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    binding.bind_ortvalue_output("y", y)
    for scale in (1, 2):
        x.update_inplace(X * scale)
        session.run_with_iobinding(binding)
        assert_close(z, -X * scale)
        assert_close(y.numpy(), X * scale + W)
    binding.bind_cpu_input("x", X[:2])
    with pytest.raises(state.InvalidArgument, match=r"output 'z' holds float32 \[3, 4\]"):
        session.run_with_iobinding(binding)


def test_a_bound_output_does_not_share_its_input(anywhere):
    session = ort.InferenceSession(model("(float[3,4] x) => (float[3,4] y) { y = Identity(x) }"))
    binding, x = session.io_binding(), X.copy()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    x[:] = 0
    assert_close(binding.get_outputs()[0].numpy(), X)


def test_bad_bindings():
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    with pytest.raises(pumice.UnsupportedError, match="'x' is bound to a raw pointer on 'cuda'"):
        binding.bind_input("x", "cuda", 0, np.float32, [3, 4], 0x7F0000000000)
    with pytest.raises(state.InvalidArgument, match="null pointer"):
        binding.bind_input("x", "cpu", 0, np.float32, [3, 4], 0)
    with pytest.raises(state.InvalidArgument, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_input("x", "cpu", 0, np.float32, [0, 4], 0)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 4]


def test_values_on_the_host_share_memory():
    bits = np.array([0x3F80, 0x4000], np.uint16)
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert (value.data_type(), value.data_ptr()) == ("tensor(bfloat16)", bits.ctypes.data)
    np.testing.assert_array_equal(value.numpy(), np.array([1, 2], ml_dtypes.bfloat16))
    assert np.shares_memory(np.from_dlpack(ort.OrtValue.from_dlpack(X)), X)
