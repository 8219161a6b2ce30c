"""Chips are recognised, and what the model picks for them is right."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.codegen import spirv
from pumice.compiler.plan.levels import Task
from pumice.core import algebra
from pumice.core.dtypes import FLOAT16, FLOAT32, UINT32
from pumice.ir.builder import Builder
from pumice.ir.kernel import Op, walk
from pumice.ir.types import VectorType
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.costs import FEMTOSECOND
from pumice.kernels.template import Option
from pumice.runtime import cuda, discovery, submits, vulkan, webgpu
from pumice.runtime.architectures import AMD, FAMILIES, INTEL, NVIDIA, Chip, performance
from pumice.runtime.device import DeviceInfo, Dispatch
from pumice.runtime.surveys import Survey
from pumice.runtime.webgpu import adapters
from tests.support import devices
from tests.support.running import Compiled, assert_close, normal, variants_of


@pytest.mark.parametrize(
    ("chip", "architecture", "cores", "matrices"),
    [
        (Chip("discrete", "NVIDIA H100 80GB HBM3", NVIDIA, 0x2330, 132), "Hopper", 132, 2048),
        (Chip("discrete", "NVIDIA GeForce RTX 3060", NVIDIA, 0x2504, 28), "Ampere", 28, 256),
        (Chip("discrete", "NVIDIA GeForce GTX 1650", NVIDIA, 0x1F82, 14), "Turing", 14, 0),
        (Chip("discrete", "Tesla T4", NVIDIA, cores=40, capability=75), "Turing", 40, 512),
        (Chip("discrete", "Radeon RX 580", AMD, 0x67DF, 36, least_subgroup=64), "GCN", 36, 0),
        (Chip("integrated", "Radeon", AMD, 0x164E, 2, 0, 32, 1), "RDNA2", 2, 0),
        (Chip("discrete", "Radeon", AMD, 0x7550, 64, 0, 32, 2), "RDNA4", 64, 512),
        (Chip("discrete", "Intel Arc A770", INTEL, 0x56A0), "Xe-HPG", 32, 0),
        (Chip("integrated", "Intel", INTEL, 0x1234, least_subgroup=16), "Xe3", 10, 256),
        (Chip("integrated", "Apple M2 Max", 0), "Apple", 32, 0),
        (Chip("integrated", "Mali-G78", 0x13B5), "unknown", 8, 128),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_chip_is_recognised(chip, architecture, cores, matrices):
    model = performance(chip)
    assert (model.architecture, model.cores, model.matrices) == (architecture, cores, matrices)


def test_a_mac_keeps_its_subgroups_and_small_workgroups():
    limits = dict.fromkeys(adapters._LIMITS, 1024)
    about = {"device": "Apple M1", "vendor_id": 0, "device_id": 0, "backend_type": "Metal"}
    adapter = mock.Mock(limits=limits, features={"subgroup"}, info=about)
    features = adapters._features(adapter, "integrated")
    assert (features.subgroup_size, features.max_threads) == (32, 256)


@pytest.mark.parametrize(
    ("system", "present", "best"),
    [
        ("linux", [cuda], "cuda:0"),
        ("linux", [cuda, vulkan], "vulkan:0"),
        ("darwin", [vulkan, webgpu], "webgpu:0"),
    ],
)
def test_auto_with_a_card_whose_cuda_has_no_matrices(system, present, best, monkeypatch):
    monkeypatch.setattr(discovery, "_PREFERRED", discovery._by_speed(system))
    for name, back_end in discovery._BACK_ENDS.items():
        survey = Survey()
        if back_end in present:
            info = DeviceInfo(f"{name}:0", "card", "discrete", None, frozenset(), "")
            survey.add(info, lambda: mock.Mock(health=mock.Mock(is_lost=False)))
        monkeypatch.setattr(back_end, "survey", lambda survey=survey: survey)
    assert discovery.best_gpu().id == best


def attend(q, k, v):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k)) * 0.125, [1]), v)


def check_attention(compile_, depth, dtype):
    """Every variant. Returns their names."""
    arrays = [normal(rows, depth, dtype=dtype, seed=i) for i, rows in enumerate((37, 530, 530))]
    q, k, v = (x.astype("f8") for x in arrays)
    weights = np.exp(q @ k.T * 0.125)
    found = variants_of(FlashAttentionTemplate, compile_(attend), arrays)
    for blocks in found:
        with mock.patch.object(FlashAttentionTemplate, "options", return_value=[Option(blocks, 2)]):
            result = compile_(attend)(*arrays)
        expected = weights / weights.sum(1, keepdims=True) @ v
        assert_close(result, expected, 1e-5 if "bfloat16" in str(blocks) else None)
    return " ".join(map(str, found))


@pytest.mark.parametrize(
    ("family", "profile", "dtype", "depth"),
    [
        ("Xe-LP", "registers", "float32", 120),
        ("Apple", "registers", "float16", 72),
        ("Apple", "apple", "float16", 128),
        ("Xe2", "gpu", "float16", 80),
        ("Adreno", "small", "float32", 128),
    ],
)
def test_a_long_head_goes_in_slices(family, profile, dtype, depth):
    features = {"performance": FAMILIES[family]}
    names = check_attention(lambda f: Compiled(f, profile, features=features), depth, dtype)
    assert "slices" in names


def without_dots(kernel):
    """No driver that runs here has the instruction, so each is spelled out."""
    for block in (kernel.body, *(block for x in walk(kernel.body) for block in x.blocks)):
        for dot in [x for x in block if x.op is Op.DOT]:
            make, (*words, total) = Builder("", 1), dot.operands
            both = make.emit(Op.PACK, VectorType(UINT32, 2), *words)
            halves = make.emit(Op.BITCAST, VectorType(FLOAT16, 4), both)
            lanes = [make.emit(Op.EXTRACT, FLOAT16, halves, attribute=i) for i in range(4)]
            a, b, c, d = (make.emit(Op.CAST, FLOAT32, lane) for lane in lanes)
            dot.op, dot.operands = Op.FMA, (b, d, make.emit(Op.FMA, FLOAT32, a, c, total))
            block[block.index(dot) : block.index(dot)] = make.finish().body
    return replace(kernel)


@devices.vulkan_only
def test_float16_takes_dot_products_where_there_are_those(monkeypatch):
    monkeypatch.setattr("pumice.compiler.plan.programs.SOURCE", None)  # no cache must keep them
    dotted = []

    def compile_(function):
        compiled = Compiled(function, "registers", features={"half_dots": True})
        inner = compiled.device.compile

        def spelled_out(kernel, features):
            devices.validate(spirv.emit(kernel, features))
            dotted.extend(kernel.name for x in walk(kernel.body) if x.op is Op.DOT)
            return inner(without_dots(kernel), features)

        compiled.device.compile = spelled_out
        return compiled

    a, b = normal(70, 45, dtype="f2"), normal(45, 90, dtype="f2")
    assert_close(compile_(ops.matmul)(a, b), a.astype("f8") @ b)
    assert "paired" in check_attention(compile_, 40, "float16")
    assert set(dotted) == {"matmul", "attention"}


def submits_of(function, family, shape, dtype, **model):
    """The work is planned for that device, and not run."""
    model = replace(FAMILIES[family], **model)
    compiled = Compiled(function, "registers", precision="exact", features={"performance": model})
    arrays = [np.broadcast_to(np.zeros((), dtype), shape)]
    executor = compiled.function(arrays).executor
    with mock.patch.object(executor, "report", wraps=executor.report) as spy:
        compiled.report(*arrays)
    (bound,) = spy.call_args.args
    value = partial(algebra.evaluate, values=bound.bindings)
    levels = executor.schedule(bound).levels
    calls = (x.call for level in levels for x in level if isinstance(x, Task))
    call = max(calls, key=lambda call: value(call.femtoseconds))
    seconds = value(call.femtoseconds) * FEMTOSECOND
    return Dispatch(call.program, (), (), value(call.groups), seconds), model


def test_the_watchdog_guard_counts_bytes():
    step, model = submits_of(lambda x: x * 2, "RDNA2", (4096, 4096), "f4", bandwidth=25e9)
    longest = max(map(len, submits.short_parts([[step]] * 2000, model)))
    assert longest >= 2 and longest * 2 * 4096**2 * 4 / model.bandwidth <= 0.1


def test_the_watchdog_guard_counts_padding_and_fused_work():
    def outer(x):
        return ops.matmul(x, ops.transpose(x))

    bare, model = submits_of(outer, "Apple", (4096, 2), "f4", bandwidth=1e18)
    fused, _ = submits_of(
        lambda x: ops.elementwise("exp", outer(x)), "Apple", (4096, 2), "f4", bandwidth=1e18
    )
    assert fused.seconds > 1.5 * bare.seconds >= 1.5 * 4096**2 * 16 / model.rate()


def test_the_watchdog_guard_counts_dtypes():
    counts = {}
    for dtype in ("f4", "f8"):
        product, model = submits_of(lambda x: ops.matmul(x, x), "GCN", (6000, 6000), dtype)
        counts[dtype] = len(submits.short_parts([[product]], model))
    assert counts["f4"] <= 2 and 6000**3 / model.rate(doubles=True) / counts["f8"] <= 0.1
