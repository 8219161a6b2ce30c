from tests.array.conftest import gpu, unchecked  # noqa: F401
