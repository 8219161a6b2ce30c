"""A function under `jit` or `loop` follows what it reads from outside, as plain code would."""

import array
import configparser
import contextvars
import functools
import gc
import io
import itertools
import json
import math
import operator
import queue
import random
import secrets
import statistics
import sys
import threading
import time
import weakref
from collections import Counter, deque, namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn

USED_IN_SCRIPTS = array, configparser, contextvars, io, operator, queue, secrets, statistics
USED_IN_SCRIPTS += weakref, Counter, deque
Pair = namedtuple("Pair", "first second")


class Plain:
    __match_args__ = ("value",)

    def __init__(self, value=None):
        self.value = value

    def times(self, x):
        return x * self.value

    __call__ = times

    @property
    def indirect(self):
        return self.value


class Slotted:
    __slots__ = ("value",)


@dataclass(frozen=True)
class Frozen:
    value: object


def program(source):
    """A script with `put(v)`, which binds a value somewhere, and `f(x)`, which reads it."""
    names = {**globals(), "partial": partial, "SimpleNamespace": SimpleNamespace, "runs": []}
    names["module"] = ModuleType("settings")
    setup, binding, expression = source
    exec(
        f"{setup}\ndef put(v):\n global g\n {binding}\n"
        f"def f(x):\n runs.append(1)\n return {expression}",
        names,
    )
    return names["put"], names["f"], names["runs"]


