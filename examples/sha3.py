"""SHA3-256 (FIPS 202) of many messages of one length, a thread for each."""

import hashlib

import numpy as np

import pumice
import pumice.array as xp
import pumice.lang as pl

RATE = 17  # the 64-bit words of a block
ROUNDS = 24


def round_constants():
    register, constants = 1, [0] * ROUNDS
    for step in range(7 * ROUNDS):
        constants[step // 7] |= (register & 1) << 2 ** (step % 7) - 1
        register = register << 1 ^ 0x171 * (register >> 7)
    return np.array(constants, np.uint64)


def rotations():
    x, y, counts = 1, 0, [0] * 25
    for step in range(24):
        counts[x + 5 * y] = (step + 1) * (step + 2) // 2
        x, y = y, (2 * x + 3 * y) % 5
    return counts


ROTATIONS = rotations()


def permute_once(state, constant):
    """It has no branch and no loop on the kernel's values, so it is plain Python."""
    columns = [
        state[x] ^ state[x + 5] ^ state[x + 10] ^ state[x + 15] ^ state[x + 20] for x in range(5)
    ]
    moved = [0] * 25
    for i, word in enumerate(state):
        y, x = divmod(i, 5)
        word ^= columns[x - 1] ^ pl.rotate_left(columns[(x + 1) % 5], 1)
        moved[y + 5 * ((2 * x + 3 * y) % 5)] = pl.rotate_left(word, ROTATIONS[i])
    rows = [moved[first : first + 5] for first in range(0, 25, 5)]
    first, *rest = [row[x] ^ ~row[(x + 1) % 5] & row[(x + 2) % 5] for row in rows for x in range(5)]
    return [first ^ constant, *rest]


@pumice.kernel
def sha3(blocks: pl.Tensor, constants: pl.Tensor, digests: pl.Output) -> None:
    message = pl.global_id(0)
    if message >= len(digests):
        return
    state = [pl.cast(0, pl.uint64)] * 25
    for block in range(blocks.shape[1]):
        for i in pl.unroll(RATE):
            state[i] ^= blocks[message, block, i]
        for number in range(ROUNDS):
            state = permute_once(state, constants[number])
    for i in pl.unroll(4):
        digests[message, i] = state[i]


def padded(messages):
    count, length = messages.shape
    data = np.zeros((count, (length // (8 * RATE) + 1) * 8 * RATE), np.uint8)
    data[:, :length], data[:, length] = messages, 0x06
    data[:, -1] |= 0x80
    return data.view("<u8").reshape(count, -1, RATE)


messages = np.random.default_rng(0).integers(0, 256, (1000, 200), np.uint8)
digests = xp.empty((len(messages), 4), xp.uint64)
sha3.launch(padded(messages), round_constants(), digests, threads=len(messages))
found = [row.astype("<u8").tobytes() for row in np.asarray(digests)]
assert found == [hashlib.sha3_256(message.tobytes()).digest() for message in messages]
print(f"{len(found):,} digests agree with hashlib's. The first is {found[0].hex()}.")
