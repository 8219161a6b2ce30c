"""The atan2 that PyTorch's exporters spell out is PyTorch's over a spectrum, and only there."""

import numpy as np
import pytest

from tests.support.nodes import BOTH, check, run
from tests.support.running import normal

torch = pytest.importorskip("torch")

ATAN2 = """re = Gather<axis = -1>(z, first)  im = Gather<axis = -1>(z, second)
    slope = Div(im, re)  a = Atan(slope)  more = Add(a, pi)  less = Sub(a, pi)
    above = Greater(im, zero)  turned = Where(above, more, less)
    left = Less(re, zero)  y = Where(left, turned, a)"""
TERMS = {"first": 0, "second": 1, "zero": np.float32(0), "pi": np.float32(np.pi)}
IN_A_BRANCH = f"""z = STFT(x, hop, window)  yes = Constant<value = bool {{1}}>()
    y = If<then_branch = g () => (float[] p) {{ {ATAN2.replace(" y =", " p =")} }},
        else_branch = h () => (float[] q) {{ q = Identity(z) }}>(yes)"""
BODIES = {
    "plain": f"z = STFT(x, hop, window)  {ATAN2}",
    "normalised": f"s = STFT(x, hop, window)  t = Div(s, pi)  z = Identity(t)  {ATAN2}",
    "in a branch": IN_A_BRANCH,
}


@pytest.mark.parametrize(
    ("name", "length", "profile"),
    [
        *((name, 20, "cpu") for name in BODIES),
        *(("plain", length, "cpu") for length in (15, 134, 400)),
        *(("plain", length, "gpu") for length in (20, 68)),
    ],
)
def test_the_phase_of_a_spectrum_is_pytorchs(name, length, profile):
    x, window = normal(3, 4 * length), torch.hann_window(length)
    x[1] = 0
    z = torch.stft(
        torch.tensor(x), length, length // 2, window=window, center=False, return_complex=True
    )
    expected = z.angle().transpose(1, 2).numpy()
    result = run(BODIES[name], profile, {"x": x}, hop=length // 2, window=window.numpy(), **TERMS)
    assert (expected[..., 0] > 3).any()
    np.testing.assert_allclose(result[::2], expected[::2], atol=1e-3)
    assert not result[1].any()


@BOTH
@pytest.mark.parametrize("source", ["z = Identity(x)", "s = DFT(x)  z = Round(s)"])
def test_over_other_values_it_is_the_formula(profile, source):
    x = np.float32([[[-1, 0], [0, 0]], [[0, 0], [0, 0]], [[-3, 1], [1, -1]]])
    check(f"{source}  {ATAN2}", profile, {"x": x}, **TERMS)


def test_with_other_constants_it_is_the_formula():
    terms = TERMS | {"pi": np.float32(3)}
    check(f"z = DFT(x)  {ATAN2}", "cpu", {"x": normal(3, 8, 2)}, **terms)
