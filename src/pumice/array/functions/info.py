"""What the standard lets a program ask about the namespace and about an array."""

from typing import Any

from pumice.array.core.arguments import MOST_AXES, axis_of
from pumice.array.core.conversion import ArrayLike, to_array
from pumice.array.core.defaults import narrowed
from pumice.array.core.dtypes import ALL, COMPLEX128, isdtype
from pumice.array.lazy import offload
from pumice.array.lazy.tape import Dims
from pumice.core.dtypes import BFLOAT16, FLOAT16, FLOAT64, INT64, DType
from pumice.runtime import discovery


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> str:
        return offload.label(None)

    def devices(self) -> tuple[str, ...]:
        return (*dict.fromkeys([offload.label(None), *(x.id for x in discovery.devices())]),)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """NumPy's, or what `set_default_float` has set, on every device."""
        offload.label(device)
        kinds = ("real floating", "complex floating", "integral", "indexing")
        return dict(
            zip(kinds, (narrowed(FLOAT64), narrowed(COMPLEX128), INT64, INT64), strict=True)
        )

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """Every device has all of the standard's."""
        offload.label(device)
        return {
            dtype.name: dtype
            for dtype in sorted(ALL - {FLOAT16, BFLOAT16}, key=lambda x: (x.kind, x.itemsize))
            if kind is None or isdtype(dtype, kind)
        }


def shape(x: ArrayLike, /) -> Dims:
    return to_array(x).shape


def ndim(x: ArrayLike, /) -> int:
    return to_array(x).ndim


def size(x: ArrayLike, /, axis: int | None = None) -> int:
    x = to_array(x)
    return x.size if axis is None else x.shape[axis_of("size", axis, x.ndim)]


def iscomplexobj(x: ArrayLike, /) -> bool:
    return to_array(x).dtype.kind == "c"


def isrealobj(x: ArrayLike, /) -> bool:
    return not iscomplexobj(x)
