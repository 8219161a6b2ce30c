"""Finds the access paths in a function's bytecode, such as `config.rates["dt"]`."""

import dis
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_SCOPES = {"GLOBAL": "global", "DEREF": "cell", "FAST": "local", "NAME": "global"}
_SKIPPED = {"EXTENDED_ARG", "PRECALL", "KW_NAMES", "PUSH_NULL", "NOP", "NOT_TAKEN"}
_ALIASES = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "CALL_KW": "CALL",
}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
}
_REPORTS = {"print", "next", "debug", "info", "warn", "warning"}
_REFLECTS = {"getattr", "hasattr", "vars", "__dict__", "copy", "deepcopy", "format"}
_PURE = ("BINARY_", "UNARY_", "BUILD_", "COMPARE_OP", "IS_OP")
_COLLECTS = {"append", "appendleft", "add", "extend", "insert", "update"}


class Name(NamedTuple):
    scope: str
    name: str


class PathStep(NamedTuple):
    is_attribute: bool
    key: Any
    """An attribute's name, or an index in which a `Name` stands for a variable's value."""


def resolved(key: Any, value_of: Callable[[Name], Any]) -> Any:
    if type(key) is slice:
        return slice(*resolved((key.start, key.stop, key.step), value_of))
    if type(key) is tuple:
        return tuple(resolved(x, value_of) for x in key)
    return value_of(key) if type(key) is Name else key


class Use(Enum):
    ANY = auto()
    ALIAS = auto()
    """Assigned to a local variable, whose own paths tell what is read."""
    ITERATE = auto()
    OPERAND = auto()
    """Of an arithmetic or comparison operator."""
    STORE = auto()
    UPDATE = auto()
    """The target of an augmented assignment."""


@dataclass(eq=False)
class Access:
    root: Name | None
    """None for an attribute of a computed object, as in `f().rate`."""
    offset: int
    line: int
    steps: list[PathStep] = field(default_factory=list)
    loads: list["PythonInstruction"] = field(default_factory=list)
    """The instruction that loads the root, and the one for each step that has its own."""
    use: Use = Use.ANY
    callee: "Access | None" = None
    """What it is an argument of."""
    identities: list[list["Access"]] = field(default_factory=list)
    """The paths among the operands of each `is` in its line, unless one operand is a literal."""
    arguments: int | None = None
    """If it is known to be called, with how many arguments other than a literal None."""
    is_idle: bool = False
    """Whether its value is only counted up, collected or printed."""
    is_dropped: bool = False
    """Whether it begins a statement whose value is dropped."""
    is_reflected: bool = False
    """Whether its statement may read attributes without naming them, as `vars` does."""

    @property
    def name(self) -> Any:
        return self.steps[-1].key if self.steps else self.root and self.root.name


class PythonInstruction(NamedTuple):
    op: str
    value: Any
    offsets: tuple[int, ...] = (-1,)
    """Those of its prefixes, and its own. Python 3.11 reports only the first."""
    lines: range = range(1)
    is_target: bool = False
    is_called: bool = False
    """For a global: whether a call takes it, or one of its attributes, as the function."""
    taken: int | None = None
    """How many operands it replaces with its one result, if that is known."""


def _taken(op: str, x: dis.Instruction) -> int | None:
    if op.startswith(_PURE):
        return 1 - dis.stack_effect(x.opcode, x.arg)
    return x.argval + 1 if op == "CALL" else {"LOAD_CONST": 0, "LOAD_ATTR": 1}.get(op)


def _instructions(code: CodeType) -> list[PythonInstruction]:
    """Spelled alike for all versions of Python."""
    found, prefixed = list[PythonInstruction](), list[dis.Instruction]()
    for x in dis.get_instructions(code):
        prefixed.append(x)
        if x.opname == "EXTENDED_ARG":
            continue
        op = x.opname.replace("_BORROW", "")
        op = "BINARY_SUBSCR" if (op, x.argrepr) == ("BINARY_OP", "[]") else _ALIASES.get(op, op)
        parts = [(op, x.argval, _taken(op, x))]
        if op in _FUSED:
            parts = [(part, name, None) for part, name in zip(_FUSED[op], x.argval, strict=True)]
        elif op in ("BINARY_SLICE", "STORE_SLICE"):
            parts = [("BUILD_SLICE", 2, 2), (op.replace("SLICE", "SUBSCR"), None, 2)]
        elif x.opname == "CALL_KW":
            found.pop()  # the keywords' names
        first, last = (x.positions or (0, 0))[:2]
        offsets, lines = tuple(y.offset for y in prefixed), range(first or 0, (last or 0) + 1)
        rest = offsets, lines, prefixed[0].is_jump_target, "NULL" in x.argrepr
        if op not in _SKIPPED:
            found += [PythonInstruction(name, value, *rest, taken) for name, value, taken in parts]
        prefixed = []
    return [*found, *[PythonInstruction("END", None, is_target=True)] * 4]


