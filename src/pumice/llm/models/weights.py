"""A checkpoint's weights as nodes of the graph. They stay in the bytes that the files have."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise

from pumice import ops
from pumice.core.dtypes import FLOAT32
from pumice.graph.value import Value
from pumice.llm.checkpoint import Weight
from pumice.ops.arithmetic import coded
from pumice.ops.quant import gguf


class Weights:
    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self.constants = {name: ops.constant(weight.data) for name, weight in weights.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def vector(self, name: str) -> Value:
        """A small one, which is stored in float32."""
        return ops.convert(self.constants[name], FLOAT32)

    def matrix(self, *names: str) -> Value:
        """In float32, which each kernel that reads it decodes. Several must have one format."""
        first, parts = self._weights[names[0]], [self.constants[name] for name in names]
        if not first.format:
            return ops.convert(coded(ops.concat(parts, 0)), FLOAT32)
        rows = sum(self._weights[name].shape[0] for name in names)
        return gguf.decode(parts, first.format, (rows, *first.shape[1:]), is_coarse=True)

    def linear(self, x: Value, names: Sequence[str], *, apart: bool = False) -> list[Value]:
        """`x` through each of these layers. Neighbours of one format lie in one matrix.

        They share a matmul too, unless they are kept `apart`, so that each can have an epilogue.
        """

        def kind(name: str) -> object:
            weight = self._weights[f"{name}.weight"]
            return weight.format, weight.data.dtype, f"{name}.bias" in self

        results = []
        for run in (list(run) for _, run in groupby(names, kind)):
            matrix = self.matrix(*(f"{name}.weight" for name in run))
            ends = [0, *accumulate(self._weights[f"{name}.weight"].shape[0] for name in run)]
            if apart:
                each = zip(run, pairwise(ends), strict=True)
                results += [self._affine(x, ops.slice_axis(matrix, 0, *at), [n]) for n, at in each]
            else:
                whole = self._affine(x, matrix, run)
                results += [ops.slice_axis(whole, x.ndim - 1, *at) for at in pairwise(ends)]
        return results

    def _affine(self, x: Value, matrix: Value, names: Sequence[str]) -> Value:
        product = ops.matmul(x, ops.transpose(matrix))
        biases = [self.vector(f"{name}.bias") for name in names if f"{name}.bias" in self]
        return product + ops.concat(biases, 0) if biases else product
