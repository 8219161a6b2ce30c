"""Prints each suite as Markdown tables, and fails if a result of Pumice's is wrong or missing."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import platformdirs

from benchmarks import chart, inputs, suites, workers
from benchmarks.cells import FAILED, attempt
from pumice.runtime import discovery


def _parser():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add, models = parser.add_argument, (*inputs.NAMES, *inputs.UNTUNED)
    add("--suites", nargs="+", choices=suites.NAMES, default=suites.NAMES)
    add("--device", default="auto")
    add("--beside", nargs="+", default=[], metavar="ID", help="time models and attention here too")
    add("--models", nargs="+", choices=models, default=models)
    add("--batches", nargs="+", type=int, default=[1, 32])
    add("--alone", action="store_true", help="time the models without peers")
    add("--unmasked", action="store_true", help="time the models only with all GPU features")
    add("--tune", action="store_true", help="also time the networks with tune=True")
    add("--patience", type=float, default=240, help="seconds to wait for a network or a row")
    add("--size", type=int, default=4096, help="scales all suites but networks, in 256s")
    add("--tokens", type=int, default=128, help="how many a language model generates")
    add("--llamas", nargs="+", choices=["1B", "8B", "tiny"], default=["1B", "8B"])
    add("--voice", type=Path, help="a piper voice's .onnx file, for speech and startup")
    add("--mnist", type=Path, help="mnist-12.onnx of the ONNX Model Zoo, for startup")
    add("--gguf", type=Path, help="a language model, for cpu")
    add("--more", type=Path, help="a folder of NAME.onnx, with feeds in NAME.LABEL.npz, for cpu")
    cache = Path(platformdirs.user_cache_dir("pumice-benchmarks"))
    add("--folder", type=Path, default=cache, help="keeps the exported models")
    add("--json", type=Path, help="saves the tables, which `python -m benchmarks.chart` can draw")
    add("--chart", type=Path, help="draws the networks, as SVG")
    return parser


def _print(worker, tables, patience):
    """Adds to `tables`, each a list of rows under their titles."""
    table = None
    for row in worker.rest(patience):
        if row is None:
            table = None
            continue
        if table is None:
            tables.append(table := [])
            print()
        table.append([*map(str, row), *[""] * (len(table[0]) - len(row) if table else 0)])
        print("| " + " | ".join(table[-1]) + " |", flush=True)
        if len(table) == 1:
            print("| --- " * len(row) + "|")


def main():
    parser = _parser()
    options = parser.parse_args()
    device = discovery.resolve(options.device)
    if device is discovery.CPU and options.suites != ["cpu"]:
        parser.error("all suites but `cpu` need a GPU; `pumice devices` says why there is none")
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # there are more processes than cores
    print(f"{device.name}, {device.driver}. Times are medians, in milliseconds unless marked.")

    saved = {"device": device.name, "driver": device.driver, "tables": {}}
    names, failed, began = list(dict.fromkeys(options.suites)), [], time.perf_counter()
    team = {name: workers.Worker(suites.run, name, options) for name in names}
    try:
        ready = [name for name in names if attempt(name, team[name].next) is None]
        print(f"preparing took {time.perf_counter() - began:.0f} s", file=sys.stderr)
        for name in names:
            began, tables = time.perf_counter(), saved["tables"].setdefault(name, [])
            patience = None if name in suites.RACES else options.patience
            ended = name in ready and attempt(name, _print, team[name], tables, patience) is None
            if not ended or any(FAILED in row for table in tables for row in table):
                failed.append(name)
            workers.dismiss([team[name]])
            print(f"{name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps(saved, indent=1))
    finally:
        workers.dismiss(team.values())
    if options.chart:
        attempt("the chart", chart.draw, saved, options.chart)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