def _name(x: PythonInstruction, verb: str) -> Name | None:
    action, _, scope = x.op.partition("_")
    is_known = action == verb and scope in _SCOPES and x.op != "STORE_NAME"
    return Name(_SCOPES[scope], x.value) if is_known else None


def _index(instructions: list[PythonInstruction], at: int) -> tuple[list[Any], int]:
    """What constants, variables, slices and tuples put on the stack, and the position after."""
    stack: list[Any] = []
    while not (x := instructions[at]).is_target:
        if x.op == "LOAD_CONST" or _name(x, "LOAD"):
            stack.append(_name(x, "LOAD") or x.value)
        elif x.op in ("BUILD_SLICE", "BUILD_TUPLE") and 0 < x.value <= len(stack):
            parts = stack[-x.value :]
            stack[-x.value :] = [slice(*parts) if x.op == "BUILD_SLICE" else tuple(parts)]
        else:
            break
        at += 1
    return stack, at


def _next_step(instructions: list[PythonInstruction], at: int) -> tuple[PathStep, int, Use] | None:
    """With the position of the instruction after it."""
    first, second, *_ = ahead = instructions[at : at + 4]
    ops = [x.op for x in ahead]
    if first.is_target:
        return None
    if (first.op, first.value, second.op) == ("LOAD_ATTR", "get", "LOAD_CONST"):
        count = 1 if ops[2] == "CALL" else 2 if ops[2:] == ["LOAD_CONST", "CALL"] else 0
        if count and ahead[count + 1].value == count:
            return PathStep(False, second.value), at + count + 2, Use.ANY
    if first.op in ("LOAD_ATTR", "STORE_ATTR"):
        use = Use.ANY if first.op == "LOAD_ATTR" else Use.STORE
        return PathStep(True, first.value), at + 1, use
    if ops[:2] == ["COPY", "LOAD_ATTR"] and first.value == 1:
        return PathStep(True, second.value), at + 2, Use.UPDATE
    keys, at = _index(instructions, at)
    ops = [x.op for x in instructions[at : at + 3]]
    if len(keys) == 1 and not instructions[at].is_target:
        step = PathStep(False, keys[0])
        if ops[0] in ("BINARY_SUBSCR", "STORE_SUBSCR"):
            return step, at + 1, Use.ANY if ops[0] == "BINARY_SUBSCR" else Use.STORE
        if ops == ["COPY", "COPY", "BINARY_SUBSCR"]:
            return step, at + 3, Use.UPDATE
    return None


def _start(root: Name | None, x: PythonInstruction, *names: str) -> Access:
    return Access(root, x.offsets[0], x.lines.start, [PathStep(True, y) for y in names], [x])


def _path(root: Name, instructions: list[PythonInstruction], at: int) -> tuple[Access, int]:
    """With the position of the instruction after it."""
    access, at = _start(root, load := instructions[at]), at + 1
    if instructions[at - 2].op == "STORE_FAST" and instructions[at - 2].offsets == load.offsets:
        # It is fused with a store, which has not happened when the instruction is reported.
        access.offset, access.loads = instructions[at].offsets[0], [load._replace(offsets=())]
    if root == ("global", "globals") and instructions[at][:2] == ("CALL", 0):
        access.root, at = Name("globals", "globals()"), at + 1
    while access.use is Use.ANY and (found := _next_step(instructions, at)):
        step, at, access.use = found
        access.steps.append(step)
        access.loads.append(instructions[at - 1])
    if access.use is Use.ANY:
        uses = {"STORE_FAST": Use.ALIAS, "GET_ITER": Use.ITERATE, "UNPACK_SEQUENCE": Use.ITERATE}
        access.use = uses.get(instructions[at].op, Use.ANY)
    return access, at