CLOSURE = """
def make():
    held = None
    def put(v):
        nonlocal held
        held = v
    return put, lambda x: sum(x * held for _ in range(1))
"""
MATCH = """
o = Plain()
def h():
    match o:
        case Plain({}):
            return k
"""
DERIVED = """
class K: pass
class L(K):
    def h(self): return super().h()
o = L()
"""
PARSER = "c = configparser.ConfigParser()"
REPLAYED = {
    "global": ("", "g = v", "x * g"),
    "by name": ("", "g = v", "x * globals()['g']"),
    "by a variable's name": ("name = 'g'", "g = v", "x * globals()[name]"),
    "eval": ("", "g = v", "eval('x * g')"),
    "set": ("o = Plain(); os = {o}", "o.value = v", "sum(x * o.value for o in os)"),
    "key": ("o = Plain(); os = {o: 1}", "o.value = v", "sum(x * o.value for o in os)"),
    "object array": ("os = np.array([Plain()])", "os[0].value = v", "sum(x * o.value for o in os)"),
    "arithmetic": ("", "g = v", "x * (g / 2 + g / 2)"),
    "helper": ("def h(x): return x * g", "g = v", "h(x)"),
    "closure": (f"{CLOSURE}\nset_it, h = make()", "set_it(v)", "h(x)"),
    "attribute": ("o = Plain()", "o.value = v", "x * o.value"),
    "nested": ("o = Plain(Plain())", "o.value.value = v", "x * o.value.value"),
    "method": ("o = Plain()", "o.value = v", "o.times(x)"),
    "callable": ("o = Plain()", "o.value = v", "o(x)"),
    "property": ("o = Plain()", "o.value = v", "x * o.indirect"),
    "slot": ("o = Slotted()", "o.value = v", "x * o.value"),
    "class": ("class K: k = 0\no = K()", "K.k = v", "x * o.k"),
    "module": ("", "module.k = v", "x * module.k"),
    "item": ("d = {}", "d.update(k=v, unread=object())", "x * d['k']"),
    "get": ("d = {}", "d.update(k=v, unread=object())", "x * d.get('k', 1)"),
    "variable key": ("d = {}; key = 'k'", "d[key] = v", "x * d[key]"),
    "handed on": ("d = {}\ndef h(x, c): return x * c['k']", "d.update(k=v, j=[])", "h(x, d)"),
    "new dict": ("", "g = {'k': [0, v]}", "x * g['k'][-1]"),
    "named tuple": ("", "g = Pair(0, v)", "x * g.second"),
    "data class": ("", "g = Frozen(v)", "x * g.value"),
    "namespace": ("", "g = SimpleNamespace(k=v)", "x * g.k"),
    "iterated": ("", "g = [v, v]", "sum(x * k for k in g) / 2"),
    "objects": ("os = [Plain()]", "os[0].value = v", "sum(x * o.value for o in os)"),
    "inner jit": ("h = pumice.jit(lambda x: x * g)", "g = v", "h(x)"),
    "loop": ("", "g = v", "pumice.loop(2, lambda i, y: x * g, x)"),
    "grad": ("h = pumice.grad(lambda x: (x * g).sum())", "g = v", "h(x)"),
}
RETRACED = {
    "getattr": ("o = Plain()", "o.value = v", "x * getattr(o, 'value')"),
    "lines": ("o = Plain(); n = 'value'", "o.value = v", "x * getattr(\no,\nn)"),
    "attrgetter": ("o = Plain(); h = operator.attrgetter('value')", "o.value = v", "x * h(o)"),
    "new attrgetter": ("o = Plain()", "o.value = v", "x * operator.attrgetter('value')(o)"),
    "match": (MATCH.format("value=k"), "o.value = v", "x * h()"),
    "match by position": (MATCH.format("k"), "o.value = v", "x * h()"),
    "weak dict": ("o = Plain(); d = weakref.WeakValueDictionary(o=o)", "o.k = v", "x * d['o'].k"),
    "absent in class": (
        "class K: pass",
        "v > 2 and setattr(K, 'k', v)",
        "x * getattr(K(), 'k', 2)",
    ),
    "new instance": ("class K:\n def h(self): return self.k", "K.k = v", "x * K().h()"),
    "new tuple": ("class K(Pair): pass\ndef h(o): return o.k", "K.k = v", "x * h(K(1, 2))"),
    "type": ("class K: pass\no = K()", "K.k = v", "x * type(o).k"),
    "new property": ("class K: pass\no = K()", "K.k = property(lambda _: v)", "x * o.k"),
    "new call": ("class K: pass\no = K()", "K.__call__ = lambda _, x: x * v", "o(x)"),
    "new base method": (DERIVED, "K.h = lambda _: v", "x * o.h()"),
    "super": (DERIVED.replace(".h()", ".k"), "K.k = v", "x * o.h()"),
    "new default": ("def h(x, k=0): return x * k", "h.__defaults__ = (v,)", "h(x)"),
    "new keyword": ("def h(x, *, k=0): return x * k", "h.__kwdefaults__['k'] = v", "h(x)"),
    "cached": ("h = functools.cache(lambda: {})", "h()['k'] = v", "x * h()['k']"),
    "cached object": ("h = functools.lru_cache(lambda: Plain())", "h().k = v", "x * h().k"),
    "context": ("c = contextvars.ContextVar('c')", "c.set(v)", "x * c.get()"),
    "weak": ("o = Plain(); r = weakref.ref(o)", "o.value = v", "x * r().value"),
    "view": ("d = {}; values = d.values()", "d['k'] = v", "x * sum(values)"),
    "array module": ("a = array.array('d', [0])", "a[0] = float(v)", "x * a[0]"),
    "record": ("r = np.zeros(1, 'f8,f8')[0]", "r[0] = float(v)", "x * r[0]"),
    "polynomial": ("p = np.poly1d([1.])", "p[0] = float(v)", "x * p(1)"),
    "parser": (PARSER, "c['a'] = {'k': float(v)}", "x * c.getfloat('a', 'k')"),
    "event": ("e = threading.Event()", "g = v; v > 2 and e.set()", "x * (g if e.is_set() else 2)"),
    "slice": ("a = np.zeros(9)", "a[:2] = float(v)", "x * a[:2]"),
    "list slice": ("a = [0, 0]", "a[1] = v", "x * sum(a[1:])"),
    "length": ("a = []", "a[:] = range(int(v))", "x * len(a)"),
    "vars": ("o = Plain()", "o.value = v", "x * vars(o)['value']"),
    "result": ("o = Plain()\ndef h(): return o", "o.value = v", "x * h().value"),
    "deep result": ("o = Plain(Plain())", "o.value.value = v", "x * (lambda: o)().value.value"),
    "absent": ("o = Plain()", "float(v) != 2 and setattr(o, 'k', v)", "x * getattr(o, 'k', 2)"),
    "proxy": ("d = {}; p = type(vars(Plain))(d)", "d['k'] = v", "x * p['k']"),
    "computed key": ("d = {}", "d['kk'] = v", "x * d['k' * len([1, x])]"),
    "values": ("d = {}", "d['k'] = v", "x * sum(d.values())"),
    "keywords": ("d = {}\ndef h(x, k): return x * k", "d['k'] = v", "h(x, **d)"),
    "new object": ("", "g = Plain(v)", "x * g.value"),
    "new function": ("", "g = lambda x: x * v", "g(x)"),
    "partial": ("o = Plain(); h = partial(Plain.times, o)", "o.value = v", "h(x)"),
    "default": ("d = {}\ndef h(x, c=d): return x * c['k']", "d['k'] = v", "h(x)"),
    "layer": ("o = Plain(); m = nn.Sequential(o)", "o.value = v", "m(x)"),
    "shadowed": ("class K: k = 2\no = K()", "float(v) != 2 and setattr(o, 'k', v)", "x * o.k"),
}
KINDS = {
    "float": float,
    "array": lambda v: xp.asarray(float(v)),
    "int": int,
    "scalar": np.float32,
    "numpy": lambda v: np.array(float(v)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [*REPLAYED, *RETRACED])
def test_a_rebound_value_is_followed(name, kind):
    put, function, runs = program({**REPLAYED, **RETRACED}[name])
    jitted = pumice.jit(function)
    for value in (2, 3, 3, 5):
        put(KINDS[kind](value))
        assert jitted(xp.ones(2)).tolist() == [value] * 2
    if name in REPLAYED and kind in ("float", "scalar", "array"):
        assert len(runs) == 1


def test_an_import_within_the_function_is_followed(monkeypatch):
    monkeypatch.setitem(sys.modules, "rates", module := ModuleType("rates"))

    @pumice.jit
    def function(x):
        from rates import rate

        return x * rate

    for module.rate in (2.0, 3.0):
        assert float(function(xp.ones(()))) == module.rate


def test_the_attributes_of_an_argument_are_followed():
    jitted, settings = pumice.jit(lambda x, o: x * o.value), Plain(2.0)
    assert float(jitted(xp.ones(()), settings)) == 2
    settings.value = 3.0
    assert float(jitted(xp.ones(()), settings)) == 3
    assert vars(settings) == {"value": 3.0}
    assert type(settings.value) is float


@pytest.mark.parametrize(
    "use", [math.sqrt, lambda v: 1 if v > 5 else 2, lambda v: json.loads(json.dumps(v))]
)
def test_python_may_look_at_a_float_from_outside(use):
    jitted = pumice.jit(lambda x: x * use(rate))
    for rate in (4.0, 9.0, 4.0):
        assert float(jitted(xp.ones(()))) == use(rate)


def test_what_numpy_computes_from_an_array_follows_its_contents():
    table = np.ones(3)
    jitted = pumice.jit(lambda x: x * table.sum() + table[1])
    assert float(jitted(xp.ones(()))) == 4
    table[1] = 5
    assert float(jitted(xp.ones(()))) == 12


def test_two_names_of_one_array_may_part():
    a = b = xp.ones(())
    jitted = pumice.jit(lambda: a + 10 * b)
    assert float(jitted()) == 11
    a = xp.asarray(2.0)
    assert float(jitted()) == 12


def test_a_layer_keeps_an_array_whose_other_name_is_rebound():
    layer = nn.Linear(1, 1)
    weight = layer.weight

    def function(x):
        return layer(x) + weight

    jitted, x = pumice.jit(function), xp.ones((1, 1), xp.float32)
    jitted(x)
    weight = weight + 1
    assert xp.allclose(jitted(x), function(x))


def test_a_rebound_array_is_the_one_that_is_assigned_to_read_and_returned(device):
    def add():
        total[...] += step
        return total

    jitted, first = pumice.jit(add), xp.zeros(2, device=device)
    total, step = first, xp.ones(2, device=device)
    jitted()
    total = xp.full(2, 10.0, device=device)
    assert jitted() is total
    assert (first.tolist(), total.tolist()) == ([1, 1], [11, 11])
    step = total
    assert jitted().tolist() == [22, 22]
    looks = pumice.jit(lambda: xp.ones(()) * float(step[0]))
    assert float(looks()) == 22
    step = first
    assert float(looks()) == 1


def test_counters_and_logs_do_not_trace_again(capsys):
    count, log, stats, box = 0, [], {"calls": 0}, Plain(0)

    def function(x):
        nonlocal count
        count += 1
        stats["calls"] += 1
        box.value = box.value + 1
        log.append(len(log))
        print(count)
        return x + 1

    jitted = pumice.jit(function)
    assert [float(jitted(xp.ones(()))) for _ in range(3)] == [2, 2, 2]
    assert float(pumice.loop(5, lambda i, x: function(x), xp.ones(()))) == 6
    assert (count, log, stats, box.value) == (2, [0, 1], {"calls": 2}, 2)
    assert capsys.readouterr().out == "1\n2\n"


def test_a_function_that_advances_what_it_uses_is_right_and_warns():
    time, dt = 0.0, 0.5

    @pumice.jit
    def step(x):
        nonlocal time
        time += dt
        return x * time

    with pytest.warns(UserWarning, match="step has been traced 10 times.*`time`") as caught:
        assert [float(step(xp.ones(()))) for _ in range(12)] == [i / 2 for i in range(1, 13)]
    assert (len(caught), type(time)) == (1, float)


def test_an_argument_that_keeps_changing_warns():
    jitted = pumice.jit(lambda x, n: x * n)
    with pytest.warns(UserWarning, match="an argument"):
        for n in range(10):
            jitted(xp.ones(2), n)


DRAWS = [
    ("rng = np.random.default_rng(0)", "rng.standard_normal(2)"),
    ("rng = np.random.RandomState(0)", "rng.rand()"),
    ("o = Plain(np.random.default_rng(0))", "o.indirect.random()"),
    ("rngs = [np.random.default_rng(0)]", "sum(r.random() for r in rngs)"),
    ("draw = np.random.default_rng(0).normal", "draw()"),
    ("from numpy.random import randn", "randn(2)"),
    ("def noise(): return np.random.normal(size=2)", "noise()"),
    ("", "np.random.default_rng().random()"),
    ("", "random.gauss(0, 1)"),
    ("rng = random.Random(0)", "rng.random()"),
    ("rng = None", "(rng or np.random).normal()"),
    ("name = 'normal'", "getattr(np.random, name)()"),
    ("", "np.random.ranf()"),
    ("draw = partial(np.random.default_rng(0).normal, 0)", "draw()"),
    ("rng = functools.cache(lambda: np.random.default_rng(0)); rng()", "rng().normal()"),
    ("rng = functools.cache(lambda: random.Random(0)); rng()", "rng().random()"),
    ("seeds = np.random.SeedSequence(0)", "np.random.default_rng(seeds.spawn(1)[0]).random()"),
    ("", "random.Random().random()"),
    ("seed = None", "np.random.RandomState(seed).rand()"),
    ("", "(random.seed() or random.random())"),
    ("", "(np.random.rand(), np.random.seed(0))[0]"),
    ("", "random.SystemRandom().random()"),
    ("", "secrets.randbelow(9)"),
    ("", "statistics.NormalDist().samples(1)[0]"),
]


@contextmanager
def meanwhile(work):
    """Another thread repeats `work`, and often gets its turn."""
    done, interval = threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.is_set():
            work()

    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("setup", "draw"), DRAWS)
