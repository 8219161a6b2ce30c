"""Whatever is done to a model, only a `pumice.Error` may come of loading and running it."""

import random
from collections import Counter, defaultdict
from functools import partial

import onnx
import pytest

import pumice
from pumice.onnx.loading.functions import all_nodes
from tests.onnx import test_conformance as conformance
from tests.support import oversized
from tests.support.mutants import mutant, outcome
from tests.support.running import model, normal, session
from tests.support.sweeps import exhaustive

MUTANTS = 400  # in each test
_LARGEST_SOURCE = 10_000


def node_tests():
    """ONNX's own, by operator. A damaged Loop may rightly never end."""
    found = defaultdict(list)
    for _, case in sorted((conformance.CASES | conformance.WITH_CONTAINERS).items()):
        operators = [node.op_type for node in all_nodes(case.model.graph.node)]
        if len(case.model.graph.node) == 1 and "Loop" not in operators:
            source, feeds, _ = conformance.parts(case, conformance.as_object)
            if len(source) + sum(getattr(x, "size", 0) for x in feeds.values()) < _LARGEST_SOURCE:
                found[operators[0]].append((source, feeds))
    return list(found.values())


def structures():
    """What the node tests lack: weights, functions and subgraphs inside those."""
    sources = (
        oversized.plain("a = MatMul(x, w)  y = Reshape(a, n)", w=normal(2, 4), n=[2, 2]),
        oversized.with_sparse(2),
        oversized.nested_graphs(3),
        oversized.calls(3, oversized.IN_BRANCH),
        oversized.calls(2, "b = local.F<g: float = @g>(a)", "b = Elu<alpha: float = @g>(a)"),
    )
    return [[(source, oversized.FEEDS)] for source in sources]


@pytest.mark.parametrize(
    ("corpus", "batch"),
    [
        (node_tests, 0),
        *(pytest.param(node_tests, x, marks=exhaustive) for x in (1, 2)),
        (structures, 0),
    ],
)
def test_mutants(tmp_path, corpus, batch):
    (tmp_path / "weights").write_bytes(bytes(4096))
    path, groups, outcomes = tmp_path / "mutant.onnx", corpus(), Counter()
    for seed in range(batch * MUTANTS, (batch + 1) * MUTANTS):
        rng = random.Random(f"original {seed}")
        source, feeds = rng.choice(rng.choice(groups))
        path.write_bytes(mutant(source, feeds, seed))
        try:
            outcomes[outcome(partial(session, path, "cpu", memory_limit=16 << 20), feeds)] += 1
        except Exception as error:
            error.add_note(f"mutant {seed}, of {onnx.load_from_string(source).graph.name}: {path}")
            raise
    assert min(outcomes[x] for x in ("refused", "loaded", "ran")) > MUTANTS / 50


def test_a_wrong_axis_in_a_loop_that_the_host_drives():
    text = """(float[2] x) => (float[2] y) {
        y = Loop("", yes, x) <body = g (int64 i, bool c, float[2] h) => (bool c, float[2] k) {
            k = Softmax<axis = 2>(h)
        }>
    }"""
    with pytest.raises(pumice.InputError, match="node 'k': axis 2 is out of range"):
        session(model(text, yes=True), "cpu").run(None, oversized.FEEDS)


@pytest.mark.parametrize(
    ("node", "shapes", "words"),
    [
        ("RNN(t, w, r)", {"w": (1, 3, 2), "r": (1, 1, 1)}, "W must have 3 axes, .* of size 1,"),
        ("LSTM(t, w, r)", {"w": (1, 4, 2), "r": (1, 1, 1, 1)}, "R must have 3 axes"),
        ("GRU(t, w, r, b)", {"w": (1, 6, 2), "r": (1, 6, 2), "b": (1, 2)}, "B must .* size 12,"),
        (
            "LSTM(t, w, r, , , , , p)",
            {"w": (1, 4, 2), "r": (1, 4, 1), "p": (1, 6)},
            r"a state of float32 \[1, 1\] into one of float32 \[1, 2\]",
        ),
        (
            'LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="gated">(k, k, k, , d)',
            {"k": (1, 3, 1), "d": (1, 3, 2)},
            "one decay for each head",
        ),
    ],
    ids=["W", "R", "B", "peepholes", "decay"],
)
def test_weights_that_do_not_fit_a_recurrent_state(node, shapes, words):
    weights = {name: normal(*shape) for name, shape in (shapes | {"t": (3, 1, 2)}).items()}
    source = model(f"() => (float[] y) {{ y = {node} }}", 27, **weights)
    with pytest.raises(pumice.InputError, match=words):
        session(source, "cpu").run(None, {})
