import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from pumice.compiler.options import Options
from pumice.execution import executor
from pumice.llm.engine.sampling import Draw, Sampler, Sampling
from tests.support import devices
from tests.support.running import normal

LOGITS, DRAWS = normal(70) * 2, 4000


def chances(temperature, top_k, top_p, min_p, allowed):
    weights = softmax(np.where(allowed, LOGITS.astype("f8") / temperature, -np.inf))
    order = np.argsort(-weights)[:top_k]
    order = order[: np.searchsorted(np.cumsum(weights[order]) / weights[order].sum(), top_p) + 1]
    kept = np.isin(np.arange(70), order) & (weights >= min_p * weights.max())
    return weights * kept / weights[kept].sum()


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("filters", "every"),
    [
        ((3, None, 1, 0), 1),
        ((0.7, 5, 1, 0), 1),
        ((1, None, 0.8, 0), 1),
        ((2, 20, 0.7, 0), 3),
        ((1, None, 1, 0.1), 2),
    ],
)
def test_draws_have_the_filtered_distribution(profile, filters, every):
    allowed = np.arange(96) % every == 0
    mask = np.packbits(allowed, bitorder="little").view("i4") if every > 1 else None
    draws = [Draw(Sampling(*filters, i % 2 << 40, None), i // 2, mask) for i in range(DRAWS)]
    sampler = Sampler(70, executor(devices.device(profile), Options()))
    tokens = sampler.pick(np.tile(LOGITS, (DRAWS, 1)), draws).read()
    counts = np.bincount([token.id for token in tokens], minlength=70)
    wanted = chances(*filters, allowed[:70])
    np.testing.assert_array_equal(counts > 0, wanted > 0)
    assert chisquare(counts[wanted > 0], wanted[wanted > 0] * DRAWS).pvalue > 1e-3


def test_rows_have_their_own_settings():
    own = [
        Sampling(0, None, 1, 0, 0, 3),
        Sampling(9, 1, 1, 0, 0, None),
        Sampling(9, None, 0, 0, 0, 0),
    ]
    sampler = Sampler(70, executor(devices.device("gpu"), Options()))
    greedy, *others = sampler.pick(np.tile(LOGITS, (3, 1)), [Draw(x, 0, None) for x in own]).read()
    best, logprobs = np.argsort(-LOGITS)[:3], np.log(softmax(LOGITS))
    assert [token.id for token in (greedy, *others)] == [best[0]] * 3
    np.testing.assert_allclose(greedy.top, np.stack([best, logprobs[best]], 1), atol=1e-5)
    assert others[0].logprob is None and others[1][1:] == (greedy.logprob, ())
