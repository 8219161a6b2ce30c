"""Gives scikit-learn and SciPy the same data as NumPy's arrays and as ours, on the named device."""

import sys

import numpy as np
import sklearn
from scipy import cluster, fft, special, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import pumice.array as xp
from tests.support.arrays import assert_same, sample


def work(x, y):
    pca, ridge = PCA(3, svd_solver="full").fit(x), Ridge(0.5, solver="svd").fit(x, y)
    yield from (pca.explained_variance_, pca.transform(x), ridge.coef_, ridge.predict(x))
    yield from (special.logsumexp(x, axis=1), special.softmax(x, axis=0), cluster.vq.whiten(x))
    yield from (stats.zscore(x), stats.skew(x), fft.rfft(y))


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    x = sample((60, 6), "float64") * np.arange(1, 7)
    y = x @ np.arange(6) + sample(60, "float64")
    ours = work(*(xp.asarray(data, device=sys.argv[1]) for data in (x, y)))
    assert_same(list(ours), list(work(x, y)), 1e-10)
    print("agreed")
