"""Finds the atan2 that PyTorch's exporters spell out, where it takes the phase of a spectrum.

They write `Where(x < 0, Where(y > 0, a + pi, a - pi), a)` with `a = Atan(y / x)`. That is -pi on
the negative real axis and NaN at the origin, where PyTorch, with which the model was trained, has
pi and 0. The first and the middle bin of a real signal lie on that axis. Other runtimes leave
their side of it to rounding noise, so over a transform no answer is owed to the formula.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from pumice import ops
from pumice.core import dtypes
from pumice.graph.value import Value, at_hand
from pumice.onnx.loading.graphs import OnnxGraph, OnnxNode
from pumice.onnx.tensors import dtype_of
from pumice.ops.arithmetic import absolute, equal

_TRANSFORMS = frozenset({"DFT", "STFT"})
_MOVES = frozenset(
    {
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    }
)


def with_exact_phases(graph: OnnxGraph) -> OnnxGraph:
    return _Scope().rewritten(graph) if _has_transform(graph) else graph


def _subgraphs(node: OnnxNode) -> dict[str, OnnxGraph]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, OnnxGraph)}


def _has_transform(graph: OnnxGraph) -> bool:
    return any(
        node.operator in _TRANSFORMS or any(map(_has_transform, _subgraphs(node).values()))
        for node in graph.nodes
    )


@dataclass
class _Scope:
    """What is known of the names that a graph sees."""

    makers: dict[str, OnnxNode] = field(default_factory=dict)
    """Only its own nodes, since it does not capture the operands of others."""
    spectra: set[str] = field(default_factory=set)
    """A transform's results, and parts of them, which may have been normalised."""
    fixed: set[str] = field(default_factory=set)
    """What follows from constants and shapes."""

    def rewritten(self, graph: OnnxGraph) -> OnnxGraph:
        self.fixed.update(graph.initializers)
        nodes = []
        for node in graph.nodes:
            inner = {name: self._within(x).rewritten(x) for name, x in _subgraphs(node).items()}
            if operands := self._atan2_operands(node):
                nodes.append(replace(node, handler=_phase, inputs=(*node.inputs, *operands)))
            else:
                nodes.append(replace(node, attributes=node.attributes | inner) if inner else node)
            self._learn(node)
        return replace(graph, nodes=tuple(nodes))

    def _within(self, graph: OnnxGraph) -> "_Scope":
        captures = set(graph.captures)
        return _Scope({}, self.spectra & captures, self.fixed & captures)

    def _learn(self, node: OnnxNode) -> None:
        self.makers.update(dict.fromkeys(node.outputs, node))
        if self._gives_spectrum(node):
            self.spectra.update(node.outputs)
        read = node.inputs[:1] if node.operator == "CastLike" else node.needs
        if node.operator in ("Shape", "Size") or self.fixed.issuperset(read):
            self.fixed.update(node.outputs)

    def _gives_spectrum(self, node: OnnxNode) -> bool:
        match node.operator, node.inputs:
            case "Cast", (x,):
                return x in self.spectra and dtypes.is_float(dtype_of(node.attributes["to"]))
            case "Mul", (scale, x) if scale in self.fixed and x in self.spectra:
                return True
            case "Mul" | "Div", (x, scale):
                return x in self.spectra and scale in self.fixed
            case operator, (x, *_) if operator in _MOVES:
                return x in self.spectra
        return node.operator in _TRANSFORMS

    def _operands(self, name: str, operator: str) -> tuple[str, ...]:
        """Those of the node that computes `name`, if it is of that kind."""
        node = self.makers.get(name)
        return node.inputs if node and node.operator == operator else ()

    def _atan2_operands(self, node: OnnxNode) -> tuple[str, ...]:
        """The last six arguments of `_phase`, if `node` ends the formula."""
        if node.operator != "Where" or len(node.inputs) != 3:
            return ()
        is_left, turned, angle = node.inputs
        match self._operands(turned, "Where"), self._operands(angle, "Atan"):
            case (is_above, plus, minus), (slope,):
                steps = {"Div": slope, "Greater": is_above, "Less": is_left, "Sub": minus}
                found = [self._operands(name, operator) for operator, name in steps.items()]
                found.append(self._operands(plus, "Add"))
            case _:
                return ()
        if any(len(operands) != 2 for operands in found):
            return ()
        (y, x), above, left, less, more = found
        more = more if more[0] == angle else more[::-1]
        is_wired = (above[0], left[0], less[0], more[0]) == (y, x, angle, angle)
        if not is_wired or not self.spectra.issuperset((y, x)):
            return ()
        return y, x, above[1], left[1], less[1], more[1]


def _phase(is_left: Value, turned: Value, angle: Value, y: Value, x: Value, *terms: Value) -> Value:
    """The formula's constants are checked only now, since they may be computed, or fed."""
    spelled = ops.where(is_left, turned, angle)
    if not all(map(_is, terms, (0, 0, math.pi, math.pi))):
        return spelled
    # So close to the axis, the sign of `y` is the transform's rounding error.
    is_on_cut = absolute(y) * float(2 / np.finfo(dtypes.working(y.dtype)).eps) < -x
    phase = ops.elementwise("atan2", y, ops.where(equal(x, 0), 0, x))  # -0 would give pi
    return ops.broadcast_to(ops.where(is_on_cut, math.pi, phase), spelled.shape)


def _is(term: Value, number: float) -> bool:
    """Exporters write pi in float32 whatever the dtype."""
    known, dtype = at_hand(term), dtypes.FLOAT32 if term.dtype == dtypes.FLOAT64 else term.dtype
    return known is not None and bool((known.astype(dtype) == np.array(number, dtype)).all())
