"""Each runtime, as a function from host arrays to a host array.

Each yields its name and that function once for every setting worth trying; the best one counts.
"""

import functools

import numpy as np

from benchmarks import models


def pumice(case):
    import pumice

    session = pumice.InferenceSession(case.path, device=case.device)
    yield "Pumice", lambda: session.run(None, case.feeds)[0]


def pytorch(case):
    import torch

    if not torch.cuda.is_available():
        return
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    hosts = [torch.from_numpy(array) for array in case.feeds.values()]
    settings = [("eager", torch.contiguous_format), ("eager", torch.channels_last)]
    if hosts[0].ndim != 4:
        settings = [("eager", torch.contiguous_format), ("sdpa", torch.contiguous_format)]
    for attention, layout in settings:
        model = models.build(case.model, case.dtype, attention).cuda().to(memory_format=layout)

        def eager(model=model):
            return model(*(host.cuda() for host in hosts)).cpu().numpy()

        yield "PyTorch eager", eager
        inputs, graph = [host.cuda() for host in hosts], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = model(*inputs)

        def replay(inputs=inputs, graph=graph, output=output):
            for resident, host in zip(inputs, hosts, strict=True):
                resident.copy_(host)
            graph.replay()
            return output.cpu().numpy()

        yield "CUDA graph", replay


@functools.cache
def _webgpu_device():
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    ort.set_default_logger_severity(4)
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


def webgpu(case):
    import onnxruntime as ort

    def open_session(**settings):
        options = ort.SessionOptions()
        options.enable_mem_pattern = False
        shape = next(iter(case.feeds.values())).shape
        options.add_free_dimension_override_by_name("batch", shape[0])
        options.add_free_dimension_override_by_name("tokens", shape[1])
        options.add_provider_for_devices(
            _webgpu_device(), {"validationMode": "disabled", **settings}
        )
        return ort.InferenceSession(case.path, options)

    plain = open_session()
    yield "onnxruntime WebGPU", lambda: plain.run(None, case.feeds)[0]

    def resident(array):
        return ort.OrtValue.ortvalue_from_shape_and_type(
            array.shape, array.dtype.type, memory_info=memory
        )

    memory = _webgpu_device()[0].memory_info(ort.OrtDeviceMemoryType.DEFAULT)
    captured = open_session(enableGraphCapture="1", enableInt64="1")
    binding, output = captured.io_binding(), resident(case.expected)
    inputs = [resident(array) for array in case.feeds.values()]
    for name, value in zip(case.feeds, inputs, strict=True):
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(captured.get_outputs()[0].name, output)

    def replay():
        ort.copy_tensors([*map(ort.OrtValue.ortvalue_from_numpy, case.feeds.values())], inputs)
        captured.run_with_iobinding(binding)
        return np.asarray(binding.copy_outputs_to_cpu()[0])

    yield "onnxruntime WebGPU", replay
