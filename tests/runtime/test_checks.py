"""The checks that the other tests lean on can fail."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import pumice
from pumice import ops
from pumice.codegen import spirv
from pumice.compiler.options import Options
from pumice.execution import CompiledFunction, Parameter, executor
from pumice.execution.executor.calls import Call
from pumice.execution.executor.workspaces import Workspace
from pumice.graph import primitives as p
from pumice.graph.value import apply
from pumice.lang import bare as pl
from pumice.runtime.device import Copy, Dispatch, Place, Region
from pumice.runtime.verifier import verify_levels
from tests.support import cuda as simulation
from tests.support import devices
from tests.support.running import Compiled, normal


@pytest.fixture(scope="module")
def levels():
    def chain(x):
        for axis in (0, 1, 0, 1):
            x = ops.softmax(x, [axis])
        return x

    compiled = Compiled(chain, "subgroup")
    compiled(normal(16, 16))
    return compiled.device.levels


@pytest.mark.parametrize("barrier", range(5))
def test_every_deleted_barrier_is_caught(levels, barrier):
    assert len(levels) == 6
    merged = [*levels[:barrier], [*levels[barrier], *levels[barrier + 1]], *levels[barrier + 2 :]]
    with pytest.raises(pumice.CompileError, match="no barrier between them"):
        verify_levels(merged)


def test_levels_out_of_order_are_caught(levels):
    with pytest.raises(pumice.CompileError, match="not yet written"):
        verify_levels([levels[0], levels[2], levels[1], *levels[3:]])


def test_memory_that_is_reused_too_early_is_caught():
    buffer = devices.real().allocate(4096, Place.DEVICE)
    given, first, second, result = (
        Region(buffer, at, 512, n) for n, at in enumerate((0, 1024, 1280, 2048))
    )
    verify_levels([[Copy(given, first)], [Copy(first, result)], [Copy(given, second)]])
    with pytest.raises(pumice.CompileError, match="already overwritten"):
        verify_levels([[Copy(given, first)], [Copy(given, second)], [Copy(first, result)]])


def test_a_write_past_a_tensor_is_caught(levels):
    def shrunk(region):
        return region._replace(size=region.size - 16)

    broken = [
        [
            c._replace(regions=[*map(shrunk, c.regions)])
            if isinstance(c, Dispatch)
            else Copy(*map(shrunk, c[:2]))
            for c in level
        ]
        for level in levels
    ]
    with pytest.raises(AssertionError, match="wrote outside its tensor"):
        devices.device("small").record(broken).submit()


def test_spirv_val_rejects_a_broken_kernel():
    kernel = pl.trace("nothing", 1, devices.real().features, lambda: None).kernel
    devices.validate(spirv.emit(kernel, devices.real().features))
    with pytest.raises(AssertionError):
        devices.validate(spirv.emit(replace(kernel, threads=0), devices.real().features))


@devices.vulkan_only
def test_the_validation_layer_is_listening(validation_errors):
    device = devices.real()
    source, target = (device.allocate(256, Place.DEVICE) for _ in range(2))
    device.record([[Copy(Region(source, 0, 0, 0), Region(target, 0, 0, 1))]])
    assert "VUID-VkBufferCopy-size" in validation_errors()


def simulated_only():
    if simulation.driver is None:
        pytest.skip("only the simulated card is sure to be late")


def test_a_read_that_does_not_wait_finds_poison():
    simulated_only()
    compiled, x = Compiled(lambda x: x + 1, "cuda"), normal(99)
    np.testing.assert_array_equal(compiled(x), x + 1)
    with mock.patch.object(Call, "_finish"):
        assert np.isnan(compiled(x)).all()


def test_staging_that_is_reused_in_flight_is_caught():
    compiled, x = Compiled(lambda x: x + 1, "subgroup"), normal(99)
    queue = partial(compiled.function([x]), (), device_outputs=frozenset([0]))
    with mock.patch.object(Workspace, "staging", lambda self, _: self.stagings[0]):
        queue([x])
        with pytest.raises(pumice.CompileError, match="changed an input of work that is in flight"):
            queue([-x])


def test_the_simulated_card_shows_staging_that_is_reused_in_flight():
    simulated_only()
    x = normal(99)
    parameters = [Parameter("x", x.dtype, x.shape)]
    function = CompiledFunction(
        lambda _, x: [x[0] + 1], parameters, executor(devices.real("cuda"), Options())
    )

    def first_of_two():
        first, _ = (function((), [given], frozenset([0]))[0] for given in (x, -x))
        return first.numpy()

    np.testing.assert_array_equal(first_of_two(), x + 1)
    with mock.patch.object(Workspace, "staging", lambda self, _: self.stagings[0]):
        np.testing.assert_array_equal(first_of_two(), 1 - x)


def test_an_update_that_overtakes_a_reader_of_the_old_elements_is_caught():
    def update(x):
        old = ops.softmax(x, [0])
        new = apply(p.UpdateSlice((0, 0)), old, ops.constant(np.ones((2, 2), "f4")))
        return ops.reduce("add", ops.softmax(old, [1]), [0]), new

    compiled = Compiled(update, "subgroup")
    compiled(normal(16, 16))
    levels = compiled.device.levels
    dispatches = (
        (n, x) for n, level in enumerate(levels) for x in level if isinstance(x, Dispatch)
    )
    number, command = next((n, x) for n, x in dispatches if x.program.kernel.name == "update")
    others = [[x for x in level if x is not command] for level in levels]
    with pytest.raises(pumice.CompileError, match="already overwritten"):
        verify_levels([*others[: number - 1], [command], *others[number - 1 :]])
    with pytest.raises(pumice.CompileError, match="no barrier between them"):
        verify_levels([*others[: number - 1], [command, *others[number - 1]], *others[number:]])
