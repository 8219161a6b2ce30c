"""The listening socket, and uvicorn on it."""

import asyncio
import os
import socket
from typing import Self

import uvicorn

from pumice.core.errors import InputError
from pumice.llm import LanguageModel
from pumice.serve.access import Access
from pumice.serve.jobs import Jobs
from pumice.serve.routes import application

_GRACE_SECONDS = 1  # at a stop, for clients that neither read nor finish their request


class Server:
    """Takes its port at once, so that a wrong one is found before a model is loaded.

    `api_key` defaults to the variable PUMICE_API_KEY, and is needed unless `host` is a loopback
    address. Port 0 picks a free one. At most `queue` requests run or wait.
    """

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        queue: int = 128,
    ) -> None:
        if api_key is None:
            api_key = os.environ.get("PUMICE_API_KEY") or None
        self._access = Access(host, api_key)
        if queue < 1:
            raise InputError(f"queue must be at least 1, got {queue}")
        if not 0 <= port <= 65535:
            raise InputError(f"port must be from 0 to 65535, got {port}")
        self._jobs = Jobs(queue)
        self._should_stop = False
        family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        self._socket = socket.create_server((host, port), family=family)
        # asyncio does this only for sockets of its own. Without it, tokens wait for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{name}:{self._socket.getsockname()[1]}/v1"

    def run(self, model: LanguageModel) -> None:
        """Serves `model` until `stop` is called or, in the main thread, until Ctrl-C."""
        config = uvicorn.Config(
            self._access.guard(application(model, self._jobs)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # it shows the query, where a client may have put its key
        )
        _Uvicorn(config, self).run([self._socket])

    def stop(self) -> None:
        """Makes `run` return. Any thread may call it."""
        self._should_stop = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, owner: Server) -> None:
        super().__init__(config)
        self._owner = owner

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._owner._should_stop

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._owner._jobs.stop()  # or uvicorn would wait for their replies
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        """uvicorn's own timeout would cancel their tasks, and log a traceback for each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
