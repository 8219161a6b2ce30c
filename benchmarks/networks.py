"""Whole models, from host arrays to a host array, checked against onnxruntime on the CPU."""

import itertools
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import contestants, inputs, sessions, workers
from benchmarks.cells import FAILED, attempt, checked, figure, milliseconds
from benchmarks.contestants import COMPILED, EAGER, GRAPH, NCNN, PUMICE, TF32, TUNED, WEBGPU
from benchmarks.timing import median_seconds
from pumice.runtime import discovery

TOLERANCES = {"float32": 1e-4, "float16": 1e-2}
TF32_TOLERANCE = TOLERANCES["float16"]  # both keep ten bits of an operand's fraction
BEST = "PyTorch best"
_WORKER_BYTES = 3 << 30  # of the GPU's memory


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    batch: int
    path: str
    device: str
    others: tuple[str, ...]
    masks: tuple[str, ...]
    scratch: str
    lock: object = field(compare=False)

    def __str__(self):
        return f"{self.model}, {self.dtype}, batch {self.batch}"

    @property
    def tolerance(self):
        return TOLERANCES[self.dtype]

    def feeds(self):
        return inputs.feeds(self.model, self.dtype, self.batch)

    def build(self):
        from benchmarks import models

        return models.build(self.model, self.dtype)


def file(folder, model, dtype):
    return str(Path(folder, f"{model}-{dtype}.onnx"))


def written(path, write):
    """Calls `write` if the file is missing. Another suite may be writing it at the same time."""
    if not Path(path).exists():
        write(draft := Path(path).with_suffix(f".{os.getpid()}.onnx"))
        draft.replace(path)
    return path


def exported(folder, model, dtype):
    def write(draft):
        from benchmarks import models

        models.export(model, dtype, draft)

    return written(file(folder, model, dtype), write)


def _expect(options, model, dtype):
    session = sessions.reference(exported(options.folder, model, dtype))
    yield {n: session.run(None, inputs.feeds(model, dtype, n))[0] for n in options.batches}


def _contest(contestant, case, is_first):
    """Pauses once all settings are ready, and then gives the time and the result of each."""

    def prepare():
        for column, ready in contestant(case):
            runs.append((column, attempt(f"{column} on {case}", ready, otherwise=None)))

    def measure(run):
        run()
        return median_seconds(run), run()

    runs = []
    attempt(f"{contestant.__name__} on {case}", prepare)
    yield
    if is_first and runs and runs[0][1]:  # after the wait, the GPU takes a second to reach its pace
        attempt(f"warming up on {case}", median_seconds, runs[0][1], 1.5)
    for column, run in runs:
        if run and (outcome := attempt(f"{column} on {case}", measure, run, otherwise=None)):
            yield column, *outcome


