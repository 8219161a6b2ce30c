import dask
import pytest


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def own_gpu(unchecked, monkeypatch):
    """As on a worker that was given the GPU."""
    monkeypatch.setenv("PUMICE_DEVICE", unchecked)
    return unchecked
