"""Models from onnxruntime's quantiser, beside the same in floats, from host to host.

Each is checked against onnxruntime on the CPU, which runs the same file.
"""

import logging
import tempfile
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np

from benchmarks import contestants, inputs, networks, sessions
from benchmarks.cells import FAILED, figure, milliseconds
from benchmarks.contestants import PUMICE

BATCH = 32
TOLERANCE = 5e-2
"""A value near a tie may round either way, and the layers after it then round differently too."""


@dataclass(frozen=True)
class Case(networks.Case):
    tokens: int

    @property
    def tolerance(self):
        return TOLERANCE if self.dtype == "int8" else super().tolerance

    def feeds(self):
        dtype = "float32" if self.dtype == "int8" else self.dtype
        return inputs.feeds(self.model, dtype, self.batch, self.tokens)


def _static(source, target):
    from onnxruntime import quantization

    random = np.random.default_rng(0)
    batches = ({"x": inputs.pictures(random, 4)} for _ in range(4))
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantization.quantize_static(source, target, reader, per_channel=True)


def _dynamic(source, target):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, target)


SCHEMES = {
    "resnet50": ("static, a scale for each channel", _static),
    "bert-base": ("dynamic", _dynamic),
}


def _expect(folder, case):
    if case.dtype == "int8":
        logging.disable(logging.WARNING)  # the quantiser advises on every model
        source = networks.exported(folder, case.model, "float32")
        networks.written(case.path, partial(SCHEMES[case.model][1], source))
    else:
        networks.exported(folder, case.model, case.dtype)
    yield {case.batch: sessions.reference(case.path).run(None, case.feeds())[0]}


def _table(race, cases, dtype, columns):
    """`columns` gives the title of each that the race knows."""
    yield "model", "quantised", "batch", "device", "int8", dtype, f"int8 / {dtype}", "our error"
    for model in dict.fromkeys(model for model, _ in cases):
        pair = cases[model, "int8"], cases[model, dtype]
        for column, title in columns.items():
            seconds = [race.seconds(case, column) for case in pair]
            times = (FAILED if np.isnan(x) else milliseconds(x) for x in seconds)
            result = race.best[pair[0]].get(column)
            cells = *times, figure(seconds[0] / seconds[1]), f"{result[1]:.0e}" if result else "-"
            yield model, SCHEMES[model][0], pair[0].batch, title, *cells


def run(options):
    race, masks = networks.Race(options), () if options.unmasked else tuple(sessions.MASKS)
    batch = inputs.scaled(BATCH, options.size)
    tokens = inputs.scaled(inputs.TOKENS, options.size, 8)
    with tempfile.TemporaryDirectory() as scratch:
        cases = {}
        for model in (x for x in SCHEMES if x in options.models):
            for dtype in ["int8", "float16"] + ["float32"] * bool(masks):
                path = networks.file(options.folder, model, dtype)
                where = options.device, tuple(options.beside), () if dtype == "float16" else masks
                cases[model, dtype] = Case(model, dtype, batch, path, *where, scratch, None, tokens)
        for is_quantised in (False, True):  # the quantiser reads the float32 file
            some = {key: x for key, x in cases.items() if (x.dtype == "int8") == is_quantised}
            race.export({key: (_expect, options.folder, case) for key, case in some.items()})
        yield
        whole = [case for case in cases.values() if case.dtype != "float32"]
        jobs = [(contestants.pumice, case) for case in whole]
        jobs += [(contestants.masked, case) for case in cases.values() if case not in whole]
        race.finish(jobs + [(contestants.beside, case) for case in whole if options.beside])
    if not cases:
        return
    devices = {PUMICE: options.device} | {contestants.on(x): x for x in options.beside}
    yield from _table(race, cases, "float16", devices)
    if masks:
        yield None
        yield from _table(race, cases, "float32", {x: f"{options.device}, {x}" for x in masks})