class Race:
    """Runs contestants in waves: a wave gets ready in parallel, and is timed in turn."""

    def __init__(self, options):
        self.options, self.expected = options, {}
        self.best = defaultdict(dict)
        """The least seconds, with their error, by case and by column."""
        memory = discovery.resolve(options.device).memory or 0
        self.width = max(1, min(2 * os.cpu_count(), memory // _WORKER_BYTES))

    def waves(self, jobs):
        return [jobs[start : start + self.width] for start in range(0, len(jobs), self.width)]

    def export(self, jobs):
        """By model and dtype, a job writes the file and yields the right result for each batch."""
        for wave in self.waves(list(jobs)):
            with workers.started(jobs[key] for key in wave) as team:
                for key, worker in zip(wave, team, strict=True):
                    self.expected[key] = attempt(f"exporting {key}", worker.next, otherwise={})

    def finish(self, jobs):
        """Runs each pair of a contestant and a case, without a pause."""
        for _ in itertools.chain.from_iterable(map(self.run, self.waves(jobs))):
            pass

    def seconds(self, case, column):
        return self.best[case].get(column, (math.nan,))[0]

    def run(self, wave):
        """Pauses when the wave has been started, and again when it is ready."""
        began, patience = time.perf_counter(), self.options.patience
        with workers.started((_contest, *job, job is wave[0]) for job in wave) as team:
            yield
            ready = [
                (worker, case)
                for worker, (contestant, case) in zip(team, wave, strict=True)
                if attempt(f"{contestant.__name__} on {case}", worker.next, patience) is None
            ]
            preparing = time.perf_counter() - began
            yield
            began = time.perf_counter()
            for worker, case in ready:
                attempt(f"timing {case}", self._time, worker, case)
        names = ", ".join(dict.fromkeys(contestant.__name__ for contestant, _ in wave))
        timing = time.perf_counter() - began
        print(f"{names}: ready in {preparing:.0f} s, timed in {timing:.0f} s", file=sys.stderr)

    def _time(self, worker, case):
        expected, best = self.expected[case.model, case.dtype][case.batch], self.best[case]
        for column, seconds, result in worker.rest(self.options.patience / 4):
            tolerance = TF32_TOLERANCE if column == TF32 else case.tolerance
            error = attempt(f"{column} on {case}", checked, result, expected, tolerance)
            if not math.isnan(error):
                best[column] = min(best.get(column, (math.inf,)), (seconds, error))


def _table(race, cases, columns, ours):
    """A column is a name, or a pair of names whose ratio it shows."""

    def cell(results, column):
        seconds = defaultdict(lambda: math.nan, {name: x for name, (x, _) in results.items()})
        seconds[BEST] = np.fmin(seconds[GRAPH], seconds[COMPILED])
        if isinstance(column, tuple):
            return figure(seconds[column[0]] / seconds[column[1]])
        if column == "our error":
            return f"{results[PUMICE][1]:.0e}" if PUMICE in results else "-"
        return FAILED if column in ours and column not in results else milliseconds(seconds[column])

    titles = (" / ".join(x) if isinstance(x, tuple) else x for x in columns)
    yield "model", "dtype", "batch", *(title.replace("onnxruntime ", "") for title in titles)
    for case in cases:
        yield case.model, case.dtype, case.batch, *(cell(race.best[case], x) for x in columns)


def _tables(race, cases, masks, variants):
    others = [*map(contestants.on, race.options.beside)]
    ours = [PUMICE, *variants, *masks, *others]
    if race.options.alone:
        yield from _table(race, cases, [*ours, "our error"], ours)
        return
    columns = [PUMICE, *variants, EAGER, GRAPH, COMPILED, TF32]
    columns += [(name, BEST) for name in (PUMICE, *variants)]
    yield from _table(race, cases, [*columns, "our error"], ours)
    yield None
    ratios = [(WEBGPU, name) for name in (PUMICE, *masks[-1:])]
    yield from _table(race, cases, [PUMICE, *masks, WEBGPU, NCNN, *ratios], ours)
    if others:
        yield None
        ratios = [pair for name in others for pair in ((name, PUMICE), (WEBGPU, name))]
        yield from _table(race, cases, [PUMICE, *others, *ratios], ours)


def run(options):
    files = list(itertools.product((x for x in options.models if x in inputs.NAMES), TOLERANCES))
    if not files:
        yield
        return
    race, lock = Race(options), workers.context.Lock()
    masks = () if options.unmasked else tuple(sessions.MASKS)
    with tempfile.TemporaryDirectory() as scratch:
        shared = options.device, tuple(options.beside), masks, scratch, lock
        cases = [
            Case(model, dtype, batch, file(options.folder, model, dtype), *shared)
            for (model, dtype), batch in itertools.product(files, options.batches)
        ]
        groups = [[(contestants.pumice, case) for case in cases]]
        if options.beside:
            groups.append([(contestants.beside, case) for case in cases])
        if options.tune:
            groups.append([(contestants.tuned, case) for case in cases])
        if not options.alone:
            single = [case for case in cases if (case.model, case.batch) == ("resnet50", 1)]
            portable = [(contestants.webgpu, x) for x in cases]
            portable += [(contestants.ncnn, x) for x in single]
            groups = [[(contestants.pytorch, case) for case in cases], *groups, portable]
        first, *others = (race.run(wave) for jobs in groups for wave in race.waves(jobs))
        if not options.alone:  # PyTorch needs no files, and compiles while they are written
            next(first)
        race.export({key: (_expect, options, *key) for key in files})
        if options.alone:
            next(first)
        next(first)
        yield
        for _ in itertools.chain(first, *others):
            pass
    yield from _tables(race, cases, masks, [TUNED] * options.tune)
