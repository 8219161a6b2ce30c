"""What the device reaches, beside its performance model. A report of these corrects the model."""

import timeit
from functools import partial

import numpy as np

import pumice.array as xp
from pumice.cli.selftest.checks.common import LIMITS, Check, Findings, normal, put
from pumice.cli.selftest.findings import Finding, close
from pumice.core.performance import Performance
from pumice.execution.executor.profiling import measure_ceilings
from pumice.runtime import discovery
from pumice.runtime.outcomes import synchronize

_PRODUCT_SECONDS = 0.004  # at the model's peak
_ROWS_CHECKED = 8


def _rate(subject: str, measured: float, modelled: float, unit: str) -> Finding:
    detail = f"{measured / 1e9:,.0f} {unit}; the model's peak is {modelled / 1e9:,.0f}"
    return Finding(subject, True, detail, measured)


def _matmuls(device: str, model: Performance, dtype: str, peak: float) -> Findings:
    side = int(np.clip(np.cbrt(_PRODUCT_SECONDS * model.rate()) // 128 * 128, 256, 4096))
    a, b = (normal(side, side, dtype=dtype, seed=seed) for seed in (0, 1))
    multiply = partial(xp.matmul, put(device, a, dtype), put(device, b, dtype))
    yield close(
        f"a matmul in {dtype}",
        multiply().compute()[:_ROWS_CHECKED],
        a[:_ROWS_CHECKED] @ b,
        LIMITS[dtype],
    )

    def once() -> None:
        multiply().compute()
        synchronize()

    seconds = min(timeit.repeat(once, number=1, repeat=5))
    yield _rate(f"matmuls of {side}x{side} in {dtype}", 2 * side**3 / seconds, peak, "GFLOP/s")


def rates(device: str) -> Findings:
    opened = discovery.open_device(discovery.resolve(device))
    assert opened is not None
    model, reached = opened.features.performance, measure_ceilings(opened)
    flops = 2 * model.cores * model.clock
    yield _rate("bandwidth", reached.bandwidth, model.bandwidth, "GB/s")
    yield _rate("float32 in registers", reached.arithmetic, flops * model.fp32, "GFLOP/s")
    if reached.matrices:
        yield _rate("float16 matrices", reached.matrices, flops * model.matrices, "GFLOP/s")
    fp16_rate = model.matrices if reached.matrices else model.fp16
    yield from _matmuls(device, model, "float32", flops * model.fp32)
    yield from _matmuls(device, model, "float16", flops * fp16_rate)


CHECK = Check("rates", rates, is_for_gpus=True)
