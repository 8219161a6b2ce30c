"""Models that Pumice's kernels were not designed around, in float16, from host to host.

They are exported with fixed sizes, and checked against PyTorch in float32 on the CPU.
"""

import math
import os
import tempfile
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import contestants, inputs, networks, startup, workers
from benchmarks.cells import FAILED, attempt, figure, milliseconds
from benchmarks.contestants import COMPILED, EAGER, GRAPH, PUMICE

PEERS = EAGER, GRAPH, COMPILED


@dataclass(frozen=True)
class Case(networks.Case):
    size: int

    def feeds(self):
        return inputs.untuned_feeds(self.model, self.size)

    def build(self):
        from benchmarks import models

        return models.untuned(self.model, self.size)


def _expect(case):
    import torch

    from benchmarks import models

    model, feeds = case.build(), case.feeds()
    networks.written(case.path, partial(models.write, model, feeds))
    operands = (torch.from_numpy(x) for x in feeds.values())
    with torch.no_grad():
        result = model.float()(*(x.float() if x.is_floating_point() else x for x in operands))
    yield {case.batch: result.numpy()}


def _first_result(race, case, device):
    check = race.expected[case.model, case.dtype][case.batch], case.tolerance
    return startup.cold_seconds(device, case.path, case.feeds(), *check, race.options.patience)


def _figures(race, case, ours):
    """Our seconds, those of the peers, our ratios to their best, and our first results."""
    times, peers = ([race.seconds(case, x) for x in columns] for columns in (ours, PEERS))
    first = [
        attempt(f"the first result of {case} on {device}", _first_result, race, case, device)
        for device in ours.values()
    ]
    return times, peers, np.divide(times, np.fmin.reduce(peers)), first


def _cells(times, peers, ratios, first, missing):
    yield from (missing if math.isnan(x) else milliseconds(x) for x in times)
    yield from map(milliseconds, peers)
    yield from map(figure, ratios)
    yield from (missing if math.isnan(x) else figure(x) for x in first)


def _table(race, cases, ours):
    ratios = (f"{name} / {networks.BEST}" for name in ours)
    first = (f"{name}, first result with empty caches, s" for name in ours)
    yield "float16 model", "input", *ours, *PEERS, *ratios, *first, "our largest error"
    rows = []
    for case in cases:
        rows.append(_figures(race, case, ours))
        shape = "x".join(map(str, next(iter(case.feeds().values())).shape))
        errors = [error for name, (_, error) in race.best[case].items() if name in ours]
        yield case.model, shape, *_cells(*rows[-1], FAILED), f"{max(errors):.0e}" if errors else "-"
    # A column with a gap has no mean, which would otherwise be over other models than the rest.
    means = (np.exp(np.log(group).mean(0)) for group in zip(*rows, strict=True))
    yield "geometric mean", "", *_cells(*means, "-")


def run(options):
    race, lock = networks.Race(options), workers.context.Lock()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"  # there are few models, with many kernels
    with tempfile.TemporaryDirectory() as scratch:
        shared = options.device, tuple(options.beside), (), scratch, lock, options.size
        cases = []
        for model in (x for x in inputs.UNTUNED if x in options.models):
            batch = len(next(iter(inputs.untuned_feeds(model, options.size).values())))
            path = networks.file(options.folder, f"{model}-{options.size}", "float16")
            cases.append(Case(model, "float16", batch, path, *shared))
        race.export({(case.model, case.dtype): (_expect, case) for case in cases})
        yield  # before the peers get ready: cuDNN's autotuning would disturb that of `networks`
        runtimes = [contestants.pytorch] * (not options.alone) + [contestants.pumice]
        for contestant in runtimes + [contestants.beside] * bool(options.beside):
            race.finish([(contestant, case) for case in cases])
    if cases:
        ours = {PUMICE: options.device} | {contestants.on(x): x for x in options.beside}
        yield from _table(race, cases, ours)
