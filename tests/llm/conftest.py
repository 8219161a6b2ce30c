import pytest

from tests.support.language_models import write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama") / "tiny.gguf")
