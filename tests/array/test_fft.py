import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.arrays import assert_same, check, sample
from tests.support.running import counted
from tests.support.sweeps import covering

NORMS = [None, "backward", "ortho", "forward"]
OF_REALS = ("rfft", "ihfft", "rfft2", "rfftn")
ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
MANY_AXES = ["fftn", "ifftn", "rfftn", "irfftn", "fft2", "ifft2", "rfft2", "irfft2"]


def compare(name, x, device, **arguments):
    """With NumPy in double precision."""
    transform = getattr(np.fft, name)
    expected = transform(x.astype(np.result_type(x, np.float64)), **arguments)
    result = getattr(xp.fft, name)(xp.asarray(x, device=device), **arguments)
    assert_same(result, expected.astype(transform(x, **arguments).dtype))


def signal(name, shape, bits=32):
    return sample(shape, f"float{bits}" if name in OF_REALS else f"complex{2 * bits}")


@pytest.mark.parametrize("name", ONE_AXIS)
@pytest.mark.parametrize("bits", [32, 64])
@covering("name", "bits")
def test_lengths_axes_and_norms(name, bits):
    x = signal(name, (3, 6, 5), bits)
    for i, n in enumerate([None, 1, 2, 3, 4, 5, 6, 11, 16, 34]):
        for axis in (0, 1, -1):
            compare(name, x, "cpu", n=n, axis=axis, norm=NORMS[(i + axis) % 4])


@pytest.mark.parametrize("name", MANY_AXES)
def test_several_axes(name):
    x = signal(name, (4, 5, 6), 64)
    compare(name, x, "cpu")
    compare(name, x, "cpu", s=(7, 3), axes=(2, 0), norm="ortho")
    compare(name, x, "cpu", s=(3, -1), axes=(0, 1), norm="forward")


@pytest.mark.parametrize("name", ONE_AXIS)
@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float32", "float64"])
def test_real_input_promotes_as_in_numpy(name, dtype):
    compare(name, sample((2, 6), dtype), "cpu")


def test_halves_are_transformed_in_float32():
    x = sample(8, "float16")
    assert_same(xp.fft.fft(xp.asarray(x, device="cpu")), np.fft.fft(x.astype("float32")))


@pytest.mark.parametrize(
    ("name", "n", "axis", "bits"),
    [
        ("fft", 60, 0, 32),
        ("ifft", 17, 1, 32),
        ("ifft", None, 1, 64),
        ("rfft", None, 1, 32),
        ("rfft", 9, 0, 64),
        ("irfft", None, 1, 32),
        ("hfft", 15, 1, 32),
        ("ihfft", 2, 1, 32),
    ],
)
def test_on_the_device(gpu, name, n, axis, bits):
    compare(name, signal(name, (7, 10), bits), gpu, n=n, axis=axis, norm="ortho")


def test_a_convolution(device):
    def convolve(np, image, kernel):
        spectrum = np.fft.rfft2(image) * np.fft.rfft2(kernel, s=image.shape)
        return np.fft.fftshift(np.fft.irfft2(spectrum, s=image.shape))

    check(convolve, device, sample((6, 8)), sample((3, 3)))


@pytest.mark.parametrize("name", ["fft", "ifft"])
def test_a_short_transform_is_one_kernel_for_any_batch(gpu, name):
    transform = getattr(xp.fft, name)
    np.asarray(transform(xp.asarray(sample((40, 256), "complex64"), device=gpu)))
    x = xp.asarray(sample((50, 256), "complex64"), device=gpu)
    work = counted(lambda: np.asarray(transform(x)))
    assert (work["dispatches"], work["kernels_compiled"]) == (1, 0)


@pytest.mark.parametrize("n", [6, 7])
def test_the_real_ends_of_a_half_spectrum(n):
    spectrum = np.array(xp.fft.rfft(xp.asarray(sample(n), device="cpu"), norm="ortho"))
    assert spectrum[0].imag == 0
    assert (spectrum[-1].imag == 0) == (n % 2 == 0)
    spectrum.imag[[0, -1 if n % 2 == 0 else 0]] = np.nan
    assert_same(xp.fft.irfft(xp.asarray(spectrum, device="cpu"), n, norm="ortho"), sample(n))


@pytest.mark.parametrize("name", ONE_AXIS)
def test_empty_arrays(name):
    compare(name, signal(name, (0, 4)), "cpu")
    result = getattr(xp.fft, name)(xp.asarray(signal(name, (2, 0)), device="cpu"), 4)
    assert_same(result, getattr(np.fft, name)(0 * signal(name, (2, 1)), 4))


@pytest.mark.parametrize("n", [1, 2, 7, 8])
def test_frequencies(n):
    assert_same(xp.fft.fftfreq(n, d=0.1, device="cpu"), np.fft.fftfreq(n, 0.1))
    narrow = xp.fft.rfftfreq(n, 3, dtype=xp.float32, device="cpu")
    assert_same(narrow, np.fft.rfftfreq(n, 3).astype("float32"))


@pytest.mark.parametrize("axes", [None, 0, (-1,), (0, 2)])
def test_shifts(axes):
    x = sample((3, 4, 5), "int16")
    check(lambda np, x: (np.fft.fftshift(x, axes), np.fft.ifftshift(x, axes)), "cpu", x)


def test_numpy_dispatches_to_us():
    x = sample((2, 8))
    assert_same(
        np.fft.rfft(xp.asarray(x, device="cpu"), 6, 1, "ortho"), np.fft.rfft(x, 6, 1, "ortho")
    )


@pytest.mark.parametrize(
    ("name", "x", "arguments", "error"),
    [
        ("fft", sample(4), {"n": 0}, ValueError),
        ("fft", sample(0), {}, ValueError),
        ("fft", sample(4), {"n": 2.5}, TypeError),
        ("fft", sample(4), {"axis": 1}, IndexError),
        ("ifft", sample(4), {"norm": "unit"}, ValueError),
        ("rfft", sample(4, "complex64"), {}, TypeError),
        ("irfft", sample(1, "complex64"), {}, ValueError),
        ("fftn", sample((2, 2)), {"s": (2,), "axes": (0, 1)}, ValueError),
        ("rfftn", sample(4), {"axes": ()}, IndexError),
        ("fftn", sample(4), {"s": 3}, TypeError),
        ("fft2", sample(4), {}, IndexError),
    ],
)
def test_mistakes_raise_as_in_numpy(name, x, arguments, error):
    with pytest.raises(error):
        getattr(np.fft, name)(x, **arguments)
    with pytest.raises(error, match=f"^{name}") as raised:
        getattr(xp.fft, name)(xp.asarray(x, device="cpu"), **arguments)
    assert isinstance(raised.value, pumice.Error)