def test_a_generator_of_the_host_is_refused(setup, draw):
    _, function, _ = program((setup, "pass", f"x + {draw}"))
    with pytest.raises(TypeError, match=r"jit: .*pumice\.array\.random\.default_rng"):
        pumice.jit(function)(xp.zeros(2))
    refusal = pytest.raises(TypeError, match=r"loop: .*pumice\.array\.random\.default_rng")
    with meanwhile(lambda: None), refusal:
        pumice.loop(100, lambda i, x: function(x), xp.zeros(2))


def test_the_generator_of_pytorch_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="random generator"):
        pumice.jit(lambda x: x + torch.randn(2).numpy())(xp.zeros(2))


def test_the_draws_of_another_thread_do_not_count():
    o, name = SimpleNamespace(rng=np.random.default_rng(0), k=2.0), "k"
    with meanwhile(lambda: o.rng.random() + np.random.rand() + random.random()):
        for _ in range(5):
            assert float(pumice.jit(lambda x: x * getattr(o, name))(xp.ones(()))) == 2


def test_a_generator_that_the_function_seeds_is_allowed():
    def function(x):
        random.seed(1)
        np.random.seed(1)
        own = np.random.default_rng(0).random() + np.random.RandomState(0).rand()
        return x + own + random.Random(0).random() + random.random() + np.random.rand()

    assert float(pumice.jit(function)(xp.zeros(()))) == float(function(xp.zeros(())))


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        ("t = 0.\ndef h():\n global t\n t += 1\n return t", "h()"),
        ("t = 0\ndef h():\n global t\n old = t\n t = old + 1\n return old", "h()"),
        ("t = 0\ndef h():\n global t\n return (t := t + 1)", "h()"),
        ("o = Plain(0)\ndef h():\n o.value += 1\n return o.value", "h()"),
        ("d = {'t': 0}\ndef h():\n d['t'] += 1\n return d['t']", "h()"),
        ("t = np.zeros(2)\ndef h():\n t[:] += 1\n return t", "h()"),
        ("t = np.zeros(2)\ndef h():\n global t\n t += 1\n return t", "h()"),
        ("t = [0]\ndef h():\n t.append(1)\n return len(t)", "h()"),
        ("t = [1, 2, 3, 4]", "t.pop()"),
        ("t = itertools.count()", "next(t)"),
        ("h = itertools.count().__next__", "h()"),
        ("t = io.StringIO('1\\n2\\n3\\n4\\n')", "int(t.readline())"),
        ("t = queue.Queue(); [*map(t.put, range(9))]", "t.get()"),
        ("t = 0\ndef h():\n global t\n t = 1 - t\n return t", "h()"),
        ("a, b = xp.ones(2), xp.zeros(2)\ndef h():\n global a, b\n a, b = b, a\n return a", "h()"),
        ("t = np.zeros(1)\ndef h():\n t[0] += 1\n return t.sum()", "h()"),
        ("t = np.zeros(2); u = t[:]\ndef h():\n u[0] += 1\n return t", "h()"),
        ("class K: n = 0\no = K()\ndef h():\n K.n += 1\n return o.n", "h()"),
        ("o = Plain(0)\ndef h():\n o.value += 1\n return vars(o)['value']", "h()"),
        ("t = [0]\ndef h():\n t[-1] += 1\n return t[0]", "h()"),
        ("t = []\ndef h():\n t.append(len(t))\n return t[-1]", "h()"),
        ("t = deque([0] * 4, 4)\ndef h():\n t.append(1)\n return sum(t)", "h()"),
        ("t = Counter('a')\ndef h():\n t.update('a')\n return t['a']", "h()"),
    ],
)
def test_a_value_that_a_function_advances_and_uses(setup, expression):
    plain, jitted, body = (program((setup, "pass", f"x + {expression}"))[1] for _ in range(3))
    with pytest.raises(TypeError, match="loop: the body changes"):
        pumice.loop(3, lambda i, x: body(x), xp.zeros(2))
    jitted, x = pumice.jit(jitted), xp.zeros(2)
    assert [jitted(x).tolist() for _ in range(4)] == [plain(x).tolist() for _ in range(4)]


