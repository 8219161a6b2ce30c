"""A model past a limit is refused in words that name it, and one at the limit loads."""

from unittest import mock

import numpy as np
import pytest

import pumice
from pumice.compiler.passes import patterns
from pumice.onnx.loading import limits
from tests.support import oversized
from tests.support.nodes import BOTH
from tests.support.oversized import FEEDS, calls, nested_graphs, plain
from tests.support.running import assert_close, model, normal, reference, session

X = FEEDS["x"]


@pytest.mark.parametrize("case", oversized.CASES)
def test_past_a_limit(case):
    make, words = oversized.CASES[case]
    with pytest.raises(pumice.Error, match=words):
        session(make(), "gpu").run(None, FEEDS)


def test_a_file_past_protobufs_limit(tmp_path):
    with (path := tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2**31)  # a hole, which takes no room
    with pytest.raises(pumice.ModelError, match="those are under 2 GiB"):
        session(path, "cpu")


AT_A_LIMIT = {
    "branches": (lambda: nested_graphs(30), -X),
    "loops": (lambda: nested_graphs(30, "Loop"), -X),
    "graphs by calls": (lambda: calls(31, oversized.IN_BRANCH), -X),
    "functions": (lambda: calls(100, "b = local.F(a)"), -X),
    "rank": (lambda: plain("y = Expand(x, n)", n=[1] * 32), X.reshape(*[1] * 31, 2)),
    "constant": (
        lambda: plain("c = Expand(k, n)  y = Gather(c, i)", k=X[:1], n=[2**32], i=[-1]),
        X[:1],
    ),
}


@pytest.mark.parametrize("case", AT_A_LIMIT)
def test_at_a_limit(case):
    make, expected = AT_A_LIMIT[case]
    np.testing.assert_array_equal(*session(make(), "cpu").run(None, FEEDS), expected, strict=True)


@pytest.mark.parametrize(
    ("source", "nodes"),
    [
        (plain("a = Neg(x)  b = Neg(a)  y = Neg(b)"), 3),
        (nested_graphs(9), 10),
        (calls(4, "t = local.F(a)  b = local.F(t)"), 15 + 8),
    ],
    ids=["flat", "subgraphs", "calls and what they expand to"],
)
def test_nodes_are_counted_exactly(monkeypatch, source, nodes):
    monkeypatch.setattr(limits, "MOST_NODES", nodes)
    np.testing.assert_array_equal(abs(*session(source, "cpu").run(None, FEEDS)), abs(X))
    monkeypatch.setattr(limits, "MOST_NODES", nodes - 1)
    with pytest.raises(pumice.UnsupportedError, match=r"more than [\d,]+ nodes"):
        session(source, "cpu")


def test_a_constant_past_the_limit_may_come_from_weights_a_sixteenth_its_size(monkeypatch):
    def tiled(times):
        source = plain("y = Tile(w, n)", w=np.ones(5000, np.float32), n=[times])
        return session(source, "cpu").run(None, FEEDS)

    monkeypatch.setattr(limits, "MOST_CONSTANT_ELEMENTS", 5000)
    np.testing.assert_array_equal(*tiled(16), np.ones(80_000))
    with pytest.raises(pumice.UnsupportedError, match="a computed constant may have 5,000"):
        tiled(17)


@BOTH
def test_a_small_constant_from_a_large_one_is_left_to_the_device(profile):
    body = "r = Range(one, n, one)  most = ReduceMax(r)  y = Add(x, most)"
    loaded = session(plain(body, one=np.float32(1), n=np.float32(2**22 + 2)), profile)
    np.testing.assert_array_equal(*loaded.run(None, FEEDS), X + 2**22 + 1)
    assert len(loaded._report(FEEDS).operations) > 1


def test_a_long_chain_of_scales_is_not_all_folded_into_a_convolution():
    """Each that is folded costs as much as all before it."""
    chain = " ".join(f"v{i + 1} = Mul(v{i}, scale)" for i in range(20))
    text = f"(float[1,2,4,4] x) => (float[1,3,2,2] v20) {{ v0 = Conv(x, w)  {chain} }}"
    scale = np.float32([0.9, 1.1, -1]).reshape(3, 1, 1)
    source, feeds = model(text, w=normal(3, 2, 3, 3), scale=scale), {"x": normal(1, 2, 4, 4)}
    with mock.patch.object(patterns, "evaluate", side_effect=patterns.evaluate) as evaluations:
        assert_close(*session(source, "gpu").run(None, feeds), *reference(source, feeds))
    assert evaluations.call_count == 8
