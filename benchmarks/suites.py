"""A suite is a module with a generator called `run`, and has a process to itself.

Up to its first, bare `yield` it prepares, at the same time as all the others. From there on it has
the machine to itself, and yields a table's titles and then its rows, with None between tables.
"""

import importlib

NAMES = (
    "networks",
    "untuned",
    "int8",
    "decoding",
    "language",
    "products",
    "attention",
    "bandwidth",
    "reductions",
    "startup",
    "overheads",
    "operators",
    "speech",
    "arrays",
    "kernels",
    "training",
    "endurance",
    "scaling",
    "cpu",
)
RACES = ("networks", "untuned", "int8", "cpu")
"""These have workers of their own, and may take long over a row."""


def run(name, options):
    return importlib.import_module(f"benchmarks.{name}").run(options)