def test_a_clock_that_is_reset_advances_again():
    clock, dt = Plain(0.0), 0.0

    @pumice.jit
    def step(x):
        clock.value += dt
        return x * clock.value

    for dt in (0.0, 0.5, 0.5):
        clock.value = 0.0
        assert [float(step(xp.ones(()))) for _ in range(2)] == [dt, 2 * dt]


def test_a_clock_advances_once_if_a_tracer_is_refused():
    clock, dt = Plain(0.0), 0.5

    @pumice.jit
    def step(x):
        clock.value += dt
        return x * json.loads(json.dumps(clock.value))

    assert [float(step(xp.ones(()))) for _ in range(2)] == [0.5, 1]


@pytest.mark.parametrize(
    ("setup", "statements"),
    [
        ("o = Plain(False)", "if not o.value: o.k = 2; o.value = True; x = x + 1\n x = x * o.k"),
        ("seen = set()", "if x.shape not in seen: seen.add(x.shape); x = x * 3"),
        ("stack = []", "stack.append(2)\n x = x * stack[-1]\n stack.pop()"),
        ("b = np.zeros(2)", "b.fill(3)\n x = x + b\n b.fill(4)\n x = x * b"),
        ("b = np.zeros(2)", "b[:] = 3\n x = x + b[:1]\n b[:] = 4\n x = x * b"),
        ("q = queue.Queue()", "q.put(1)\n x = x + 1"),
    ],
)
def test_a_body_may_change_what_it_uses_if_that_settles(setup, statements):
    source = f"{setup}\ndef h(x):\n {statements}\n return x", "pass", "h(x)"
    plain, jitted, body = (program(source)[1] for _ in range(3))
    expected = functools.reduce(lambda x, _: plain(x), range(4), xp.ones(2)).tolist()
    assert pumice.loop(4, lambda i, x: body(x), xp.ones(2)).tolist() == expected
    jitted = pumice.jit(jitted)
    assert functools.reduce(lambda x, _: jitted(x), range(4), xp.ones(2)).tolist() == expected


