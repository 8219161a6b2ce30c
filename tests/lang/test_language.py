import numpy as np
import pytest

import pumice
from pumice.core.dtypes import FLOAT32, UINT32
from pumice.ir.builder import Builder
from pumice.ir.kernel import Op
from pumice.ir.verifier import verify
from pumice.lang import bare as pl
from pumice.lang.math import arithmetic
from pumice.runtime.device import Dispatch, Place, Region
from tests.support import devices
from tests.support.running import normal


def launch(body, x, threads, profile="gpu"):
    """Run `body(source, target)` in one workgroup, and return the target."""
    device = devices.device(profile)
    traced = pl.trace(
        "test", threads, device.features, lambda: body(*(pl.tensor(n, x.dtype) for n in range(2)))
    )
    regions = [Region(device.allocate(x.nbytes, Place.HOST), 0, x.nbytes, n) for n in range(2)]
    regions[0].buffer.host[:] = x.view(np.uint8)
    program = device.compile(traced.kernel, device.features)
    device.timeline.wait(device.submit([[Dispatch(program, regions, [], 1)]]))
    return regions[1].buffer.host.view(x.dtype).copy()


def test_branches_and_loops_carry_their_variables():
    @pl.function
    def kernel(source, target):
        thread = pl.thread_index()
        (limit,) = source.load(thread)
        total, pair = 0, [pl.constant(1, UINT32)] * 2
        for i in range(limit):
            if i % 3 == 0 and not i == 6:  # noqa: SIM201
                total += i
            elif i > 7 or i == 1:
                total += 100 if i < 10 else 1000
            else:
                pair[0] = pair[0] + pair[1]
            pair[1] = pair[1] + 1
        for weight in (1, 2):
            total += weight * pair[weight - 1]
        target.store(thread, [total])

    def plain(limit):
        thirds = [i for i in range(limit) if i % 3 == 0 and i != 6]
        late = [i for i in range(limit) if i not in thirds and (i > 7 or i == 1)]
        first = 1 + sum(i + 1 for i in range(limit) if i not in thirds + late)
        return sum(thirds) + sum(100 if i < 10 else 1000 for i in late) + first + 2 * (limit + 1)

    assert launch(kernel, np.arange(16, dtype=UINT32), 16).tolist() == [*map(plain, range(16))]


@pytest.mark.parametrize("profile", ["gpu", "small"])
@pytest.mark.parametrize(("lanes", "stride"), [(128, 1), (4, 1), (4, 32), (32, 2), (1, 1)])
def test_each_team_gets_its_total(profile, lanes, stride):
    def kernel(source, target):
        (value,) = source.load(pl.thread_index())
        target.store(pl.thread_index(), [pl.reduce_lanes(value, arithmetic.maximum, lanes, stride)])

    x = normal(128)
    teams = x.reshape(-1, lanes, stride)
    expected = np.broadcast_to(teams.max(1, keepdims=True), teams.shape).reshape(-1)
    np.testing.assert_array_equal(launch(kernel, x, 128, profile), expected)


def test_the_verifier_rejects_mixed_types_and_values_out_of_scope():
    features = devices.real().features
    build = Builder("mixed", 1)
    build.emit(Op.ADD, FLOAT32, build.constant(1, FLOAT32), build.constant(1, UINT32))
    with pytest.raises(pumice.CompileError, match=r"ADD cannot take \(float32, uint32\)"):
        verify(build.finish(), features)

    build = Builder("escaped", 1)
    bounds = [build.constant(n, UINT32) for n in (0, 4, 1)]
    with build.inside(build.emit(Op.FOR, UINT32, *bounds)):
        inner = build.emit(Op.THREAD, UINT32)
    build.emit(Op.ADD, UINT32, inner, inner)
    with pytest.raises(pumice.CompileError, match="outside the block"):
        verify(build.finish(), features)


@pytest.mark.parametrize(
    ("threads", "body", "message"),
    [
        (256, lambda: None, "256 threads"),
        (1, lambda: pl.shared(FLOAT32, 5000), "20000 bytes of shared memory"),
    ],
)
def test_what_the_device_lacks_is_named(threads, body, message):
    small = devices.device("small").features
    with pytest.raises(pumice.UnsupportedError, match=message):
        pl.trace("test", threads, small, body)
