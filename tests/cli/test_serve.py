import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import openai
import pytest

from pumice import llm
from tests.serve.fakes import PATIENCE, FakeModel
from tests.serve.serving import HELLO, client_of

STUCK = """
import threading
from pumice import cli, llm
from tests.serve.fakes import FakeModel

model = FakeModel()
model.script = iter(threading.Event().wait, None)  # a step that never ends, even when closed
llm.load = lambda *_, **__: model
cli.main()
"""


@pytest.fixture(autouse=True)
def load(monkeypatch):
    monkeypatch.delenv("PUMICE_API_KEY", raising=False)
    monkeypatch.setattr(llm, "load", mock.Mock(return_value=FakeModel()))
    return llm.load


def test_options_reach_the_model(pumice, load):
    options = "--device cpu --quantize q8_0 --context 99 --batch 2 --memory-limit 1000"
    with mock.patch("pumice.serve.Server.run") as run:
        assert "'owner/fake' at http://127.0.0.1:" in pumice(f"serve m.gguf --port 0 {options}")
    run.assert_called_once_with(load.return_value)
    load.assert_called_once_with(
        "m.gguf", device=["cpu"], quantize="q8_0", context=99, memory_limit=1000, batch=2
    )


def test_another_host_needs_a_key(pumice, load):
    with mock.patch("socket.create_server") as listen:
        assert "PUMICE_API_KEY" in pumice("serve m.gguf --host 0.0.0.0", status=1)
    assert not listen.called and not load.called


def test_a_busy_port_is_found_before_the_model_loads(pumice, load):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in pumice(f"serve m.gguf --port {port}", status=1)
    load.assert_not_called()


@pytest.mark.parametrize("module", ["uvicorn", "tokenizers"])
def test_a_missing_extra_is_named(pumice, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install 'pumice[serve]'" in pumice("serve m.gguf --port 0", status=1)


def test_ctrl_c_stops_it_within_a_step():
    command = [sys.executable, "-c", STUCK, "serve", "m.gguf", "--port", "0", "--api-key", "sesame"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            url = next(line for line in process.stdout if "Serving" in line).split()[-1]
            with client_of(url, "wrong") as client, pytest.raises(openai.AuthenticationError):
                client.models.list()
            with client_of(url, "sesame") as client:
                create = client.chat.completions.create
                stream = create(model=FakeModel.name, messages=HELLO, stream=True)
                process.send_signal(signal.SIGINT)
                with pytest.raises(openai.APIError, match="the server is stopping"):
                    list(stream)
            assert process.wait(PATIENCE) == 0
            log = process.stdout.read()
        finally:
            process.kill()
    assert "401 invalid_api_key" in log and "Traceback" not in log and "sesame" not in log