@pytest.mark.parametrize(
    "expression",
    [
        "type(k) in (int, float)",
        "type(k * 2) is type((lambda: k)()) is float",
        "set(map(type, [k])) == {float}",
        "k is same",
        "{}.get('absent', same) is k",
        "k is (lambda: same)()",
        "np.where(w > 0, w, k).itemsize",
        "np.clip(w, 0, k).itemsize + np.result_type(w, k).itemsize",
        "len(str(k)) + len(repr(k))",
    ],
)
@pytest.mark.parametrize("kind", ["float", "np.float32", "np.float64"])
def test_a_tracer_acts_as_its_float(expression, kind):
    source = f"k = same = {kind}(0.1); w = np.ones(2, 'f4')", "pass", f"x * ({expression})"
    function = program(source)[1]
    assert float(pumice.jit(function)(xp.ones(()))) == float(function(xp.ones(())))


def test_an_argument_acts_as_its_float():
    default = 0.5
    jitted = pumice.jit(lambda x, k: x * (k is default) + (type(k) is float))
    assert [float(jitted(xp.ones(()), k)) for k in (default, 2.0)] == [2, 1]


def test_no_tracer_outlives_the_trace():
    rate, log, o, waiting = 2.0, [], Plain(), queue.Queue()
    doubled = functools.lru_cache(lambda k: [rate * k])

    @pumice.jit
    def function(x, k):
        log.append({"rates": (rate, [k * 2]), k: Plain(rate)})
        o.value = Pair(rate, {k})
        waiting.put(rate / 2)
        return x * doubled(k)[0]

    assert float(function(xp.ones(()), 3.0)) == 6
    (first, (second,)), (_, key) = log[0]["rates"], log[0]
    kept = [first, second, key, log[0][3].value, o.value.first, *o.value.second, waiting.get()]
    assert json.dumps([*kept, *doubled(3.0)]) == "[2.0, 6.0, 3.0, 2.0, 2.0, 3.0, 1.0, 6.0]"


