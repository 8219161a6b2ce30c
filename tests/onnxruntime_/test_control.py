"""Choosing a card, and stopping a run."""

import dataclasses
import queue
import threading

import numpy as np
import onnxruntime as real
import pytest

import pumice.onnxruntime as ort
from pumice.onnxruntime import routing
from pumice.onnxruntime.capi import onnxruntime_pybind11_state as state
from pumice.runtime import discovery, submits, vulkan
from pumice.runtime.surveys import Survey
from tests.onnxruntime_.test_api import CPU, CUDA, MODEL, W, X, anywhere, settings  # noqa: F401
from tests.support import processors
from tests.support.running import assert_close, model

LOOP = model("""(int64 n, float[4] x) => (float[4] y) {
    go = Constant<value = bool {1}>()
    y = Loop(n, go, x) <body = turn (int64 i, bool c, float[4] a) => (bool d, float[4] b) {
        b = Cos(a)
        top = ReduceMax<keepdims = 0>(b)
        two = Constant<value = float {2}>()
        d = Less(top, two)
    }>
}""")


@pytest.fixture
def two_cards(monkeypatch, gpu):
    """An integrated GPU and two discrete ones, which are all the device of the tests."""
    info, survey = discovery.resolve(gpu), Survey()
    device = discovery.open_device(info)
    for number, kind in enumerate(["integrated", "discrete", "discrete"]):
        survey.add(dataclasses.replace(info, id=f"vulkan:{number}", kind=kind), lambda: device)
    monkeypatch.setattr(vulkan, "survey", lambda: survey)
    monkeypatch.setattr(discovery, "_PREFERRED", (vulkan,))
    monkeypatch.delenv("PUMICE_DEVICE")
    opened = []
    monkeypatch.setattr(discovery, "open_device", lambda card: opened.append(card.id) or device)
    return opened


def card(session):
    return session.get_provider_options()["PumiceExecutionProvider"]["device"]


def test_device_id_picks_the_card(two_cards):
    options = ort.SessionOptions()
    options.add_provider(CUDA, {"device_id": "1"})
    sessions = [
        ort.InferenceSession(MODEL, providers=[CUDA]),
        ort.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 0})]),
        ort.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 1}), CPU]),
        ort.InferenceSession(MODEL, None, ["DmlExecutionProvider"], [{"device_id": "2"}]),
        ort.InferenceSession(MODEL, options),
    ]
    assert [card(x) for x in sessions] == [f"vulkan:{number}" for number in (1, 1, 2, 0, 2)]
    sessions[0].set_providers([CUDA], [{"device_id": 1}])
    assert card(sessions[0]) == "vulkan:2"
    assert_close(sessions[0].run(["y"], {"x": X})[0], X + W)

    two_cards.clear()
    ort.OrtValue.ortvalue_from_numpy(X, "cuda", 1)
    ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32, "cuda", 2)
    assert two_cards == ["vulkan:2", "vulkan:0"]


@pytest.mark.parametrize("number", [3, -1, "first"])
def test_a_device_id_with_no_card_is_refused(two_cards, number):
    with pytest.raises(state.InvalidArgument, match="device_id"):
        ort.InferenceSession(MODEL, providers=[(CUDA, {"device_id": number})])


def test_a_named_device_wins_and_says_so(two_cards):
    routing.settings.device = "vulkan:1"
    with pytest.warns(UserWarning, match="device_id 1 is overruled"):
        session = ort.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 1})])
    assert card(session) == "vulkan:1"


def test_terminate_stops_an_endless_loop(anywhere):  # noqa: F811
    feed, short = ({"n": np.array(n), "x": W} for n in (2**62, 3))
    session, options, done = ort.InferenceSession(LOOP), ort.RunOptions(), queue.Queue()
    session.run(None, short)

    def run():
        with pytest.raises(state.Fail, match="terminate"):
            session.run(None, feed, options)
        done.put(True)

    threading.Thread(target=run, daemon=True).start()
    with pytest.raises(queue.Empty):
        done.get(timeout=0.3)
    options.terminate = True
    assert done.get(timeout=60)
    options.terminate = False
    expected = real.InferenceSession(LOOP).run(None, short)[0]
    assert_close(session.run(None, short, options)[0], expected)


@pytest.mark.parametrize("anywhere", ["cpu", "gpu"], indirect=True)
def test_terminate_stops_a_model_with_no_loop(anywhere, monkeypatch):  # noqa: F811
    class Late(ort.RunOptions):
        """Reads as set from its fourth look on."""

        terminate = property(lambda _: next(looks, True), lambda *_: None)

    monkeypatch.setattr(submits, "_SUBMIT_SECONDS", 1e-12)
    body = " ".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(6))
    with processors.on("cpu"):  # a compiled one looks only in runs that are long
        session = ort.InferenceSession(model(f"(float[n,n] x0) => (float[n,n] x6) {{ {body} }}"))
    for size in (5, 5, 6, 7):  # a new shape is submitted while it is recorded
        feed, looks = {"x0": np.eye(size, dtype="f")}, iter([False] * 3)
        with pytest.raises(state.Fail, match="terminate"):
            session.run(None, feed, Late())
        assert_close(session.run(None, feed)[0], feed["x0"])
