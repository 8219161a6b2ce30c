"""When a worker opens a session, and when it lets go."""

import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import pumice
from pumice.dask import serialization
from tests.dask_.models import dense, dense_feed
from tests.support.running import measured


@pytest.fixture(autouse=True)
def fresh_worker(own_gpu, monkeypatch):
    monkeypatch.setattr(serialization, "_cache", serialization._SessionCache())


def sent(seed=0):
    return pickle.dumps(
        serialization.serialize(pumice.InferenceSession(dense(seed=seed), device="cpu"))
    )


def use(serialized):
    with serialized.opened() as session:
        session.run(None, dense_feed(2))
        return weakref.ref(session)


def test_threads_and_later_computations_share_one_session(own_gpu):
    message = sent()
    with ThreadPoolExecutor(4) as pool:
        sessions = [found() for found in pool.map(use, map(pickle.loads, [message] * 8))]
    assert len(set(sessions)) == 1 and sessions[0].device.id == own_gpu


def test_an_idle_session_makes_way_for_another_but_one_in_use_stays():
    held = pickle.loads(sent(0))
    in_use, idle = use(held), use(pickle.loads(sent(1)))
    assert idle() is not None
    use(pickle.loads(sent(2)))
    assert idle() is None and in_use() is not None


def test_an_idle_session_is_let_go_with_its_memory():
    in_graph = pickle.loads(sent())
    with measured() as changes, mock.patch.object(threading, "Timer") as timer:
        session = use(in_graph.duplicate())
        seconds, time_is_up = timer.call_args.args
        assert seconds == 30 and session() is not None
        time_is_up()
    assert session() is None and changes["device_bytes"] <= 0