def test_no_other_thread_sees_a_tracer():
    k, o, d, kinds = 2.0, Plain(2.0), {"k": 2.0}, set()

    def function(x):
        return x * sum(k + o.value + d["k"] + d.get("k") for _ in range(50))

    with meanwhile(lambda: kinds.update(map(type, (k, o.value, d["k"])))):
        assert float(pumice.jit(function)(xp.ones(()))) == 400
    assert kinds == {float}


def test_threads_may_trace_at_once():
    def trace():
        functions.append(jitted := pumice.jit(lambda x: x * k + k))
        jitted(xp.ones(()))

    k, functions = 2.0, []
    with meanwhile(trace):
        for _ in range(10):
            trace()
    k = 3.0
    assert {float(jitted(xp.ones(()))) for jitted in functions} == {6}


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_trace_waits_for_another_unless_that_waits_for_it(monkeypatch, is_busy):
    monkeypatch.setattr("pumice.array.transforms.watching._LONGEST_WAIT", 0.5)
    other = threading.Thread(target=lambda: pumice.jit(lambda x: x + 1)(xp.ones(())))
    has_ended = []

    def slow(x):
        other.start()
        end = time.monotonic() + 1.5
        while is_busy and time.monotonic() < end:
            pass
        other.join(0 if is_busy else 60)
        has_ended.append(not other.is_alive())
        return x

    pumice.jit(slow)(xp.ones(()))
    other.join()
    assert has_ended == [not is_busy]


