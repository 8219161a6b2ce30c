"""On two worker processes, with everything bound to 127.0.0.1."""

import os
import re
import threading
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client, Event, LocalCluster, wait
from rich.progress import Progress

import pumice
import pumice.array as xp
from pumice.dask import from_numpy, progress, run, serialization, to_numpy
from tests.dask_.models import LOOKUP, NOISY, dense, dense_feed
from tests.support.devices import gpu_id
from tests.support.running import assert_close, normal, reference

PATIENCE = 120  # seconds, after which a test fails rather than hangs


@pytest.fixture(scope="module")
def cluster():
    """Its tasks run where a test puts them."""
    no_stealing = dask.config.set({"distributed.scheduler.work-stealing": False})
    with (
        no_stealing,
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # any free port for its HTTP
            env={"PUMICE_DEVICE": gpu_id()},
            memory_limit=None,
        ) as started,
    ):
        yield started


@pytest.fixture
def client(cluster, one_thread):
    with Client(cluster) as connected:
        connected.wait_for_workers(2, PATIENCE)
        yield connected


def on_cpu(source, **options):
    return pumice.InferenceSession(source, device="cpu", **options)


def workers(client):
    return list(client.nthreads())


def test_nothing_listens_beyond_this_machine(client):
    processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
    sockets = [x for process in processes for x in process.net_connections()]
    assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def spying():
    real = pumice.InferenceSession.__init__
    return mock.patch.object(pumice.InferenceSession, "__init__", autospec=True, side_effect=real)


def start_spying():
    spying().start()


def devices_of_new_sessions():
    devices = [call.args[0].device.id for call in pumice.InferenceSession.__init__.call_args_list]
    mock.patch.stopall()
    return devices


def test_each_worker_opens_the_model_once_on_its_own_device_and_the_scheduler_never(client):
    feed, session = dense_feed(24), on_cpu(dense())
    lazy = {name: da.from_array(x, (4, -1)) for name, x in feed.items()}
    client.run(start_spying)
    packing = mock.patch.object(
        serialization.SerializedSession,
        "__reduce__",
        autospec=True,
        side_effect=serialization.SerializedSession.__reduce__,
    )
    with spying() as opened_here, packing as serialize:  # the scheduler is in this process
        for batch_size, worker in enumerate(2 * workers(client), 2):
            outputs = run(session, None, lazy, batch_size=batch_size)
            results = client.compute(outputs, workers=[worker], sync=True)
            for result, expected in zip(results, reference(dense(), feed), strict=True):
                assert_close(result, expected)
    assert list(client.run(devices_of_new_sessions).values()) == [[gpu_id()]] * 2
    assert not opened_here.called
    assert serialize.call_count <= 2 * 4  # in each computation, to the scheduler and from there


def test_an_error_in_a_worker_arrives_as_it_was(client):
    (y,) = run(on_cpu(LOOKUP), None, {"ids": da.from_array(np.array([0, 1, 2, 9]), 2)})
    with pytest.raises(pumice.InputError) as caught:
        y.compute()
    assert caught.value.__notes__ == [f"in rows 0 to 1 of block 1, on {gpu_id()}"]
    assert_close(y[:2].compute(), reference(LOOKUP, {"ids": np.arange(2)})[0])


def our_chunks(keys, dask_worker):
    chunks = (dask_worker.data[key] for key in keys)
    return [(x.device, x.node.data is not None) for x in chunks]


def test_our_chunks_cross_between_workers(client):
    data, (first, second) = normal(32, 16), workers(client)
    x = client.persist(np.tanh(from_numpy(da.from_array(data, 16))), workers=[first])
    wait(x, PATIENCE)
    assert client.run(our_chunks, list(x.dask), workers=[first])[first] == [(gpu_id(), True)] * 2
    assert list(client.nbytes(list(x.dask), summary=False).values()) == [data.nbytes // 2] * 2
    result = client.compute(to_numpy(x.T @ x), workers=[second], sync=True)
    assert_close(result, np.tanh(data).T @ np.tanh(data))


@pytest.mark.parametrize(("convert", "kind"), [(from_numpy, xp.Array), (to_numpy, np.ndarray)])
def test_chunks_are_shuffled_between_workers(client, convert, kind):
    data = normal(16, 16)
    result = convert(da.from_array(data, (4, 16))).rechunk((16, 4), method="p2p").compute()
    assert type(result) is kind
    np.testing.assert_array_equal(result, data)


def once_released(x):
    assert Event("released").wait(PATIENCE)
    return x


def test_the_bar_moves_while_the_cluster_works(client, capsys):
    halfway, update = threading.Event(), Progress.update

    def watch(bar, task, *, completed, total):
        update(bar, task, completed=completed, total=total)
        if (completed, total) == (1, 2):
            halfway.set()

    with mock.patch.object(Progress, "update", watch), progress():
        future = client.submit(once_released, client.submit(abs, -1))
        assert halfway.wait(PATIENCE)
        Event("released").set()
        assert future.result(PATIENCE) == 1
    assert "2/2 tasks" in capsys.readouterr().err


_finished = []


def stalling(block, victim):
    """The victim hangs in its third block."""
    if os.getpid() == victim and len(_finished) == 2:
        Event("midway").set()
        threading.Event().wait(PATIENCE)
    _finished.append(block)
    return block


def finished_and_held(dask_worker):
    return sum(any(block is x for x in dask_worker.data.values()) for block in _finished)


def test_a_worker_is_killed_midway_and_no_row_is_lost_or_doubled(client, capsys):
    data, (address, victim) = normal(95, 4), next(iter(client.run(os.getpid).items()))
    outputs = run(on_cpu(NOISY, seed=5), None, {"x": da.from_array(data, (8, 4))}, batch_size=3)
    rows = da.concatenate(outputs, axis=1).rechunk({1: -1})
    with progress():
        stalled = rows.map_blocks(stalling, victim, meta=rows._meta)
        kept = client.persist(stalled, workers=[address], allow_other_workers=True)
        assert Event("midway").wait(PATIENCE)
        assert client.run(finished_and_held)[address] == 2
        psutil.Process(victim).kill()
        wait(kept, PATIENCE)
    result = kept.compute()
    assert victim not in client.run(os.getpid, on_error="ignore").values()
    assert_close(result[:, :4], reference(NOISY, {"x": data})[0])
    assert_close(result[:, 4:], outputs[1].compute(scheduler="synchronous"), 1e-5)
    assert re.search(r" ([1-9]\d*)/\1 tasks", capsys.readouterr().err)
