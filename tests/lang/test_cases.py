from pathlib import Path

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.array.lazy import execution
from pumice.core.dtypes import FLOAT64
from tests.lang.cases import CASES, table
from tests.support import arrays, compilers
from tests.support.sweeps import covering

EACH = [pytest.param(f, x, id=f"{name}-{x}") for name, (_, f, held) in CASES.items() for x in held]


def executor(device):
    def run(kernel, *arguments, **launch):
        given = [xp.asarray(x, device=device) if type(x) is np.ndarray else x for x in arguments]
        kernel.launch(*given, **launch)
        execution.compute([x.node for x in given if isinstance(x, xp.Array)])
        return [np.asarray(x) for x in given if isinstance(x, xp.Array)]

    return run


@pytest.mark.parametrize(("case", "dtype"), EACH)
@pytest.mark.parametrize("profile", ["cpu", "gpu", "webgpu", "cuda"])
@covering("case profile", "case dtype", "profile dtype")
def test_case(profile, case, dtype):
    with arrays.on(profile) as device:
        case(executor(device), dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("profile", ["small", "apple"])
def test_a_small_device_runs_it_or_names_what_it_lacks(profile, name):
    _, case, held = CASES[name]
    lacks = {("small", "subgroups"): "no subgroups", ("apple", "atomics"): "no 64-bit atomics"}
    with arrays.on(profile) as device:
        dtype = [x for x in held if x != FLOAT64 and (name != "atomics" or x.itemsize == 8)][-1]
        if (profile, name) in lacks:
            with pytest.raises(pumice.UnsupportedError, match=lacks[profile, name]):
                case(executor(device), dtype)
        else:
            case(executor(device), dtype)
        if profile == "apple" and FLOAT64 in held and name != "atomics":
            case(executor(device), FLOAT64)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["cuda", "hip"])
def test_the_source_compiles(target, name):
    """For all dtypes at once, each under a name of its own."""
    _, case, held = CASES[name]
    sources, run = [], executor("cpu")

    def collect(kernel, *arguments, threads=None, groups=None, group=None):
        given = [xp.asarray(x, device="cpu") if type(x) is np.ndarray else x for x in arguments]
        sources.append(kernel.source(target, *given, group=group))
        return run(kernel, *arguments, threads=threads, groups=groups, group=group)

    for dtype in held:
        case(collect, dtype)
    code = compilers.compiled(target, sources)
    assert all(f"run{number}".encode() in code for number in range(len(held)))


def test_the_table_in_the_docs_is_current():
    assert table() in (Path(__file__).parents[2] / "docs/kernels.md").read_text("utf-8")
