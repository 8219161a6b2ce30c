import warnings
from functools import partial

import pytest

from tests.serve.fakes import FakeModel
from tests.serve.serving import HELLO, client_of, serving


@pytest.fixture(autouse=True, scope="module")
def no_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PUMICE_API_KEY", raising=False)
        yield


@pytest.fixture(scope="module")
def shared():
    """One server for a file, since each takes 0.2 s to stop."""
    with serving(model := FakeModel()) as server, client_of(server.url) as client:
        yield model, server, client


@pytest.fixture
def model(shared):
    shared[0].__init__()
    return shared[0]


@pytest.fixture
def url(shared, model):
    return shared[1].url


@pytest.fixture
def client(shared, model):
    return shared[2]


@pytest.fixture
def chat(client, model):
    return partial(client.chat.completions.create, model=model.name, messages=HELLO)


@pytest.fixture
def complete(client, model):
    warnings.filterwarnings("ignore", "deprecated$")  # the client says so of this endpoint
    return partial(client.completions.create, model=model.name, prompt="Once")
