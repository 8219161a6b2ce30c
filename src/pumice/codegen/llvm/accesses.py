"""Loads and stores for all lanes at once. A lane that is masked off touches no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from pumice.codegen.llvm.function import Function, Held, constant, listed, scalar_type
from pumice.core.dtypes import BOOL, INT64, DType

ZEROS = "@zeros = private constant [1024 x i8] zeroinitializer, align 64"
_WIDEST_SPAN = 4  # in vectors. Elements that lie further apart are gathered.
_LINE, _AHEAD = 64, 2048  # bytes
Argument = tuple[str, str]
_ATOMICS = {"minimum": "min", "maximum": "max", "exchange": "xchg"}


@dataclass(frozen=True)
class Address:
    pointer: str
    index: Held
    """In elements, and signed. Its scalar has 64 bits."""
    dtype: DType


class Accesses:
    def __init__(self, function: Function, *, has_masks: bool) -> None:
        """Without `has_masks`, an access under a mask is slow, and the usual case avoids it."""
        self._f, self._has_masks = function, has_masks

    def element(self, at: Address, more: int = 0) -> str:
        """The pointer for the scalar of its index."""
        index = self._f.let(f"add i64 {at.index.text}, {more}") if more else at.index.text
        return self._f.let(f"getelementptr {scalar_type(at.dtype)}, ptr {at.pointer}, i64 {index}")

    def prefetch(self, at: Address, more: int = 0) -> None:
        how = ("i32", "0"), ("i32", "2"), ("i32", "1")  # data to read, into the second level
        self._f.call("void", "prefetch.p0", ("ptr", self.element(at, more)), *how)

    def look_ahead(self, at: Address) -> None:
        """Ask for what a stream of such accesses will need. A processor's guesses fall short."""
        if found := self._places(at):
            for line in range(0, (max(found[1]) + 1) * at.dtype.itemsize, _LINE):
                self.prefetch(at, (_AHEAD + line) // at.dtype.itemsize)

    def _pointers(self, at: Address) -> tuple[str, str]:
        f = self._f
        index = f.typed(f.vector(at.index))
        text = f.let(f"getelementptr {scalar_type(at.dtype)}, ptr {at.pointer}, {index}")
        return f"<{f.width} x ptr>", text

    def _places(self, at: Address) -> tuple[int, list[int]] | None:
        """If its elements lie close together: the first, and each lane's distance from that."""
        if not (offsets := at.index.offsets):
            return None
        places = [x - min(offsets) for x in offsets]
        return (min(offsets), places) if max(places) < _WIDEST_SPAN * len(places) else None

    def _is_run(self, at: Address) -> bool:
        return (found := self._places(at)) is not None and found[1] == list(range(self._f.width))

    def _either(self, mask: Held, whole: Callable[[], None], partly: Callable[[], None]) -> None:
        f = self._f
        f.leave_unless(f.across("and", mask), other := f.name())
        whole()
        f.lines.append(f"br label {(end := f.name())}")
        f.begin(other)
        partly()
        f.enter(end)

    def load(self, at: Address, mask: Held | None) -> Held:
        """It gives 0 where `mask` is false."""
        f, dtype = self._f, at.dtype
        if at.index.is_uniform and mask and not mask.is_uniform:
            value = self.load(at, Held(f.across("or", mask), BOOL))
            return f.select(mask, value, constant(0, dtype))
        if not (at.index.is_uniform or self._places(at)):
            return self._masked_load(at, mask or constant(True, BOOL))
        if mask is None or mask.is_uniform:
            return self._plain_load(at, mask)
        if self._has_masks and self._is_run(at):
            return self._masked_load(at, mask)
        if self._has_masks and (found := self._places(at)) and len({*found[1]}) == f.width:
            type_, name, *rest = self._span(at, mask)
            text = f.call(type_, f"masked.load.{name}", *rest, (type_, "zeroinitializer"))
            return Held(f.shuffle(type_, text, found[1]), dtype, True)
        result = f.variable(type_ := f.type(dtype, True))

        def keep(x: Held) -> None:
            f.lines.append(f"store {f.typed(x)}, ptr {result}")

        self._either(
            mask,
            lambda: keep(self._plain_load(at, None)),
            lambda: keep(self._masked_load(at, mask)),
        )
        return Held(f.let(f"load {type_}, ptr {result}"), dtype, True)

    def _plain_load(self, at: Address, mask: Held | None) -> Held:
        f, own = self._f, scalar_type(at.dtype)
        first, places = self._places(at) or (0, [])
        pointer, type_ = self.element(at, first), f"<{max(places) + 1} x {own}>" if places else own
        if mask:
            f.declarations[ZEROS] = None
            pointer = f.let(f"select i1 {mask.text}, ptr {pointer}, ptr @zeros")
        text = f.let(f"load {type_}, ptr {pointer}, align {at.dtype.itemsize}")
        is_arranged = not places or self._is_run(at)
        return Held(text if is_arranged else f.shuffle(type_, text, places), at.dtype, bool(places))

    def _masked(self, at: Address, verbs: tuple[str, str]) -> tuple[str, tuple[str, str]]:
        """The name of the intrinsic for a run or for any places, and its pointers."""
        suffix = self._f.suffix(at.dtype, True)
        if self._is_run(at):
            return f"masked.{verbs[0]}.{suffix}.p0", ("ptr", self.element(at, at.index.offsets[0]))
        return f"masked.{verbs[1]}.{suffix}.v{self._f.width}p0", self._pointers(at)

    def _span(self, at: Address, mask: Held) -> tuple[str, str, Argument, Argument, Argument]:
        """For an intrinsic over all that lies between its lanes: the type, the suffix, and the
        pointer, alignment and mask."""
        f, (first, places) = self._f, cast(tuple[int, list[int]], self._places(at))
        lanes, count = (
            {place: lane for lane, place in enumerate(places)},
            1 << max(places).bit_length(),
        )
        picks, bits = (
            listed("i32", (lanes.get(i, f.width) for i in range(count))),
            f.type(BOOL, True),
        )
        taken = f.let(f"shufflevector {f.typed(f.vector(mask))}, {bits} zeroinitializer, {picks}")
        return (
            f"<{count} x {scalar_type(at.dtype)}>",
            f"v{count}{f.suffix(at.dtype, False)}.p0",
            ("ptr", self.element(at, first)),
            ("i32", str(at.dtype.itemsize)),
            (f"<{count} x i1>", taken),
        )

    def _masked_load(self, at: Address, mask: Held) -> Held:
        f, (name, pointers) = self._f, self._masked(at, ("load", "gather"))
        type_, alignment = f.type(at.dtype, True), ("i32", str(at.dtype.itemsize))
        rest = f.argument(f.vector(mask)), (type_, "zeroinitializer")
        return Held(f.call(type_, name, pointers, alignment, *rest), at.dtype, True)

    def store(self, at: Address, value: Held, mask: Held | None) -> None:
        f, alignment = self._f, ("i32", str(at.dtype.itemsize))
        if at.index.is_uniform and value.is_uniform:
            with f.only_if(f.across("or", mask) if mask else "true"):
                f.lines.append(f"store {f.typed(value)}, ptr {self.element(at)}, align 1")
            return
        value, found = f.vector(value), self._places(at)

        def partly() -> None:
            name, pointers = self._masked(at, ("store", "scatter"))
            own = f.argument(f.vector(mask or constant(True, BOOL)))
            f.call("void", name, f.argument(value), pointers, alignment, own)

        def whole() -> None:
            assert found
            if self._is_run(at):
                f.lines.append(f"store {f.typed(value)}, ptr {self.element(at, found[0])}, align 1")
                return
            type_, name, *rest = self._span(at, constant(True, BOOL))
            lanes = {place: lane for lane, place in enumerate(found[1])}
            picks = (lanes.get(i, 0) for i in range(1 << max(lanes).bit_length()))
            f.call(
                "void", f"masked.store.{name}", (type_, f.shuffle(*f.argument(value), picks)), *rest
            )

        if not found or (mask and self._has_masks and self._is_run(at)):
            partly()
        elif mask:
            self._either(mask, whole, partly)
        else:
            whole()

    def atomic(self, name: str, at: Address, values: list[Held], mask: Held | None) -> Held:
        """The lanes take turns."""
        f, own = self._f, scalar_type(at.dtype)
        vectors = [self._pointers(at), *(f.argument(f.vector(x)) for x in values)]
        mask, result = f.vector(mask or constant(True, BOOL)), f.variable(f.type(at.dtype, True))
        f.lines.append(f"store {f.type(at.dtype, True)} zeroinitializer, ptr {result}")
        with (
            f.counting("0", str(f.width), "1") as lane,
            f.only_if(f.let(f"extractelement {f.typed(mask)}, i64 {lane}")),
        ):
            pointer, new, *expected = (
                f.let(f"extractelement {x} {y}, i64 {lane}") for x, y in vectors
            )
            if expected:
                operands = f"ptr {pointer}, {own} {expected[0]}, {own} {new}"
                both = f.let(f"cmpxchg {operands} monotonic monotonic")
                old = f.let(f"extractvalue {{{own}, i1}} {both}, 0")
            else:
                is_ordered = name in ("minimum", "maximum")
                prefix = (
                    "f" if at.dtype.kind == "f" else "u" * (at.dtype.kind == "u" and is_ordered)
                )
                verb = prefix + _ATOMICS.get(name, name)
                old = f.let(f"atomicrmw {verb} ptr {pointer}, {own} {new} monotonic")
            place = self.element(Address(result, Held(lane, INT64), at.dtype))
            f.lines.append(f"store {own} {old}, ptr {place}")
        return Held(f.let(f"load {f.type(at.dtype, True)}, ptr {result}"), at.dtype, True)
