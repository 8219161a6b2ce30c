"""A real server on a free port, and clients for it."""

import http.client
import json
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai

from pumice.serve import Server
from tests.serve.fakes import PATIENCE

HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"Content-Type": "application/json"}


@contextmanager
def serving(model, **options):
    with Server(port=0, **options) as server:
        thread = threading.Thread(target=server.run, args=(model,))
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join(PATIENCE)
    assert not thread.is_alive()


def client_of(url, api_key="unused"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
    return openai.OpenAI(
        base_url=url, api_key=api_key, max_retries=0, timeout=10 * PATIENCE, http_client=direct
    )


def sent(url, body=None, headers=JSON, path="/chat/completions", method="POST"):
    """A connection that has sent its request."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=10 * PATIENCE)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, f"/v1{path}", data, headers)
    return connection


def fetch(*arguments, **options):
    """The response, with its body as `text`."""
    with closing(sent(*arguments, **options)) as connection:
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def error_of(response):
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
