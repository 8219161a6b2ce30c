import gc
import json
import os
import re
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pumice
from pumice import OutOfMemoryError, llm
from pumice.llm.engine.stages import Stage
from pumice.llm.files.opening import open_checkpoint
from pumice.ops.quant.encoders import ENCODERS
from tests.llm.files import definition
from tests.support.language_models import write_llama

EXACT = {"precision": "exact", "cache": "float32"}


def ids_of(reply):
    return [step.token.id for step in reply.steps() if step.token]


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


@pytest.fixture
def model(tiny):
    return llm.load(tiny, device="cpu", **EXACT)


def test_greedy_text_follows_the_greatest_logits(tiny, device):
    model, given = llm.load(tiny, device=device, **EXACT), prompt(600)
    reply = model.generate(given, temperature=0, max_tokens=50)
    found = ids_of(reply)
    logits = definition.logits(open_checkpoint(tiny), np.array(given + found))
    assert found == logits[599:-1].argmax(1).tolist() and len(set(found)) > 5
    assert (reply.finish_reason, reply.prompt_tokens, reply.completion_tokens) == (
        "length",
        600,
        50,
    )


@pytest.mark.parametrize("format", ENCODERS)
def test_weights_in_blocks(format, tmp_path, gpu):
    """Against the `gguf` package's decoding, for a prompt and for one token."""
    import gguf

    path = write_llama(tmp_path / "m.gguf", width=256, layers=1, format=format)
    tensors = gguf.GGUFReader(path).tensors
    floats = {x.name[:-7]: gguf.dequantize(x.data, x.tensor_type) for x in tensors}
    plain = write_llama(tmp_path / "f.gguf", width=256, layers=1, change=lambda _: floats)
    wanted = definition.logits(open_checkpoint(plain), np.array(prompt(9)))
    model = llm.load(path, device=gpu, **EXACT)
    np.testing.assert_allclose(model.logits(prompt(9)), wanted, atol=2e-4)
    np.testing.assert_allclose(model.logits(prompt(9)[:1]), wanted[:1], atol=2e-4)


def test_a_seed_repeats(model):
    first, again, other = (
        ids_of(model.generate("hello", seed=x, max_tokens=20)) for x in (5, 5, 6)
    )
    assert first == again != other
    assert ids_of(model.generate("hello", max_tokens=20)) != first


def test_text_is_that_of_the_tokens_up_to_a_stop(model):
    settings = {"seed": 1, "max_tokens": 80}
    text = "".join(model.generate("hello", **settings))
    assert text == model.detokenize(ids_of(model.generate("hello", **settings)))
    stop = re.findall("[ -~]{2}", text)[-1]
    reply = model.generate("hello", stop=stop, **settings)
    assert ("".join(reply), reply.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_schema_holds(tiny, gpu):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}},
        "required": ["a", "b"],
        "additionalProperties": False,
    }
    reply = llm.load(tiny, device=gpu).chat(
        [{"role": "user", "content": "Hi"}], schema=schema, seed=0
    )
    found = json.loads("".join(reply))
    assert found["a"] in "xy" and isinstance(found["b"], bool) and reply.finish_reason == "stop"


def test_a_schema_that_fails_ends_only_its_own_reply(model):
    other, reply = (
        model.generate("hello", seed=0, max_tokens=9),
        model.generate("a", schema={"type": "object"}),
    )
    first = next(other.steps()).token.id
    with mock.patch.object(
        type(reply._request.constraint), "take", side_effect=pumice.InputError("no")
    ):
        next(reply.steps())
        assert [first, *ids_of(other)] == ids_of(model.generate("hello", seed=0, max_tokens=9))
    with pytest.raises(pumice.InputError, match="no"):
        next(reply.steps())


def test_a_shared_prefix_is_read_once(tiny, model):
    ids_of(model.generate(prompt(200), max_tokens=3))
    given, settings = prompt(200)[:150] + prompt(30, 1), {"seed": 2, "max_tokens": 60}
    reply = model.generate(given, **settings)
    assert ids_of(reply) == ids_of(
        llm.load(tiny, device="cpu", **EXACT).generate(given, **settings)
    )
    assert reply.cached_tokens == 128


