"""Each runtime, as a function from host arrays to a host array.

Each yields, for every setting worth trying, its column and a function that makes it ready. That
runs beside other processes, and returns the function to time. The best time in a column counts.
"""

import contextlib
import copy
import functools
import os
import tempfile
from functools import partial

import numpy as np

from benchmarks import inputs, sessions

PUMICE, TUNED = "Pumice", "Pumice, tuned"
EAGER, GRAPH, COMPILED, TF32 = "PyTorch eager", "CUDA graph", "torch.compile", "CUDA graph, TF32"
WEBGPU, NCNN = "onnxruntime WebGPU", "ncnn"


def _warmed(run):
    for _ in range(3):  # torch.compile compiles, then records, then replays
        run()
    return run


def pumice(case):
    def ready(mask):
        device = copy.copy(sessions.opened(case.device))
        device.features = sessions.masked(device.features, mask)
        session = sessions.session_on(device, case.path)
        return _warmed(lambda: session.run(None, feeds)[0])

    feeds = case.feeds()
    for column in (PUMICE, *case.masks):
        yield column, partial(ready, column)


def masked(case):
    return ((column, ready) for column, ready in pumice(case) if column != PUMICE)


def on(device):
    return f"{PUMICE}, {device}"


def beside(case):
    """Through the card's other back ends."""
    import pumice

    def ready(device):
        session = pumice.InferenceSession(case.path, device=device)
        return _warmed(lambda: session.run(None, feeds)[0])

    feeds = case.feeds()
    for device in case.others:
        yield on(device), partial(ready, device)


def tuned(case):
    """The first call tunes. It is left to the timing, when the GPU is idle."""
    import pumice

    def ready():
        session = pumice.InferenceSession(case.path, device=case.device, tune=True)
        return lambda: session.run(None, feeds)[0]

    feeds = case.feeds()
    os.environ["PUMICE_CACHE_DIR"] = tempfile.mkdtemp(dir=case.scratch)
    yield TUNED, ready


def cuda_graph(function, hosts):
    import torch

    residents, graph = [host.cuda() for host in hosts], torch.cuda.CUDAGraph()
    function(*residents)  # autotuning cannot be captured
    with torch.cuda.graph(graph):
        output = function(*residents)

    def replay(function=function):  # the graph reads its weights, and does not own them
        for resident, host in zip(residents, hosts, strict=True):
            resident.copy_(host)
        graph.replay()
        return output.cpu().numpy()

    return replay


@contextlib.contextmanager
def _holding(lock):
    held = lock and lock.acquire(timeout=60)  # its holder may have crashed
    try:
        yield
    finally:
        if held:
            lock.release()


def pytorch(case):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # every core has a model to compile
    import torch

    from benchmarks import models

    def allow_tf32(allowed):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed

    def called(model):
        return _warmed(lambda: model(*(host.cuda() for host in hosts)).cpu().numpy())

    def eager(model):
        with _holding(autotuning):
            return called(model)

    def rounded(model):
        allow_tf32(True)
        try:
            eager(model)
            return _warmed(cuda_graph(model, hosts))
        finally:
            allow_tf32(False)

    if not torch.cuda.is_available():
        return
    allow_tf32(False)
    plain = case.build().cuda()
    torch.set_grad_enabled(False)
    hosts = [torch.from_numpy(array) for array in case.feeds().values()]
    # cuDNN times its kernels, so processes take turns. Another batch loads the libraries first.
    convolutional = *inputs.CONVOLUTIONAL, *inputs.UNTUNED_CONVOLUTIONAL
    autotuning = case.lock if case.model in convolutional else None
    plain(*(torch.cat([host, host[:1]]).cuda() for host in hosts))
    torch.backends.cudnn.benchmark = True
    fused = models.rearranged(plain)
    for model in (fused, plain):
        yield EAGER, partial(eager, model)
        yield GRAPH, lambda model=model: _warmed(cuda_graph(model, hosts))
    if case.dtype == "float32":
        for model in [fused] if autotuning else [fused, plain]:  # tensor cores want channels last
            yield TF32, partial(rounded, model)
    yield COMPILED, lambda: called(torch.compile(fused, mode="reduce-overhead", dynamic=False))


@functools.cache
def _webgpu_device():
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.set_default_logger_severity(4)
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


def webgpu_session(path, feeds, **settings):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.enable_mem_pattern = False
    shape = next(iter(feeds.values())).shape
    options.add_free_dimension_override_by_name("batch", shape[0])
    options.add_free_dimension_override_by_name("tokens", shape[1])
    options.add_provider_for_devices(_webgpu_device(), {"validationMode": "disabled", **settings})
    return ort.InferenceSession(path, options)


def webgpu(case):
    import onnxruntime as ort

    feeds = case.feeds()
    plain = webgpu_session(case.path, feeds)
    (example,) = plain.run(None, feeds)

    def captured():
        memory = _webgpu_device()[0].memory_info(ort.OrtDeviceMemoryType.DEFAULT)
        session = webgpu_session(case.path, feeds, enableGraphCapture="1", enableInt64="1")
        output, *residents = (
            ort.OrtValue.ortvalue_from_shape_and_type(x.shape, x.dtype.type, memory_info=memory)
            for x in (example, *feeds.values())
        )
        binding = session.io_binding()
        for name, value in zip(feeds, residents, strict=True):
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(session.get_outputs()[0].name, output)

        def replay():
            ort.copy_tensors([*map(ort.OrtValue.ortvalue_from_numpy, feeds.values())], residents)
            session.run_with_iobinding(binding)
            return np.asarray(binding.copy_outputs_to_cpu()[0])

        return _warmed(replay)

    yield WEBGPU, captured
    yield WEBGPU, lambda: _warmed(lambda: plain.run(None, feeds)[0])


def ncnn(case):
    import ncnn

    from benchmarks import ncnn_files

    def ready(winograd, half_sums):
        net = ncnn.Net()
        net.opt.use_vulkan_compute, net.opt.use_winograd_convolution = True, winograd
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = is_half
        net.opt.use_fp16_arithmetic = half_sums
        if net.load_param(layers) or net.load_model(weights) or not net.opt.use_vulkan_compute:
            raise RuntimeError("ncnn could not load the model on a GPU")

        def run():
            with net.create_extractor() as extractor:
                extractor.input("x", ncnn.Mat(picture))
                return np.array(extractor.extract("y")[1])[None]

        return _warmed(run)

    is_half, picture = case.dtype == "float16", case.feeds()["x"][0].astype(np.float32)
    layers, weights = ncnn_files.write(case.path, tempfile.mkdtemp(dir=case.scratch))
    for winograd, half_sums in dict.fromkeys([(True, is_half), (False, is_half), (True, False)]):
        yield NCNN, partial(ready, winograd, half_sums)
