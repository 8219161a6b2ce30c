from tests.array.conftest import device, gpu, unchecked  # noqa: F401
