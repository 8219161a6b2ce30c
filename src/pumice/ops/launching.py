"""Puts a user's kernel into the graph."""

from collections.abc import Sequence

from pumice.core.sizes import Shape
from pumice.graph import primitives as p
from pumice.graph.loops import Pick
from pumice.graph.primitives.launch import Launchable
from pumice.graph.value import Value, apply


class GraphTensor:
    """The base of `pumice.onnx.Tensor`, by which a kernel knows one without importing that."""

    __slots__ = ("_is_unset", "_value")

    def __init__(self, value: Value, *, is_unset: bool = False) -> None:
        self._value, self._is_unset = value, is_unset


def launch(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    groups: Shape,
    *,
    kernel: Launchable,
    unset: Sequence[bool],
) -> tuple[Value, ...]:
    """What `outputs` hold afterwards. Those that are `unset` need not keep what they held."""
    if 0 in groups:
        return tuple(outputs)
    keeps = [not (is_unset or 0 in x.shape) for x, is_unset in zip(outputs, unset, strict=True)]
    results = tuple(
        p.LaunchOutput(x.shape, x.dtype, kept) for x, kept in zip(outputs, keeps, strict=True)
    )
    olds = [x for x, kept in zip(outputs, keeps, strict=True) if kept]
    run = apply(p.Launch(kernel, tuple(groups), results), *inputs, *olds)
    return tuple(apply(Pick(i, x.shape, x.dtype), run) for i, x in enumerate(outputs))
