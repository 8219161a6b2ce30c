"""Einstein summation, as a chain of matmuls."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from pumice.core import sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.value import Value, broadcast_shapes, permute, reshape
from pumice.ops.indexing import arange, gather
from pumice.ops.linalg.matmul import matmul
from pumice.ops.reduction import reduce

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Labels = list[str]
"""A letter for each axis. Those of an ellipsis are numbered from its end, as they broadcast."""


@dataclass(frozen=True)
class _Factor:
    """A tensor whose axes have distinct labels."""

    value: Value
    labels: Labels

    def summed(self, kept: Collection[str]) -> "_Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = reduce("add", self.value, axes, keepdims=False)
        return _Factor(total, [label for label in self.labels if label in kept])

    def arranged(self, groups: Iterable[Sequence[str]]) -> Value:
        """With one axis for each group of labels. A label that it lacks has size 1."""
        axes = [[self.labels.index(n) for n in group if n in self.labels] for group in groups]
        shape = tuple(sizes.product(self.value.shape[axis] for axis in group) for group in axes)
        return reshape(permute(self.value, [axis for group in axes for axis in group]), shape)


def einsum(equation: str, *operands: Value) -> Value:
    """NumPy's: axes of size 1 broadcast, and so do ellipses."""
    terms, output = parse(equation, [x.shape for x in operands])
    lengths: dict[str, Size] = {}
    for labels, x in zip(terms, operands, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            (lengths[label],) = broadcast_shapes((lengths.get(label, 1),), (size,))
    factors = [_factor(x, labels, lengths) for labels, x in zip(terms, operands, strict=True)]

    def kept(pair: tuple[int, int]) -> set[str]:
        others = (factor.labels for i, factor in enumerate(factors) if i not in pair)
        return {label for i in pair for label in factors[i].labels} & {*output}.union(*others)

    def cost(pair: tuple[int, int]) -> int:
        return sizes.current(sizes.product(lengths[label] for label in kept(pair)))

    while len(factors) > 1:
        i, j = min(combinations(range(len(factors)), 2), key=cost)
        factors[i] = _contract(factors[i], factors[j], kept((i, j)), lengths)
        del factors[j]
    return factors[0].summed(output).arranged([label] for label in output)


def parse(equation: str, operands: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    """The labels of operands of those shapes, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ShapeError(f"{equation!r} names {len(texts)} operands, but there are {len(operands)}")
    terms = []
    for text, shape in zip(texts, operands, strict=True):
        terms.append(_labels(text, len(shape) - len(text.replace("...", ""))))
        if len(terms[-1]) != len(shape):
            raise ShapeError(f"{text!r} does not name the axes of {describe(shape)}")
    counts = Counter(label for labels in terms for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(n for n in counts if n.isalpha() and counts[n] == 1))
    output = _labels(right, sum(label.isdigit() for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise ShapeError(f"the result of {equation!r} repeats an axis, or has one of no operand")
    return terms, output


def _labels(text: str, unnamed: int) -> Labels:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ShapeError(f"{text!r} is not letters with at most one ellipsis")
    before, ellipsis, after = match.groups()
    return [*before, *map(str, range(unnamed if ellipsis else 0, 0, -1)), *after]


def _factor(x: Value, labels: Labels, lengths: dict[str, Size]) -> _Factor:
    """Drops the axes of size 1, and takes the diagonal of those that share a label."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = reshape(x, tuple(lengths[label] for label in labels))
    for label, count in Counter(labels).items():
        if count > 1:
            order = sorted(range(x.ndim), key=[other != label for other in labels].__getitem__)
            x = gather(permute(x, order), [arange(lengths[label])] * count)
            labels = [label, *(other for other in labels if other != label)]
    return _Factor(x, labels)


def _contract(a: _Factor, b: _Factor, kept: set[str], lengths: dict[str, Size]) -> _Factor:
    a, b = a.summed({*kept, *b.labels}), b.summed({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    contracted = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not contracted:
        axes = [[label] for label in labels]
        return _Factor(a.arranged(axes) * b.arranged(axes), labels)
    axes = [[label] for label in batch]
    product = matmul(
        a.arranged([*axes, rows, contracted]), b.arranged([*axes, contracted, columns])
    )
    return _Factor(reshape(product, tuple(lengths[label] for label in labels)), labels)
