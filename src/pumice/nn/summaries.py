"""A table of a model's layers, shapes and memory."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.array.core.ndarray import Array
from pumice.array.lazy import tracing
from pumice.array.lazy.tape import Dims
from pumice.array.transforms.parameters import everything, is_array, parameters
from pumice.core.errors import ArgumentError
from pumice.core.text import format_bytes, printable
from pumice.nn.modules import Module, modules, observer


class LayerSummary(NamedTuple):
    """Its counts take in the layers within it."""

    name: str
    kind: str
    shapes: tuple[Dims, ...]
    """Those of its results, in all its calls."""
    parameters: int
    nbytes: int
    """Of all its arrays, frozen ones too."""
    result_nbytes: int


@dataclass(frozen=True)
class Summary:
    layers: tuple[LayerSummary, ...]
    """The whole model comes first."""

    def __repr__(self) -> str:
        rows = [("layer", "kind", "result", "parameters", "memory", "result's memory")]
        for name, kind, shapes, count, nbytes, result_nbytes in self.layers:
            listed = " ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            sizes = (format_bytes(x) if x else "" for x in (nbytes, result_nbytes))
            rows.append(
                (
                    printable(name) or "(all)",
                    printable(kind),
                    listed,
                    f"{count:,}",
                    next(sizes),
                    next(sizes),
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        specs = [f"{side}{width}" for side, width in zip("<<<>>>", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def _arrays(item: Any) -> list[Array]:
    return list({id(x.item): x.item for x in filter(is_array, everything(item))}.values())


def summary(model: Module, /, *args: Any, **kwargs: Any) -> Summary:
    """Print it. With the arguments of a call it has the results too; that call changes nothing."""
    if not isinstance(model, Module):
        raise ArgumentError(f"summary takes a Module, not a {type(model).__name__}")
    results: dict[int, list[Array]] = defaultdict(list)
    token = observer.set(lambda module, result: results[id(module)].extend(_arrays(result)))
    try:
        if args or kwargs:
            with tracing.traced():
                model(*args, **kwargs)
    finally:
        observer.reset(token)

    def described(name: str, module: Module) -> LayerSummary:
        return LayerSummary(
            name,
            type(module).__name__,
            tuple(x.shape for x in results[id(module)]),
            sum(x.size for x in parameters(module).values()),
            sum(x.nbytes for x in _arrays(module)),
            sum(x.nbytes for x in results[id(module)]),
        )

    return Summary(tuple(described(*pair) for pair in modules(model)))
