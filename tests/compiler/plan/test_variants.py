"""Which variant serves a shape: after spills, after failures, and while others compile."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pumice
from pumice import ops
from pumice.compiler.plan import variants
from pumice.core.pacing import in_background
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.template import Option
from pumice.runtime import background
from pumice.runtime.device import Dispatch, Program, Statistics
from tests.support.running import Compiled, assert_close, normal, variants_of
from tests.support.sweeps import covering

SMALL, LARGE = (normal(20, 96), normal(96, 40)), (normal(512, 96), normal(96, 256))


def product(**options):
    return Compiled(ops.matmul, "registers", precision="exact", features={"cores": 1}, **options)


def variant(compiled, arrays):
    return compiled.report(*arrays).operations[0].variant


@contextmanager
def judged(verdict):
    """`verdict` gives the spills of a variant by its name, or raises as the driver would."""
    labels, compiled = {}, variants.compiled

    def noting(device, features, template, label):
        kernels = compiled(device, features, template, label)
        labels.update((program, str(label)) for _, program in kernels)
        return kernels

    with (
        mock.patch.object(variants, "compiled", noting),
        mock.patch.object(Program, "statistics", lambda x: Statistics(99, verdict(labels[x]))),
    ):
        yield


def refuse():
    raise pumice.CompileError("too much scratch")


@pytest.mark.parametrize("flaw", [lambda: 500, refuse], ids=["spills", "fails"])
def test_a_flawed_variant_gives_way_to_the_next(flaw):
    usual = variant(product(), LARGE)
    with judged(lambda label: flaw() if label == usual else 0):
        compiled = product()
        assert variant(compiled, LARGE) != usual
        assert_close(compiled(*LARGE), LARGE[0].astype("f8") @ LARGE[1])


def test_tuning_and_its_stored_winners_give_way_too(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    usual = variant(product(), SMALL)
    with judged(lambda label: refuse() if label == usual else 0):
        winner = variant(product(tune=True), SMALL)
    with judged(lambda label: refuse() if label == winner else 0):
        assert variant(product(), SMALL) != winner != usual


@pytest.mark.parametrize("function", [ops.matmul, lambda a, b: attend(a, a, a)])
def test_float16_goes_to_registers_when_no_matrices_compile(function):
    arrays = normal(64, 32, dtype="f2"), normal(32, 64, dtype="f2")
    with judged(lambda label: refuse() if "matrices" in label else 0):
        assert "registers" in variant(Compiled(function, "gpu"), arrays)


def test_a_few_spills_are_tolerated_and_of_many_the_least_wins():
    usual = variant(product(), LARGE)
    with judged(lambda label: 32 * (label == usual)):
        assert variant(product(), LARGE) == usual
    with judged(lambda label: 100 if label.startswith("64x64") else 200):
        operation = product().report(*LARGE).operations[0]
    assert operation.variant.startswith("64x64") and operation.statistics == (99, 100)


def test_when_all_fail_the_call_says_why_and_the_next_tries_again():
    compiled, broken = product(), [True]
    with judged(lambda _: refuse() if broken else 0):
        with pytest.raises(pumice.CompileError, match="too much scratch"):
            compiled(*SMALL)
        broken.clear()
        assert_close(compiled(*SMALL), SMALL[0].astype("f8") @ SMALL[1])


@contextmanager
def background_held():
    background.settle()
    started, release = threading.Event(), threading.Event()
    background.add(lambda: started.set() or release.wait())
    started.wait()
    try:
        yield
    finally:
        release.set()
        background.settle()


def ran(compiled):
    commands = (x for level in compiled.device.levels for x in level)
    return [x.program for x in commands if isinstance(x, Dispatch)]


def test_a_second_shape_waits_for_nothing_and_keeps_its_bits():
    compiled, compile_ = product(symbolic=True), variants.compiled
    compiled(*SMALL)
    first, places = ran(compiled), []

    def noting(*arguments):
        places.append(in_background())
        return compile_(*arguments)

    with mock.patch.object(variants, "compiled", noting), background_held():
        early = compiled(*LARGE)
        assert ran(compiled) == first and not places
    assert len(places) > 1 and all(places)
    np.testing.assert_array_equal(compiled(*LARGE), early)
    assert ran(compiled) != first


def test_a_variant_with_other_bits_does_not_stand_in():
    deep = normal(20, 8192), normal(8192, 40)
    used, fresh = (Compiled(ops.matmul, "subgroup", symbolic=True) for _ in range(2))
    used(*SMALL)
    with background_held():
        early = used(*deep)
    assert "split" in variant(used, deep)
    np.testing.assert_array_equal(early, fresh(*deep))


def attend(q, k, v):
    return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k)), [1]), v)


@pytest.mark.parametrize(
    ("profile", "dtype"),
    [("subgroup", "float32"), ("gpu", "float16"), ("registers", "float16"), ("cuda", "float16")],
)
@pytest.mark.parametrize("template", [MatmulTemplate, FlashAttentionTemplate])
@covering("profile dtype", "template")
def test_options_that_claim_the_same_bits_give_them(template, profile, dtype):
    shapes = (
        [(70, 1100), (1100, 40)] if template is MatmulTemplate else [(70, 12), (90, 12), (90, 12)]
    )
    arrays = [normal(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    function, found = ops.matmul if template is MatmulTemplate else attend, {}
    labels = variants_of(template, Compiled(function, profile), arrays)
    for option in (Option(label) for label in labels if not label.split):
        with mock.patch.object(template, "options", autospec=True, return_value=[option]) as spy:
            result = Compiled(function, profile)(*arrays)
        found.setdefault(spy.call_args.args[0].rounding(option, {}), []).append(result)
    assert any(len(results) > 1 for results in found.values())
    for first, *others in found.values():
        for other in others:
            np.testing.assert_array_equal(other, first)


def test_a_wide_workgroup_gets_wider_subgroups_and_no_matrices():
    narrow = replace(product().device.features, subgroup_size=8, max_subgroups=32, max_threads=1024)
    assert [narrow.for_workgroup(n).subgroup_size for n in (256, 257, 1024)] == [8, 16, 32]
    assert narrow.for_workgroup(512).subgroup_matrix is None
