import logging
from unittest import mock

import openai
import pytest

import pumice
from pumice.serve import Server
from tests.serve.fakes import FakeModel
from tests.serve.serving import HELLO, JSON, client_of, error_of, fetch, serving

BODY = {"messages": HELLO}


@pytest.mark.parametrize("host", ["localhost", "LocalHost:80", "127.0.0.1:1", "[::1]:8000"])
def test_a_loopback_host_is_served(url, host):
    assert fetch(url, BODY, {**JSON, "Host": host}).status == 200


@pytest.mark.parametrize(
    "host",
    [
        "a.test",
        "localhost.a.test",
        "127.0.0.1.a.test:80",
        "a.test@localhost",
        "localhost:a",
        "[",
        "",
    ],
)
def test_another_host_is_refused(url, model, host):
    response = fetch(url, BODY, {**JSON, "Host": host})
    assert (response.status, error_of(response)["code"]) == (403, "invalid_host")
    assert model.is_unused()


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        (None, 415),
        ("text/plain", 415),
        ("text/plain; application/json", 415),
        ("application/x-www-form-urlencoded", 415),
        ("Application/JSON; charset=utf-8", 200),
    ],
)
def test_the_content_type_must_be_json(url, kind, status):
    assert fetch(url, BODY, {"Content-Type": kind} if kind else {}).status == status


@pytest.mark.parametrize(("method", "status"), [("OPTIONS", 405), ("POST", 200)])
def test_no_origin_is_allowed(url, method, status):
    headers = {**JSON, "Origin": "http://a.test", "Access-Control-Request-Method": "POST"}
    response = fetch(url, BODY, headers, method=method)
    assert response.status == status
    assert not any(name.lower().startswith("access-control") for name in response.headers)


@pytest.mark.parametrize("is_variable", [False, True])
def test_a_key_is_needed_and_never_logged(is_variable, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("PUMICE_API_KEY", "sesame" if is_variable else "overridden")
    with serving(FakeModel(), api_key=None if is_variable else "sesame") as server:
        with client_of(server.url, "sesame") as client:
            assert len(client.models.list().data) == 1
        with client_of(server.url, "sesam") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        for value in ("", "sesame", "Basic sesame", "Bearer", "Bearer é", "Bearer overridden"):
            response = fetch(server.url, BODY, {**JSON, "Authorization": value})
            assert (response.status, error_of(response)["code"]) == (401, "invalid_api_key")
        assert fetch(server.url, path="/models?key=sesame", method="GET").status == 401
    assert "401" in caplog.text and "sesam" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs an API key"),
        ({"host": "::"}, "needs an API key"),
        ({"host": ""}, "needs an API key"),
        ({"host": "a.test"}, "needs an API key"),
        ({"host": "0.0.0.0", "api_key": ""}, "ASCII"),
        ({"api_key": "two words"}, "ASCII"),
        ({"queue": 0}, "at least 1"),
        ({"port": 65536}, "65535"),
    ],
)
def test_it_refuses_to_listen(options, message, monkeypatch):
    monkeypatch.setenv("PUMICE_API_KEY", "")
    with mock.patch("socket.create_server") as listen:
        with pytest.raises(pumice.InputError, match=message):
            Server(**options)
        listen.assert_not_called()


def test_elsewhere_the_key_takes_the_place_of_the_host_check(monkeypatch):
    monkeypatch.setattr("pumice.serve.access.is_loopback", lambda host: False)
    with serving(FakeModel(), api_key="sesame") as server:
        headers = {**JSON, "Host": "a.test"}
        assert fetch(server.url, BODY, headers).status == 401
        assert fetch(server.url, BODY, {**headers, "Authorization": "Bearer sesame"}).status == 200