@pytest.mark.parametrize("most_pages", [None, 5])
def test_many_threads_each_get_what_they_would_alone(tiny, model, most_pages, gpu):
    """With few pages, sequences must give way to one another."""
    shared = llm.load(tiny, device=gpu, batch=4, **EXACT)
    if most_pages:
        shared._engine.pages._most = most_pages

    def ask(model, number):
        given = prompt(64, 99) + prompt(40 + 2 * number, number)
        reply = model.generate(given, seed=number, max_tokens=24, top_p=1 - number % 2 / 10)
        if number % 4:
            return ids_of(reply)
        return [next(reply.steps()).token.id for _ in range(3)]  # and it is dropped

    with ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda number: ask(shared, number), range(12)))
    assert found == [ask(model, number) for number in range(12)]
    shared.logits([1])
    assert shared._engine.pages.in_use == 0


def test_threads_share_their_steps(model):
    run, batches, start = Stage.run, [], threading.Barrier(4)

    def counted(stage, x, *others, **options):
        batches.append(x.shape[0])
        return run(stage, x, *others, **options)

    def ask(number):
        start.wait()
        return ids_of(model.generate([number], temperature=0, max_tokens=100))

    with mock.patch.object(Stage, "run", counted), ThreadPoolExecutor(4) as pool:
        assert [*map(len, pool.map(ask, range(4)))] == [100] * 4
    assert len(batches) < 250 and max(batches) == 4


def test_closing_from_another_thread_ends_a_reply(model):
    reply = model.generate("hello", temperature=0)
    next(reply.steps())
    (closer := threading.Thread(target=reply.close)).start()
    closer.join()
    assert len(list(reply.steps())) < 3 and reply.finish_reason is None


def test_a_reply_that_is_left_unread_waits_and_then_goes_on(tiny, model):
    single, settings = (
        llm.load(tiny, device="cpu", batch=1, **EXACT),
        {"seed": 1, "max_tokens": 150},
    )
    reply = single.generate("hello", **settings)
    first = next(reply.steps()).token.id
    ids_of(single.generate("other", max_tokens=3))
    assert len(reply._request.tokens) < 50
    assert [first, *ids_of(reply)] == ids_of(model.generate("hello", **settings))


def test_a_nan_does_not_outlive_its_request(tmp_path, device):
    def damaged(tensors):
        tensors["token_embd"][7, 3] = np.inf
        return tensors

    model = llm.load(write_llama(tmp_path / "m.gguf", change=damaged), device=device, batch=1)
    with pytest.raises(pumice.ModelError, match="not finite"):
        next(model.generate([1, 2, 3, 4, 5, 7, 1]))
    for token in range(8, 12):
        assert next(model.generate([token], max_tokens=1).steps())


def test_an_error_reaches_the_request_that_caused_it(model):
    settings, run = {"seed": 1, "max_tokens": 9}, Stage.run

    def small(stage, x, *others, **options):
        if x.shape[1] > 100:
            raise OutOfMemoryError("too long")
        return run(stage, x, *others, **options)

    expected, long = ids_of(model.generate("hello", **settings)), model.generate(prompt(200))
    with mock.patch.object(Stage, "run", small), ThreadPoolExecutor(1) as pool:
        reply = model.generate("hello", **settings)
        first, failure = next(reply.steps()).token.id, pool.submit(next, long)
        assert [first, *ids_of(reply)] == expected and "too long" in str(failure.exception())


def test_a_file_may_be_replaced_once_it_is_loaded(tmp_path, model, gpu):
    loaded = llm.load(path := write_llama(tmp_path / "m.gguf"), device=gpu, **EXACT)
    path.write_bytes(b"")
    settings = {"seed": 0, "max_tokens": 4}
    assert ids_of(loaded.generate("hello", **settings)) == ids_of(
        model.generate("hello", **settings)
    )


def test_an_interrupt_spoils_no_other_reply(tiny, model, gpu):
    shared, settings = llm.load(tiny, device=gpu, **EXACT), {"seed": 3, "max_tokens": 12}
    reply, run = shared.generate(prompt(20), **settings), Stage.run
    first = [next(reply.steps()).token.id for _ in range(4)]

    def interrupted(*arguments, **options):
        run(*arguments, **options)
        raise KeyboardInterrupt

    with mock.patch.object(Stage, "run", interrupted), pytest.raises(KeyboardInterrupt):
        next(shared.generate(prompt(9)))
    assert first + ids_of(reply) == ids_of(model.generate(prompt(20), **settings))


