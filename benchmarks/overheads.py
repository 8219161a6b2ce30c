"""What is paid for each dispatch, and for each new shape."""

import gc
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import pumice
from benchmarks import inputs, sessions
from benchmarks.cells import checked, row
from benchmarks.networks import TOLERANCES, exported
from benchmarks.timing import first_and_repeated, median_seconds
from pumice.runtime import background

NODES = 10_000


def _chain(device, optimize):
    nodes = [helper.make_node("Add", [f"x{i}", f"c{i}"], [f"x{i + 1}"]) for i in range(NODES)]
    steps = [numpy_helper.from_array(np.float32([2 + i % 7]), f"c{i}") for i in range(NODES)]
    ends = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, [1])] for i in (0, NODES)]
    model = helper.make_model(helper.make_graph(nodes, "chain", *ends, steps))
    feed, start = {"x0": np.float32([1])}, time.perf_counter()
    session = pumice.InferenceSession(model.SerializeToString(), device=device, optimize=optimize)
    before = pumice.stats()["dispatches"]
    (total,) = session.run(None, feed)
    first, dispatches = time.perf_counter() - start, pumice.stats()["dispatches"] - before
    assert total == 1 + sum(2 + i % 7 for i in range(NODES)), "the chain's sum is wrong"
    each = median_seconds(lambda: session.run(None, feed)) / NODES
    figure = (
        f"{each * 1e6:.3f} µs a node; {dispatches} dispatches; first result after {first:.1f} s"
    )
    return [figure]


def _new_lengths(options, batch):
    path = exported(options.folder, "minilm", "float32")
    session = pumice.InferenceSession(path, device=options.device)
    for tokens in (12, 20, 31):
        session.run(None, inputs.feeds("minilm", "float32", batch, tokens))
    background.settle()
    gc.collect()  # or a full collection, of all that was imported, falls due in one timed call
    before, times, checks = pumice.stats()["kernels_compiled"], [], []
    for tokens in np.random.default_rng(0).permutation(range(32, 513))[:40].tolist():
        feed = inputs.feeds("minilm", "float32", batch, tokens)
        *seconds, result = first_and_repeated(session, feed)
        times.append(seconds)
        checks.append((feed, result))
    reference = sessions.reference(path)
    for feed, result in checks[::8]:
        checked(result, reference.run(None, feed)[0], TOLERANCES["float32"])
    compiled = pumice.stats()["kernels_compiled"] - before
    first, repeated = np.transpose(times)
    median, most, worst = np.percentile(first - repeated, (50, 90, 100)) * 1e3
    figure = f"{median:.1f} ms more (90%: {most:.1f}, worst: {worst:.1f})"
    total = first.sum() / repeated.sum()
    ratio = f"{np.median(first / repeated):.2f} times a repeat ({total:.2f} in all)"
    return [f"{ratio}; {figure}; {compiled} kernels compiled"]


def _dispatches(options, batch):
    path = exported(options.folder, "minilm", "float32")
    session = pumice.InferenceSession(path, device=options.device)
    feed = inputs.feeds("minilm", "float32", batch)
    session.run(None, feed)  # this one also prepares the weights
    before = pumice.stats()["dispatches"]
    session.run(None, feed)
    return [f"{pumice.stats()['dispatches'] - before} dispatches"]


def run(options):
    yield
    yield "what", "cost"
    for optimize in (False, True):
        yield row(f"{NODES} Add nodes, optimize={optimize}", _chain, options.device, optimize)
    for batch in (1, 8):
        yield row(f"minilm, batch {batch}, 40 new lengths", _new_lengths, options, batch)
    for batch in options.batches:
        yield row(f"minilm, batch {batch}, one call", _dispatches, options, batch)
