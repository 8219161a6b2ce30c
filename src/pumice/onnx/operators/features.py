"""Operators that prepare features for classical models."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from pumice import ops
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, NDArray
from pumice.core.errors import ModelError, ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.onnx.attributes import choice
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.arithmetic import equal
from pumice.ops.indexing import flatten, scatter


@operator("ai.onnx.ml.Binarizer")
def binarizer(x: Value, *, threshold: float = 0) -> Value:
    limit = threshold if dtypes.is_float(x.dtype) else math.floor(threshold)
    return ops.cast(x > limit, x.dtype)


@operator("ai.onnx.ml.Scaler")
def scaler(x: Value, *, offset: Sequence[float], scale: Sequence[float]) -> Value:
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    scaled = (ops.cast(x, dtype) - ops.constant(offset, dtype)) * ops.constant(scale, dtype)
    return ops.cast(ops.reshape(scaled, x.shape), FLOAT32)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """As in onnxruntime, a vector becomes a matrix of one row."""
    return ops.take(ops.expand_dims(x, [0]) if x.ndim == 1 else x, flatten(indices), -1)


@operator("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    """`ngram_counts` says where the n-grams of each length start in the pool."""
    if pool_strings:
        raise UnsupportedError("a pool of strings is not supported")
    if x.ndim not in (1, 2):
        raise ShapeError(f"it takes one or two axes of tokens, not {describe(x.shape)}")
    parts = np.split(np.array(pool_int64s, INT64), ngram_counts)[1:]
    pools = [part.reshape(-1, length) for length, part in enumerate(parts, 1)]
    if sum(map(len, pools)) != len(ngram_indexes) or min(*ngram_indexes, max_skip_count) < 0:
        raise ModelError("each n-gram needs an index, and no index or skip may be negative")
    found = []
    for length, pool in enumerate(pools, 1):
        wanted = min_gram_length <= length <= max_gram_length
        gaps = range(1, max_skip_count + 2 if length > 1 else 2) if wanted else range(0)
        found.append(_occurrences(ops.cast(x, INT64), pool, gaps))
    counts = ops.concat(found, -1)
    scores = ops.cast(
        choice("mode", mode, {"TF": counts, "IDF": counts > 0, "TFIDF": counts}), FLOAT32
    )
    if weights and mode != "TF":
        scores = scores * ops.constant(weights, FLOAT32)
    zeros = ops.full((*x.shape[:-1], max(ngram_indexes) + 1), 0, FLOAT32)
    return scatter(zeros, [ops.constant(ngram_indexes, INT32)], scores, x.ndim - 1, function="add")


def _occurrences(tokens: Value, grams: NDArray, gaps: range) -> Value:
    """How often each row of `grams` occurs, with its tokens any one of `gaps` apart."""
    axis, total = tokens.ndim - 1, ops.full((*tokens.shape[:-1], len(grams)), 0, INT32)
    tokens = ops.expand_dims(tokens, [-1])
    for gap in gaps:
        starts = tokens.shape[axis] - (grams.shape[1] - 1) * gap
        if starts < 1:
            break
        matches = (
            equal(ops.slice_axis(tokens, axis, i * gap, i * gap + starts), ops.constant(column))
            for i, column in enumerate(grams.T)
        )
        whole = ops.cast(functools.reduce(Value.__and__, matches), INT32)
        total = total + ops.reduce("add", whole, [axis], keepdims=False)
    return total
