"""If, and the functions that a model defines."""

import numpy as np
import onnx
import pytest

import pumice
from tests.support.running import assert_close, model, normal, reference, session

BRANCHES = """(float[n] x, bool flip) => (float[?] y) {
    doubled = Add(x, x)  size = Size(x)  long = Greater(size, three)
    y = If(long) <
        then_branch = outer () => (float[?] a) {
            a = If(flip) <
                then_branch = yes () => (float[?] b) { b = Neg(doubled) },
                else_branch = no () => (float[?] c) { c = Concat<axis=0>(doubled, x) }
            >
        },
        else_branch = short () => (float[?] d) <float one = {1}> { d = Add(x, one) }
    >
}"""


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_branch_follows_each_calls_sizes_and_flags(profile):
    source = model(BRANCHES, three=3)
    loaded = session(source, profile)
    for size, flip in ((5, True), (5, False), (2, True), (9, True), (3, False), (4, False)):
        feeds = {"x": normal(size), "flip": np.array(flip)}
        assert_close(*loaded.run(None, feeds), *reference(source, feeds))


def test_what_a_subgraph_lacks_is_found_at_load():
    with pytest.raises(pumice.UnsupportedError, match="1 operator that Pumice lacks: Frobnicate"):
        session(model(BRANCHES.replace("Neg", "Frobnicate"), three=3), "cpu")
    with pytest.raises(pumice.ModelError, match="reads 'ghost', which nothing defines"):
        session(model(BRANCHES.replace("Neg(doubled)", "Neg(ghost)"), three=3), "cpu")


def with_functions(call, *functions):
    imports = 'opset_import: ["" : 21, "local" : 1]'
    text = f"<ir_version: 10, {imports}> g (float[n] x) => (float[n] y) {{ y = local.{call}(x) }}"
    text += "".join(f'<domain: "local", {imports}> {function}' for function in functions)
    return onnx.parser.parse_model(text).SerializeToString()


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_functions_with_attributes_and_defaults(profile):
    source = with_functions(
        "Both<slope=0.25>",
        "Both <slope> (a) => (b) { t = local.Leak<alpha: float = @slope>(a)  b = local.Leak(t) }",
        "Leak <alpha: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @alpha>(a) }",
    )
    x = normal(9)
    assert_close(*session(source, profile).run(None, {"x": x}), np.where(x < 0, x / 8, x))


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(pumice.ModelError, match="function 'F' calls itself"):
        session(with_functions("F", "F (a) => (b) { b = local.F(a) }"), "cpu")
