"""Fourier transforms against NumPy in float64, and the mel scale against onnxruntime."""

import numpy as np
import pytest

import pumice
from tests.support.nodes import BOTH, check, run
from tests.support.running import assert_close, normal


def as_complex(x):
    return x.astype(np.float64) @ [1, 1j][: x.shape[-1]]


def as_pairs(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


@BOTH
@pytest.mark.parametrize(
    ("transform", "parts", "axis", "length"),
    [
        ("fft", 2, 0, 4),
        ("fft", 1, -2, 1),
        ("ifft", 2, 1, 37),
        ("rfft", 1, -3, 15),
        ("irfft", 2, 1, None),
        ("irfft", 2, 0, 7),
        ("irfft", 2, 2, 2),
        ("irfft", 2, 2, 12),
    ],
)
def test_dft(profile, transform, parts, axis, length):
    x, flags = (
        normal(6, 5, 3, parts),
        f"inverse={int('i' in transform)}, onesided={int('r' in transform)}",
    )
    body = f"""y = DFT<{flags}>(x, {"n" if length else '""'}, axis)"""
    result = run(body, profile, {"x": x}, n=length or 0, axis=axis)
    assert_close(result, as_pairs(getattr(np.fft, transform)(as_complex(x), length, axis % 4)))


@BOTH
def test_the_inverse_of_float16_does_not_overflow_on_the_way(profile):
    x = normal(2, 16, 2, dtype="float16") + 30000
    result = run("y = DFT<inverse=1>(x)", profile, {"x": x}, outputs="float16 y", opset=17)
    assert_close(result, as_pairs(np.fft.ifft(as_complex(x))))


@BOTH
@pytest.mark.parametrize(("parts", "transform"), [(1, np.fft.rfft), (2, np.fft.fft)])
def test_stft_of_any_length(profile, parts, transform):
    window = np.hanning(40).astype(np.float32)

    def peer(_, feeds):
        signal = as_complex(feeds["x"])
        return [
            as_pairs(
                transform(np.lib.stride_tricks.sliding_window_view(signal, 40, 1)[:, ::16] * window)
            )
        ]

    first, second, *rare = (
        {"x": normal(b, n, parts)} for b, n in [(2, 300), (3, 517), (1, 40), (0, 99)]
    )
    body = f"y = STFT<onesided={2 - parts}>(x, hop, w)"
    check(body, profile, first, second, rare=rare, peer=peer, fixed=["x2"], hop=16, w=window)


@BOTH
def test_stft_of_a_signal_without_a_last_axis(profile):
    check('y = STFT(x, hop, "", n)', profile, {"x": normal(2, 50)}, hop=4, n=16)


@BOTH
@pytest.mark.parametrize("numbers", [(80, 400, 16000, 0, 8000), (40, 511, 22050, 125, 7600)])
def test_mel_weights(profile, numbers):
    feeds = {
        name: np.array(n, "f" if name in "lh" else "q")
        for name, n in zip("bnrlh", numbers, strict=True)
    }
    check("y = MelWeightMatrix(b, n, r, l, h)", profile, feeds)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("DFT(x, zero)", "length of 0"),
        ("DFT(x, two, two)", "last axis"),
        ("DFT(w)", "out of range"),
        ("STFT(x, two, w)", "does not fit"),
        ("STFT(x, two, w, two)", "does not fit frames"),
        ("STFT(x, zero)", "every 0"),
        ("MelWeightMatrix(two, two, two, f, f)", "outside the spectrum"),
    ],
)
def test_bad_input(body, message):
    weights = {"zero": 0, "two": 2, "w": normal(9), "f": np.float32(50)}
    with pytest.raises(pumice.Error, match=message):
        run(f"y = {body}", "cpu", {"x": normal(2, 8, 1)}, **weights)


@BOTH
def test_the_phase_of_flat_frames_is_a_number(profile):
    body = """z = STFT(x, hop, window)  real, imaginary = Split<axis = -1, num_outputs = 2>(z)
        slope = Div(imaginary, real)  y = Atan(slope)"""
    window = np.float32(0.5 - 0.5 * np.cos(2 * np.pi * np.arange(20) / 20))
    flat = np.repeat(normal(50, 1, 1) / 100, 40, 1)
    assert np.isfinite(run(body, profile, {"x": flat}, hop=np.array(5), window=window)).all()
