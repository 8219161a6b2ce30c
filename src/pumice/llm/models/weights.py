"""A checkpoint's weights as nodes of the graph. They stay in the bytes that the files have."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby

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
        first, data = self._weights[names[0]], ops.concat([self.constants[x] for x in names], 0)
        if not first.format:
            return ops.convert(coded(data), FLOAT32)
        rows = sum(self._weights[name].shape[0] for name in names)
        return gguf.decode(data, first.format, (rows, *first.shape[1:]))

    def linear(self, x: Value, names: Sequence[str]) -> list[Value]:
        """`x` through each of these layers. Neighbours of one format share a matmul."""

        def kind(name: str) -> object:
            weight = self._weights[f"{name}.weight"]
            return weight.format, weight.data.dtype, f"{name}.bias" in self

        results = []
        for run in (list(run) for _, run in groupby(names, kind)):
            whole = ops.matmul(x, ops.transpose(self.matrix(*(f"{name}.weight" for name in run))))
            if f"{run[0]}.bias" in self:
                whole += ops.concat([self.vector(f"{name}.bias") for name in run], 0)
            ends = [0, *accumulate(self._weights[f"{name}.weight"].shape[0] for name in run)]
            results += [
                ops.slice_axis(whole, x.ndim - 1, *ends[i : i + 2]) for i in range(len(run))
            ]
        return results
