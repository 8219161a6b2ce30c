"""A histogram of bytes. Each group counts in shared memory, and adds its counts to the result."""

import numpy as np

import pumice
import pumice.array as xp
import pumice.lang as pl

BINS = 256


@pumice.kernel
def histogram(data: pl.Tensor, counts: pl.Output) -> None:
    own = pl.shared(BINS, pl.int32)
    for i in range(pl.local_id(0), BINS, pl.group_size()):
        own[i] = 0
    pl.barrier()
    for i in range(pl.global_id(0), len(data), pl.group_count(0) * pl.group_size()):
        pl.atomic_add(own, data[i], 1)
    pl.barrier()
    for i in range(pl.local_id(0), BINS, pl.group_size()):
        pl.atomic_add(counts, i, own[i])


data = np.random.default_rng(0).binomial(255, 0.3, 1_000_003).astype(np.uint8)
counts = xp.zeros(BINS, xp.int32)
histogram.launch(data, counts, groups=512)
assert np.array_equal(np.asarray(counts), np.bincount(data, minlength=BINS))
print(f"The most frequent of {data.size:,} bytes is {counts.argmax()}.")
