import numpy as np
import pytest

from pumice import ops
from pumice.core.dtypes import UINT32
from pumice.ops.random import Stream
from tests.support.running import Compiled

# The counter, the key and the result: Random123's known answers for Philox4x32-10.
KNOWN = [
    ([0] * 6, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 6, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def scalars(words, count):
    return [ops.take(words, ops.constant(i), 0) for i in range(count)]


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_philox_gives_the_published_words(profile):
    def philox(words):
        return ops.elementwise("philox", *scalars(words, 6), ops.arange(4, UINT32))

    compiled = Compiled(philox, profile)
    for words, expected in KNOWN:
        assert compiled(np.array(words, UINT32)).tolist() == expected


def test_a_stream_gives_the_same_bits_on_every_device_in_one_kernel():
    def draw(words):
        low, high, call, path = scalars(words, 4)
        return Stream((low, high), call, path).bits((7, 143))

    words, gpu = np.array([1, 2, 3, 4], UINT32), Compiled(draw, "gpu")
    np.testing.assert_array_equal(gpu(words), Compiled(draw, "cpu")(words))
    assert len(np.unique(gpu(words))) == 1001
    assert gpu.kernels(words) == ["map"]
