"""While a function is traced, other threads may use the arrays that it closes over."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pumice
import pumice.array as xp
from pumice import nn
from pumice.core.errors import TracingError


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


READS = {
    "whole": lambda a, view: a,
    "an operation": lambda a, view: a * 1,
    "a copy": lambda a, view: a.copy(),
    "a new view": lambda a, view: a[::-1][::-1],
    "an old view": lambda a, view: view,
    "an argument of jit": lambda a, view: pumice.jit(lambda x: x + 0)(a),
    "closed over by jit": lambda a, view: pumice.jit(lambda: a + 0)(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("is_through_view", [False, True])
def test_another_thread_reads_the_real_values(read, is_through_view, monkeypatch):
    monkeypatch.setattr("pumice.array.transforms.watching._LONGEST_WAIT", 0.01)
    a, seen = xp.asarray([1.0, 2.0, 3.0]), []
    view = a[:]

    @pumice.jit
    def step(x):
        (view if is_through_view else a)[...] += x
        seen.append(in_another_thread(lambda: read(a, view).tolist()))
        return view * 2

    assert [step(xp.ones(3)).tolist() for _ in range(2)] == [[4, 6, 8], [6, 8, 10]]
    assert seen == [[1, 2, 3]] and a.tolist() == view.tolist() == [3, 4, 5]


@pytest.mark.parametrize("is_view", [False, True])
def test_another_thread_reads_the_real_weights_under_grad(is_view):
    model, seen, base = nn.Linear(2, 2), [], xp.zeros((2, 2), xp.float32)
    model.weight = base.T if is_view else base
    base[...] = 3

    def loss(model, x):
        seen.append(in_another_thread(model.weight.tolist))
        return model(x).sum()

    @pumice.jit
    def step(x):
        base[...] += x.sum()
        return pumice.grad(loss)(model, x)["weight"]

    assert step(xp.ones(2, xp.float32)).tolist() == [[1, 1]] * 2
    assert seen == [[[3, 3]] * 2] and model.weight.tolist() == [[5, 5]] * 2


def test_a_view_that_another_thread_reads_meanwhile_does_not_become_a_constant():
    a = xp.zeros(4)
    view = a[1:]
    a[...] = 1

    @pumice.jit
    def add(x):
        x = x + view
        in_another_thread(view.compute)
        return x + view

    assert add(xp.ones(3)).tolist() == [3, 3, 3]
    a[...] = 5
    assert add(xp.ones(3)).tolist() == [11, 11, 11]
    view = xp.zeros(4)[1:]
    assert add(xp.ones(3)).tolist() == [1, 1, 1]


def test_work_that_another_thread_records_follows_the_array():
    a = xp.zeros(2)
    doubled = pumice.jit(lambda: in_another_thread(lambda: a * 2))
    assert doubled().tolist() == [0, 0]
    a[...] = 1
    assert doubled().tolist() == [2, 2]


def test_an_assignment_of_another_thread_comes_before_the_step():
    a = xp.zeros(2)

    @pumice.jit
    def step():
        a[...] += 1
        in_another_thread(lambda: a.fill(10))

    step(), step()
    assert a.tolist() == [12, 12]


@pytest.mark.parametrize("is_step", [False, True])
@pytest.mark.parametrize("is_in_loop", [False, True])
@pytest.mark.parametrize("change", [lambda a: a.fill(9), pumice.jit(lambda a: a.fill(9))])
def test_an_array_that_another_thread_assigns_to_does_not_become_a_constant(
    change, is_in_loop, is_step, monkeypatch
):
    monkeypatch.setattr("pumice.array.transforms.watching._LONGEST_WAIT", 0.01)
    a = xp.zeros(2)

    def body(_, x):
        x = x + a
        in_another_thread(lambda: change(a))
        return x + a

    @pumice.jit
    def add(x):
        x = pumice.loop(1, body, x) if is_in_loop else body(0, x)
        if is_step:
            a[...] += 1
        return x

    assert add(xp.ones(2)).tolist() == [19, 19]
    a[...] = 5
    assert add(xp.ones(2)).tolist() == [11, 11] and a.tolist() == [5 + is_step] * 2


def test_work_that_another_thread_does_on_the_old_values_is_refused():
    a = xp.zeros(2)

    @pumice.jit
    def step():
        a[...] += 1
        return in_another_thread(lambda: a * 2)

    with pytest.raises(TracingError, match="another thread"):
        step()
    assert a.tolist() == [0, 0]
