import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

import pumice
from tests.serve.fakes import HANG, PATIENCE, FakeModel, raising, said
from tests.serve.serving import HELLO, JSON, client_of, error_of, fetch, sent, serving


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("before", ["", "some tokens"])
def test_a_client_that_hangs_up_has_its_generation_closed(url, model, stream, before):
    model.script = [*said(before), HANG]
    with closing(sent(url, {"messages": HELLO, "stream": stream})):
        generation = model.take()
        assert not generation.closed.is_set()
    assert generation.closed.wait(PATIENCE)


def test_a_client_hangs_up_while_its_prompt_is_tokenized():
    begun, left = threading.Event(), threading.Event()

    def script(prompt):
        begun.set()
        assert left.wait(PATIENCE)
        return said("unwanted")

    model = FakeModel()
    model.script = script
    with serving(model, queue=1) as server:
        with closing(sent(server.url, {"messages": HELLO})):
            assert begun.wait(PATIENCE)
        model.script = raising(pumice.InputError())
        # Its place in the queue is free once the server has seen it leave.
        assert any(fetch(server.url, {"messages": HELLO}).status == 400 for _ in range(1000))
        left.set()
        generation = model.take()
        assert generation.closed.wait(PATIENCE) and generation.completion_tokens == 0


def test_a_token_is_sent_before_the_next_is_made(chat, model):
    model.script = [*said("a"), HANG]
    with chat(stream=True) as stream:
        assert next(stream).choices[0].delta.content == "a"
    assert model.take().closed.wait(PATIENCE)


def test_64_clients_run_at_once(complete, model):
    everyone = threading.Barrier(64)

    def script(prompt):
        everyone.wait(PATIENCE)
        yield from said(prompt)

    model.script = script
    prompts = [f"client {index}" for index in range(64)]
    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(lambda x: complete(prompt=x).choices[0].text, prompts)) == prompts


def test_a_full_queue_answers_429_until_there_is_room():
    model, body = FakeModel(), {"messages": HELLO}
    model.script = [HANG]
    with serving(model, queue=2) as server:
        with closing(sent(server.url, body)), closing(sent(server.url, body)):
            waiting = [model.take(), model.take()]
            full = fetch(server.url, body)
            assert (full.status, error_of(full)["code"]) == (429, "queue_full")
            assert full.headers["Retry-After"] and model.is_unused()
            assert fetch(server.url, path="/models", method="GET").status == 200
        assert all(generation.closed.wait(PATIENCE) for generation in waiting)
        model.script = said("a")
        assert [fetch(server.url, body).status for _ in range(3)] == [200] * 3


def test_a_stop_ends_the_requests_with_an_error():
    model = FakeModel()
    model.script = [HANG]
    with serving(model) as server, client_of(server.url) as client:
        stream = client.chat.completions.create(model=model.name, messages=HELLO, stream=True)
        with closing(sent(server.url, {"messages": HELLO})) as whole:
            waiting = [model.take(), model.take()]
            server.stop()
            assert whole.getresponse().status == 503
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(stream)
    assert all(generation.closed.is_set() for generation in waiting)


def test_a_stop_drops_a_client_that_never_sends_its_body(caplog):
    headers = {**JSON, "Content-Length": "9"}
    with serving(FakeModel()) as server, closing(sent(server.url, None, headers)) as stalled:
        assert fetch(server.url, {"messages": HELLO}).status == 200
        server.stop()
        with pytest.raises(ConnectionError):
            stalled.getresponse()
    assert "Traceback" not in caplog.text
