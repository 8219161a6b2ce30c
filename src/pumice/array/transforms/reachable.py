"""Finds what a function could read from its code alone. A kernel's guard is made so."""

from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from pumice.array.transforms.accesses import Access, Name, Use, accesses, resolved
from pumice.array.transforms.guards import MISSING, PythonGuard, content, item
from pumice.array.transforms.objects import (
    Place,
    attributes_of,
    is_of_library,
    is_sealed,
    is_users,
    nested,
    receiver_of,
    users_classes,
)
from pumice.array.transforms.reads import OF_FUNCTIONS, Reads


def reachable(*roots: Any) -> tuple[PythonGuard, bool]:
    """A guard on all that `roots` and the functions they name could read, without running them.

    With whether some of that lies in a module, a class, a cache or the globals of a plain function,
    which a deep copy would share.
    """
    reads, scanned, is_shared = Reads(), set[int](), False
    for root in roots:
        reads.admit(root)
        reads.open(root, "a constant", objects=True)
    while fresh := [x for key, x in reads.outside.items() if key not in scanned]:
        inlined = {id(attributes_of(x).get("__wrapped__")) for x in reads.outside.values()}
        for x in fresh:
            scanned.add(id(x))
            if type(x) is FunctionType and is_users(x):
                cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
                is_shared |= _scan(reads, x.__code__, x.__globals__, cells) and id(x) not in inlined
            elif isinstance(x, type | ModuleType):
                is_shared |= not is_of_library(x)
            elif is_sealed(x):
                is_shared = True
            elif not is_of_library(x):
                for kind in users_classes(x):
                    for y in vars(kind).values():
                        if is_users(method := y.fget if type(y) is property else y):
                            reads.admit(method)
    values = (x for x in reads.found.values() if x.get is getattr and not callable(x.value))
    is_shared |= any(x.key not in (*OF_FUNCTIONS, *attributes_of(x.owner)) for x in values)
    return PythonGuard(reads.lasting()), is_shared


def _scan(reads: Reads, code: CodeType, names: dict[str, Any], cells: dict[str, CellType]) -> bool:
    """Whether it names any data outside."""
    has_data = False

    def scan(access: Access) -> Any:
        nonlocal has_data
        match access.root:
            case ("global", name):
                root: Place = dict.get, names, name
            case ("globals", _):
                root = item, (names,), 0
            case ("cell", name) if name in cells:
                root = content, cells[name], None
            case _:
                for step in access.steps:
                    resolved(step.key, index)
                return MISSING
        trail, value, label, is_outside = reads.follow(access, root, index, is_outside=True)
        for step in access.steps[len(trail) :]:
            resolved(step.key, index)
        if is_outside:
            has_data |= value is not MISSING and not callable(value)
            reads.note(trail[-1], label)
            reads.open(receiver_of(value) if is_users(value) else value, label, objects=True)
        return value

    def index(name: Name) -> Any:
        return scan(Access(name, 0, 0))

    for access in (x for alike in accesses(code).values() for x in alike):
        if access.use is not Use.STORE or access.steps:
            scan(access)
    for inner in nested(code):
        own = {x: cells[x] for x in inner.co_freevars if x in cells}
        has_data |= _scan(reads, inner, names, own)
    return has_data
