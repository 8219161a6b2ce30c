"""Whatever is done to a model, only a `pumice.Error` may come of loading and running it."""

import random
from collections import Counter, defaultdict
from functools import partial

import onnx
import pytest

import pumice
from pumice.onnx.functions import all_nodes
from tests.onnx import test_conformance as conformance
from tests.support import oversized
from tests.support.mutants import mutant, outcome
from tests.support.running import model, normal, session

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
    ("corpus", "batch"), [*((node_tests, batch) for batch in range(3)), (structures, 0)]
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
