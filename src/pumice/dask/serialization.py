"""Carries a session to the workers, and keeps it open there for as long as it is of use."""

import pickle
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from pumice.onnx import InferenceSession

LINGER = 30.0
"""Seconds. Dask drops a worker's session between computations, and when the worker idles."""

_names: WeakKeyDictionary[InferenceSession, str] = WeakKeyDictionary()


class SerializedSession:
    """A session in a graph. Unpickling one opens nothing, so a scheduler may pass it on.

    It does not tell Dask its size. The scheduler would count that against every task, and move the
    blocks to the one worker that has the model.
    """

    def __init__(self, name: str, contents: InferenceSession | bytes) -> None:
        self.name, self._contents = name, contents
        self._session: InferenceSession | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        contents = self._contents
        return SerializedSession, (
            self.name,
            contents if type(contents) is bytes else pickle.dumps(contents),
        )

    def __dask_tokenize__(self) -> str:
        return self.name

    def duplicate(self) -> "SerializedSession":
        """What tasks open, since a worker may keep the graph's own for as long as any result."""
        return SerializedSession(self.name, self._contents)

    @contextmanager
    def opened(self) -> Iterator[InferenceSession]:
        if isinstance(self._contents, InferenceSession):
            yield self._contents
            return
        self._session = _cache.take(self.name, self._contents)
        try:
            yield self._session
        finally:
            _cache.keep(self._session)


def serialize(session: InferenceSession) -> SerializedSession:
    return SerializedSession(_names.setdefault(session, f"session-{uuid.uuid4().hex}"), session)


class _SessionCache:
    """The sessions of this process: those that Dask holds and, for a while, the last used."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: WeakValueDictionary[str, InferenceSession] = WeakValueDictionary()
        self._last: list[InferenceSession] = []
        self._timer: threading.Timer | None = None

    def take(self, name: str, pickled: bytes) -> InferenceSession:
        with self._lock:
            if (session := self._open.get(name)) is None:
                self._last.clear()  # the new model may need its memory
                session = self._open[name] = pickle.loads(pickled)
            return session

    def keep(self, session: InferenceSession) -> None:
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
            self._last[:] = [session]
            self._timer = threading.Timer(LINGER, self._last.clear)
            self._timer.name, self._timer.daemon = "pumice-linger", True
            self._timer.start()


_cache = _SessionCache()