def test_a_generator_that_was_traced_may_go_on_while_another_thread_traces():
    def count():
        yield 1
        yield 2

    def begin(x):
        started.append(steps := count())
        return x + next(steps)

    def go_on(x):
        other = threading.Thread(target=lambda: rest.extend(started[0]))
        other.start()
        other.join()
        return x

    started, rest = [], []
    pumice.jit(begin)(xp.ones(()))
    pumice.jit(go_on)(xp.ones(()))
    assert rest == [2]


@pytest.mark.parametrize("default", [xp.float32, xp.float64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_scalars_and_arrays_replay(device, default, dtype):
    def function(x):
        runs.append(1)
        return x * dt, x * np.sqrt(dt / 2), x - weights, weights @ x

    runs, weights = [], np.ones(100, dtype)
    jitted, x = pumice.jit(function), xp.ones(100, xp.float32, device=device)
    with xp.set_default_float(default):
        for dt in np.linspace(1, 2, 3, dtype=dtype):
            weights[0] = dt
            results = jitted(x)
            for ours, plain in zip(results, function(x), strict=True):
                assert (ours.dtype, ours.tolist()) == (plain.dtype, pytest.approx(plain.tolist()))
    assert len(runs) == 1 + 3


def test_only_the_part_of_an_array_that_is_read_is_guarded():
    source = "big = np.ones((9, 2)); i = 1", "big[2:] = v", "x * len(big) * big[:2, 0] * big[i]"
    put, function, runs = program(source)
    jitted = pumice.jit(function)
    for value in (2, 3):
        put(value)
        assert jitted(xp.ones(2)).tolist() == [9, 9]
    assert len(runs) == 1


def test_a_loop_under_jit_may_not_advance_a_variable_of_that_function():
    def function(x):
        ticks = itertools.count()
        return pumice.loop(3, lambda i, y: y + next(ticks), x)

    with pytest.raises(TypeError, match="changes `ticks`"):
        pumice.jit(function)(xp.zeros(2))


def test_a_loop_may_fill_a_cache():
    cache = {}

    def body(_, x):
        if "k" not in cache:
            cache["k"] = 2
        return x * cache["k"]

    assert float(pumice.loop(3, body, xp.ones(()))) == 8


def test_another_trace_function_still_gets_its_events():
    lines, before = [], sys.gettrace()

    def function(x):
        return x * k

    def spy(frame, event, _):
        if frame.f_code is function.__code__:
            lines.append(event)
            return spy

    sys.settrace(spy)
    try:
        jitted = pumice.jit(function)
        for k in (2.0, 3.0):
            assert float(jitted(xp.ones(()))) == k
        assert sys.gettrace() is spy
    finally:
        sys.settrace(before)
    assert lines == ["call", "line", "return"]


def test_a_debugger_may_detach_during_a_trace():
    def helper(x):
        return x * k

    def debugger(frame, *_):
        if frame.f_code is helper.__code__:
            sys.settrace(None)

    jitted, before = pumice.jit(lambda x: helper(x) * k), sys.gettrace()
    sys.settrace(debugger)
    try:
        for k in (2, 3):
            assert float(jitted(xp.ones(()))) == k * k
        assert sys.gettrace() is None
    finally:
        sys.settrace(before)


def test_garbage_is_not_taken_for_a_kept_array_while_another_thread_collects(monkeypatch):
    entered, tried, collect = threading.Event(), threading.Event(), gc.collect

    class Slow:
        def __del__(self):
            entered.set()
            tried.wait(60)

    def occupy():
        slow = Slow()
        slow.itself = slow
        del slow
        collect()

    def attempt():
        found = collect()
        tried.set()
        return found

    def function(x):
        cycle = [x + 1]
        cycle.append(cycle)
        return x + 2

    monkeypatch.setattr(gc, "collect", attempt)
    (thread := threading.Thread(target=occupy)).start()
    entered.wait()
    try:
        assert float(pumice.jit(function)(xp.ones(()))) == 3
    finally:
        tried.set()
        thread.join()


def test_the_first_step_of_a_loop_may_differ_by_what_it_sets_up():
    scale = None

    def body(_, x):
        nonlocal scale
        if scale is None:
            scale = 2
            return x + 1
        return x * scale

    assert float(pumice.loop(4, body, xp.zeros(()))) == 8


def test_a_table_may_be_cached_from_a_float_outside():
    cache, step = {}, 0.5

    @pumice.jit
    def function(x):
        if "table" not in cache:
            cache["table"] = xp.arange(2) * step
        return x + cache["table"]

    assert [function(xp.ones(2)).tolist() for _ in range(3)] == [[1, 1.5]] * 3


def test_an_array_that_is_updated_by_name_may_be_rebound():
    total = xp.zeros(2)

    @pumice.jit
    def add(x):
        nonlocal total
        total += x

    add(xp.ones(2))
    total = xp.full(2, 10.0)
    add(xp.ones(2))
    assert total.tolist() == [11, 11]


def test_a_helper_may_count_in_a_dict_and_log_a_float():
    stats, log, rate = {"calls": 0}, [], 2.0

    def helper(x, counts):
        counts["calls"] += 1
        log.append(rate)
        return x

    jitted = pumice.jit(lambda x: helper(xp.abs(x) + 1, stats))
    assert [float(jitted(xp.ones(()))) for _ in range(3)] == [2, 2, 2]
    assert (stats, json.dumps(log)) == ({"calls": 1}, "[2.0]")
