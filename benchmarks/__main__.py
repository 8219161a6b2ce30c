"""Prints each suite as a Markdown table."""

import argparse
import importlib
from pathlib import Path

import platformdirs

from benchmarks import models
from pumice.runtime import discovery

SUITES = ("networks", "products", "operators", "speech", "overheads")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--size", type=int, default=4096, help="of the square products")
    parser.add_argument("--voice", type=Path, help="a piper voice's .onnx file, for speech")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--alone", action="store_true", help="time the networks without peers")
    cache = Path(platformdirs.user_cache_dir("pumice-benchmarks"))
    parser.add_argument("--folder", type=Path, default=cache, help="keeps the exported models")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    device = discovery.resolve(options.device)
    if device is discovery.CPU:
        parser.error("the benchmarks need a GPU; `pumice devices` says why there is none")
    print(f"{device.name}, {device.driver}. Times are medians, in milliseconds unless marked.")
    for suite in options.suites:
        print(flush=True)
        for number, row in enumerate(importlib.import_module(f"benchmarks.{suite}").run(options)):
            print("| " + " | ".join(map(str, row)) + " |", flush=True)
            if not number:
                print("| --- " * len(row) + "|")


if __name__ == "__main__":
    main()