def test_a_model_that_is_too_large_says_what_would_fit(tmp_path, gpu):
    path = write_llama(tmp_path / "m.gguf", width=256, layers=6)
    with pytest.raises(pumice.OutOfMemoryError, match=r"would fit: weights in q\d.*more devices"):
        llm.load(path, device=gpu, memory_limit=18 << 20, context=512)
    with pytest.raises(pumice.OutOfMemoryError, match=r"would fit: context=\d+") as refusal:
        llm.load(path, device=gpu, memory_limit=23 << 20)
    context = int(re.search(r"context=(\d+)", str(refusal.value))[1])
    model = llm.load(path, device=gpu, memory_limit=23 << 20, context=context)
    assert len(ids_of(model.generate(prompt(context - 3), temperature=0))) == 3


def test_layers_are_shared_among_devices(tmp_path, gpu):
    path, settings = (
        write_llama(tmp_path / "m.gguf", width=256, layers=4),
        {"seed": 0, "max_tokens": 6},
    )
    split = llm.load(path, device=[gpu, "cpu"], memory_limit={gpu: 12 << 20}, context=128, **EXACT)
    assert " and " in split.device_name
    whole = llm.load(path, device="cpu", **EXACT)
    assert ids_of(split.generate("hello", **settings)) == ids_of(
        whole.generate("hello", **settings)
    )


def test_a_dropped_model_is_freed(tiny, unchecked):
    model = llm.load(tiny, device=unchecked)
    ids_of(model.generate("hello", max_tokens=3))
    engine = weakref.ref(model._engine)
    del model
    gc.collect()
    assert engine() is None


def test_logits_that_are_not_finite_are_an_error(tmp_path, device):
    def damaged(tensors):
        tensors["output"][7, 3] = np.nan
        return tensors

    model = llm.load(write_llama(tmp_path / "m.gguf", change=damaged), device=device)
    with pytest.raises(pumice.ModelError, match="not finite"):
        next(model.generate("hello"))


def test_a_prompt_past_the_context_is_refused(tiny):
    model = llm.load(tiny, device="cpu", context=70)
    with pytest.raises(llm.ContextError, match="70 tokens, and the context holds 70"):
        model.generate(prompt(70))
    reply = model.generate(prompt(66), temperature=0, max_tokens=100)
    assert (len(ids_of(reply)), reply.finish_reason) == (4, "length")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_k": 0},
        {"top_p": 1.5},
        {"min_p": "0"},
        {"seed": 1.5},
        {"max_tokens": 0},
        {"logprobs": 21},
        {"stop": [""]},
    ],
)
def test_bad_settings_are_named_at_once(model, settings):
    with pytest.raises(pumice.InputError, match=f"^{next(iter(settings))} must be"):
        model.generate("hello", **settings)


@pytest.mark.parametrize("given", [[], "", [10**6], [-1], [1.0], b"a", None, [[1]]])
def test_bad_prompts(model, given):
    with pytest.raises(pumice.InputError, match="token"):
        model.generate(given)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_another_threads_step_leaves_the_child_a_working_model(model):
    expected = ids_of(model.generate(prompt(9), temperature=0, max_tokens=4))
    has_begun, may_end, run = threading.Event(), threading.Event(), Stage.run

    def slowly(*arguments, **options):
        has_begun.set()
        may_end.wait()
        return run(*arguments, **options)

    with ThreadPoolExecutor(1) as pool, mock.patch.object(Stage, "run", slowly):
        other = pool.submit(model.logits, prompt(5))
        has_begun.wait()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            may_end.set()
            os._exit(ids_of(model.generate(prompt(9), temperature=0, max_tokens=4)) != expected)
        may_end.set()
        other.result()
    assert os.waitpid(child, 0)[1] == 0


def test_a_layer_takes_at_most_eight_dispatches_for_a_token(tmp_path, unchecked):
    counts = []
    for layers in 2, 4:
        path = write_llama(tmp_path / f"{layers}.gguf", width=256, layers=layers, format="q4_k")
        model, before = llm.load(path, device=unchecked), pumice.stats()["dispatches"]
        model.logits([1])
        counts.append(pumice.stats()["dispatches"] - before)
    assert 0 < counts[1] - counts[0] <= 2 * 8
