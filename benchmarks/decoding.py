"""GPT-2 chooses the likeliest token over and over, with its cache on the device."""

import gc
import math
import statistics
from functools import partial

import numpy as np
import torch

import pumice
from benchmarks import models
from benchmarks.cells import attempt, checked, figure, milliseconds, row
from benchmarks.inputs import DECODERS, PAST
from benchmarks.networks import exported
from benchmarks.timing import finished, timed
from pumice.runtime import background

PROMPT = np.array([[464, 3139, 286, 4881, 318, 257, 1748, 326, 468, 867, 1468, 6832]])
TOKEN = np.array([[262]])
TOLERANCE = 1e-3


def _feed(ids, past):
    total = past[0].shape[2] + ids.shape[1]
    positions = np.arange(total - ids.shape[1], total)[None]
    feed = {"ids": ids, "mask": np.ones((1, total), np.int64), "positions": positions}
    return feed | dict(zip(PAST, past, strict=False))


def _empty_cache(session):
    return [np.zeros((1, 12, 0, 64), np.float32) for _ in session.get_outputs()[1:]]


def _ours(session, prompt, count):
    """The logits that each new token was chosen from."""
    ids, past, steps = prompt, _empty_cache(session), []
    for _ in range(count):
        logits, *past = session.run_on_device(None, _feed(ids, past), download=["logits"])
        steps.append(logits[0, -1])
        ids = logits[:, -1:].argmax(-1)
    return finished(steps)


def _theirs(model, prompt, count):
    """The same. The host waits for the device only at the end."""
    ids, cache, steps = torch.from_numpy(prompt).cuda(), None, []
    for _ in range(count):
        result = model(ids, past_key_values=cache, use_cache=True)
        steps.append(result.logits[0, -1])
        ids, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
    torch.cuda.synchronize()
    return steps


def _check(model, steps):
    """Against PyTorch on the CPU, given the same tokens: a near tie may go either way."""
    logits = np.stack([torch.as_tensor(step).cpu().numpy() for step in steps])
    text = np.concatenate([PROMPT[0], logits[:-1].argmax(-1)])
    expected = model(torch.from_numpy(text)[None]).logits[0, -len(steps) :].numpy()
    return checked(logits, expected, TOLERANCE)


def _warm_up(generate, runner):
    for length in (2, 3, 4):  # all of it shorter than the prompt
        generate(runner, PROMPT[:, :length], 4)
    background.settle()
    gc.collect()  # or a full collection, of all that PyTorch imports, falls due in one generation


def _rates(generate, runner, model, count):
    """Tokens a second at first and later, our kernels compiled in each, and the error."""
    _warm_up(generate, runner)
    times, compiled = [], [pumice.stats()["kernels_compiled"]]
    generations = []
    for _ in range(4):
        seconds, steps = timed(generate, runner, PROMPT, count)
        times.append(seconds)
        generations.append(steps)
        compiled.append(pumice.stats()["kernels_compiled"])
    error = max(_check(model, steps) for steps in (generations[0], generations[-1]))
    rates = count / times[0], count / statistics.median(times[1:])
    return rates, (compiled[1] - compiled[0], compiled[-1] - compiled[1]), error


def _our_host(session, prompt, count):
    """The median seconds until a call returns, and the last logits. The token is fixed."""
    _, *past = finished(session.run_on_device(None, _feed(prompt, _empty_cache(session))))
    times = []
    for _ in range(count):
        seconds, (logits, *past) = finished(timed(session.run_on_device, None, _feed(TOKEN, past)))
        times.append(seconds)
    return statistics.median(times), np.asarray(logits)


def _their_host(model, prompt, count):
    token, result = torch.from_numpy(TOKEN).cuda(), model(torch.from_numpy(prompt).cuda())
    step, times = partial(model, token, past_key_values=result.past_key_values), []
    for _ in range(count):
        torch.cuda.synchronize()
        seconds, result = timed(step)
        times.append(seconds)
    return statistics.median(times), result.logits.cpu().numpy()


def _host(options, name, path):
    def seconds(generate, runner):
        _warm_up(generate, runner)
        median, logits = generate(runner, PROMPT, options.tokens)
        checked(logits, expected, TOLERANCE)
        return median

    model, text = models.gpt2(name), np.hstack([PROMPT, *[TOKEN] * options.tokens])
    expected = model(torch.from_numpy(text)).logits[:, -1:].numpy()
    with pumice.InferenceSession(path, device=options.device) as session:
        ours = seconds(_our_host, session)
    theirs = attempt("PyTorch on GPT-2", lambda: seconds(_their_host, model.cuda()))
    return milliseconds(ours), milliseconds(theirs)


def run(options):
    paths = {name: exported(options.folder, name, "float32") for name in DECODERS}
    path, model = paths["gpt2"], models.gpt2()
    session, peer = pumice.InferenceSession(path, device=options.device), models.gpt2()
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = False
    yield

    titles = "Pumice tokens/s", "PyTorch eager tokens/s", "ratio", "kernels compiled", "our error"
    yield f"GPT-2, float32, {options.tokens} tokens", *titles
    ours, compiled, error = _rates(_ours, session, model, options.tokens)
    theirs = attempt(
        "PyTorch on GPT-2",
        lambda: _rates(_theirs, peer.cuda(), model, options.tokens)[0],
        otherwise=(math.nan, math.nan),
    )
    names = "every length is new", "the same lengths again"
    for name, our, their, kernels in zip(names, ours, theirs, compiled, strict=True):
        yield name, figure(our, 0), figure(their, 0), figure(our / their), kernels, f"{error:.0e}"
    yield "time of new / repeated", *(figure(again / new) for new, again in (ours, theirs))
    yield None
    yield "the host's time for a token, every length new", "Pumice", "PyTorch eager"
    for name, layers in DECODERS.items():
        yield row(f"{layers} layers", _host, options, name, paths[name])
