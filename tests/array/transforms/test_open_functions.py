"""The library's functions that leave sizes open under `jit`, so that two traces serve them all."""

from functools import cache

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import audio, image, nn
from pumice.array.transforms import trees

# Some functions take a trace for each bit length, or for each remainder of a width by 4.
SIZES = ((17, 36), (19, 40), (22, 48), (30, 44))
TABLE = np.arange(64.0)
SECTION = (1, 0.5, 0, 1, -0.3, 0.1)


def sliced(x):
    rows, columns = x.shape
    table, y = xp.asarray(TABLE), x.copy()
    y[rows // 2] = table[:columns]
    return y.T[:rows] + table[rows]


def padded(x):
    rows, columns = x.shape
    return xp.pad(x, ((0, rows), (1, columns // 2))), xp.pad(x, rows // 2, "edge")


def drawn(x):
    rng = xp.random.default_rng(0)
    return x[rng.integers(0, len(x), 5)], rng.permutation(x), rng.normal(len(x), 1, x.shape)


MATRICES = {
    "variables as indices": sliced,
    "stack": lambda x: (xp.stack([x, x]), xp.concat([x.T, x.T]), xp.asarray([x[0], x[1]])),
    "sizes in lists": lambda x: (xp.asarray(x.shape), x[[0, len(x) - 1]]),
    "broadcast_to": lambda x: xp.broadcast_to(x, (2, *x.shape)),
    "split": lambda x: (xp.split(x, 2, 1), xp.split(x, [2, len(x) - 1])),
    "pad": padded,
    "roll and tile": lambda x: (xp.roll(x, len(x) // 2, 0), xp.tile(x, (2, 1)), x.repeat(2, 0)),
    "triangles": lambda x: (xp.tril(x, len(x)), xp.eye(*x.shape), xp.diagonal(x)),
    "linspace": lambda x: xp.linspace(-1, 1, len(x)),
    "windows": lambda x: (xp.hanning(len(x)), xp.kaiser(len(x), 3)),
    "frequencies": lambda x: (xp.fft.fftfreq(len(x)), xp.fft.fftshift(x)),
    "fft of rows": lambda x: xp.fft.rfft(x[:, :8]),
    "statistics": lambda x: (xp.median(x, 0), xp.cov(x), xp.nanmean(x, 0), xp.average(x, 1)),
    "calculus": lambda x: (xp.gradient(x), xp.trapezoid(x), xp.diff(x)),
    "searching": lambda x: xp.interp(x, xp.sort(x[0]), x[1]),
    "unravel_index": lambda x: xp.unravel_index(x.argmax(), x.shape),
    "products": lambda x: (xp.einsum("ij->j", x), xp.cross(x[:, :3], x[:, 3:6])),
    "small systems": lambda x: xp.linalg.inv(x[:, :4].reshape(-1, 2, 2)),
    "filters": lambda x: (xp.convolve(x[0], x[1, :3]), xp.sosfilt(SECTION, x)),
    "random": drawn,
    "NumPy's names": lambda x: np.where(x > 0, np.clip(x, 0, len(x)), len(x)),
    "stft": lambda x: audio.istft(audio.stft(x, n_fft=8), length=x.shape[1]),
    "resample": lambda x: audio.resample(x.reshape(-1), 3, 2),
    "stream": lambda x: audio.sosfilt(SECTION, x, zi=0),
}


@cache
def layer(kind, *arguments):
    return kind(*arguments)


def by(kind, *arguments):
    return lambda x: layer(kind, *arguments)(x)


def masked_loss(x):
    return nn.cross_entropy(x, x.argmax(-1), mask=x[..., 0] > 0)


SEQUENCES = {
    "LSTM": by(nn.LSTM, 4, 3),
    "TransformerBlock": by(nn.TransformerBlock, 4, 2),
    "MixtureOfExperts": by(nn.MixtureOfExperts, 4, 4, 3),
    "flatten": nn.flatten,
    "masked loss": masked_loss,
    "Upsample": lambda x: nn.Upsample(2)(x.mT),
    "MaxPool": lambda x: nn.MaxPool(2)(x.mT),
    "crop": lambda x: image.crop(x, len(x) // 4, 1, len(x) // 2, 5),
    "center_crop": lambda x: image.center_crop(x, (4, 5)),
    "image.pad": lambda x: image.pad(x, ((0, len(x)), (1, 1))),
    "upsample": image.upsample,
    "resize": lambda x: image.resize(x, (4, 4)),
    "gaussian_blur": lambda x: image.gaussian_blur(x, 1.0),
}


@pytest.mark.parametrize("default", ["float64", "float32"])
@pytest.mark.parametrize("name", MATRICES | SEQUENCES)
def test_a_second_trace_serves_all_sizes(name, default):
    plain, features = (MATRICES[name], ()) if name in MATRICES else (SEQUENCES[name], (4,))
    traces = []

    @pumice.jit
    def function(x):
        traces.append(None)
        return plain(x)

    for size in SIZES:
        data = np.random.default_rng(0).standard_normal((*size, *features), np.float32)
        with xp.set_default_float(default):
            x = xp.asarray(data, device="cpu")
            wanted, found = (trees.flatten(f(x))[0] for f in (plain, function))
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_allclose(np.asarray(a), np.asarray(b), 1e-5, 1e-6, strict=True)
    assert len(traces) == 2