def _consume(x: PythonInstruction, operands: list[Access | PythonInstruction]) -> None:
    """Tells the `operands` of `x` what becomes of them."""
    paths = [y for y in operands if isinstance(y, Access)]
    constants = [y.value for y in operands if type(y) is PythonInstruction and y.op == "LOAD_CONST"]
    if x.op in ("BINARY_OP", "COMPARE_OP"):
        for path in (y for y in paths if y.use is Use.ANY):
            path.use = Use.OPERAND
    elif x.op == "IS_OP" and paths and not constants:
        paths[0].identities.append(paths)
    elif x.op == "CALL" and len(operands) == x.taken and paths[:1] == operands[:1]:
        callee, *arguments = paths
        callee.arguments = x.value - constants.count(None)
        for argument in arguments:
            argument.callee = callee
        match operands:
            case [
                Access(root=("global", "getattr" | "hasattr"), steps=[]),
                Access(use=Use.ANY) as owner,
                PythonInstruction("LOAD_CONST", str(name)),
                *_,
            ]:
                owner.steps.append(PathStep(True, name))
                callee.steps.append(PathStep(True, "__call__"))  # so that it does not reflect


@lru_cache(maxsize=4096)
def accesses(code: CodeType) -> dict[int, list[Access]]:
    """By the offset at which each begins."""
    instructions, at = _instructions(code), 0
    found: list[Access] = []
    stack: list[Access | PythonInstruction] = []  # what made each value on top, where that is known
    while (x := instructions[at]).op != "END":
        if x.is_target:
            stack = []
        if root := _name(x, "LOAD"):
            access, at = _path(root, instructions, at)
            found.append(access)
            stack = [] if access.use in (Use.STORE, Use.UPDATE) else [*stack, access]
            continue
        before = instructions[at - 1]
        if root := _name(x, "STORE"):
            found.append(access := _start(root, x))
            access.use, access.is_idle = Use.STORE, before.op != "COPY"
        elif x.op == "IMPORT_FROM":
            module = next(y.value for y in instructions[at::-1] if y.op == "IMPORT_NAME")
            found.append(access := _start(Name("module", module), x, x.value))
            access.loads.append(x)
        elif x.op in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            found.append(access := _start(None, x, x.value))
            access.use = Use.UPDATE if before.op == "COPY" else Use.ANY
        elif x.op == "MATCH_CLASS":
            found.append(_start(None, x, "__match_args__", *before.value))
        kept = -1 if x.taken is None else len(stack) - x.taken
        if x.op == "IS_OP" and kept < 0 and before.op != "LOAD_CONST":  # any path may be the first
            for access in (y for y in found if y.root and y.line in x.lines):
                access.identities.append([access])
        if x.taken:
            _consume(x, stack[max(kept, 0) :])
        stack = [] if x.taken is None else [*stack[: max(kept, 0)], x]
        at += 1
    _mark_lines(found, {x.lines.start for x in instructions if x.op == "POP_TOP"})
    lines = {x.line for x in found if _reflects(x)}
    calls = [x.lines for x in instructions if x.op == "CALL" and not lines.isdisjoint(x.lines)]
    lines.update(*calls)
    by_offset = defaultdict(list)
    for access in found:
        access.is_reflected = access.line in lines
        by_offset[access.offset].append(access)
    return dict(by_offset)


def _reflects(x: Access) -> bool:
    return not _REFLECTS.isdisjoint(map(str, [x.name, *(step.key for step in x.steps)]))


def _mark_lines(found: list[Access], discarding: set[int]) -> None:
    """Tells each access what its line does. `discarding` are the lines that drop their value."""
    by_line = defaultdict(list)
    for access in found:
        by_line[access.line].append(access)
    for line, alike in by_line.items():
        first, identities = alike[0], [y for x in alike for y in x.identities]
        first.is_dropped = line in discarding and first.callee is None
        verb = first.name if line in discarding and isinstance(first.name, str) else None
        stores = [x for x in alike if x.use is Use.STORE and (x.steps or x.is_idle)]
        targets = [(x.root, x.steps) for x in stores] if len(stores) == 1 else []
        if verb in _COLLECTS:
            targets += [(first.root, first.steps), (first.root, first.steps[:-1])]
        for x in alike:
            is_local = not x.steps and x.root is not None and x.root.scope == "local"
            is_own = (x.root, x.steps) in targets and (not is_local or verb in _COLLECTS)
            x.is_idle = is_own or x.use is Use.UPDATE or verb in _REPORTS
            x.identities = identities
