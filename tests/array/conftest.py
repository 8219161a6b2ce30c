"""Arrays in these tests run on a `CheckedDevice`."""

import pytest

from tests.support import arrays, devices


@pytest.fixture(params=devices.EVERYWHERE)
def device(request):
    """The id of `cpu` or of the GPU, which also stands in for a small one."""
    with arrays.on(request.param) as name:
        yield name


@pytest.fixture
def gpu():
    with arrays.on("gpu") as name:
        yield name


@pytest.fixture
def unchecked():
    """The GPU for tests that count bytes: the checks move some of their own."""
    with arrays.on("unchecked") as name:
        yield name
