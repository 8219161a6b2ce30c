"""Sample images, and comparisons with those of other libraries."""

import numpy as np

import pumice.array as xp

SIZES = [(1, 1), (1, 7), (6, 1), (2, 3), (17, 23), (20, 32)]


def picture(*shape, dtype="uint8"):
    """Noise over the whole range, which for floats is 0 to 1."""
    values = np.random.default_rng(shape).random(shape)
    return (values * (np.iinfo(dtype).max + 1) if np.dtype(dtype).kind in "iu" else values).astype(
        dtype
    )


def on(device, x):
    return xp.asarray(x, device=device)


def assert_near(result, expected, tolerance=0):
    """No pixel differs by more than `tolerance`. OpenCV drops an axis of one channel."""
    assert isinstance(result, xp.Array)
    found, expected = np.asarray(result), np.asarray(expected)
    if found.shape == (*expected.shape, 1):
        found = found[..., 0]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=0, atol=tolerance)


def assert_rounded(result, exact):
    """Each uint8 is the nearest to `exact`, unless that is within 0.001 of a tie."""
    assert (result.shape, result.dtype) == (exact.shape, np.uint8)
    assert abs(np.asarray(result) - exact.clip(0, 255)).max() <= 0.501
