"""Finds the access paths in a function's bytecode, such as `config.rates["dt"]`."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_SCOPES = {"GLOBAL": "global", "DEREF": "cell", "FAST": "local"}
_SKIPPED = {"EXTENDED_ARG", "PRECALL", "KW_NAMES", "PUSH_NULL", "NOP", "NOT_TAKEN"}
_ALIASES = {
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
}
_REPORTS = {"print", "next", "debug", "info", "warn", "warning"}
_REFLECTS = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "copy", "deepcopy", "format"}
_BY_NAME = ["CALL", "LOAD_CONST", "BINARY_SUBSCR"]
_PURE = ("BINARY_", "UNARY_", "BUILD_", "COMPARE_OP")
_COLLECTS = {"append", "appendleft", "add", "extend", "insert", "update"}


class Name(NamedTuple):
    scope: str
    name: str


class PathStep(NamedTuple):
    is_attribute: bool
    key: Any
    """An attribute's name, a constant index, or the `Name` of the variable that holds the index."""


class Use(Enum):
    ANY = auto()
    ALIAS = auto()
    """Assigned to a local variable, whose own paths tell what is read."""
    ITERATE = auto()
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
    last: int = 0
    """The offset of the instruction that loads its value."""
    use: Use = Use.ANY
    callee: "Access | None" = None
    """What it is an argument of."""
    is_idle: bool = False
    """Whether its value is only counted up, collected or printed."""
    is_reflected: bool = False
    """Whether its line may read attributes without naming them, as `getattr` does."""


class _Instruction(NamedTuple):
    op: str
    value: Any
    offset: int
    line: int
    is_target: bool
    taken: int | None = None
    """How many operands it replaces with its one result, if that is known."""


def _taken(op: str, x: dis.Instruction) -> int | None:
    if op.startswith(_PURE):
        return 1 - dis.stack_effect(x.opcode, x.arg)
    return x.argval + 1 if op == "CALL" else {"LOAD_CONST": 0, "LOAD_ATTR": 1}.get(op)


def _instructions(code: CodeType) -> list[_Instruction]:
    """Spelled alike for all versions of Python."""
    found, first = list[_Instruction](), None
    for x in dis.get_instructions(code):
        first = first or x  # a trace function sees an instruction at its first prefix
        if x.opname == "EXTENDED_ARG":
            continue
        op = x.opname.replace("_BORROW", "")
        op = "BINARY_SUBSCR" if (op, x.argrepr) == ("BINARY_OP", "[]") else _ALIASES.get(op, op)
        parts = [(op, x.argval)]
        if op == "LOAD_FAST_LOAD_FAST":
            parts = [("LOAD_FAST", name) for name in x.argval]
        line = (x.positions and x.positions.lineno) or 0
        if op not in _SKIPPED:
            rest = first.offset, line, first.is_jump_target, _taken(op, x)
            found += [_Instruction(name, value, *rest) for name, value in parts]
        first = None
    return [*found, *[_Instruction("END", None, -1, 0, True)] * 4]


def _name(x: _Instruction, verb: str) -> Name | None:
    action, _, scope = x.op.partition("_")
    return Name(_SCOPES[scope], x.value) if action == verb and scope in _SCOPES else None


def _next_step(ahead: list[_Instruction]) -> tuple[PathStep, int, Use] | None:
    """With the number of instructions that it takes."""
    first, second = ahead[:2]
    ops = [x.op for x in ahead]
    if first.is_target:
        return None
    if (first.op, first.value, second.op) == ("LOAD_ATTR", "get", "LOAD_CONST"):
        count = 1 if ops[2] == "CALL" else 2 if ops[2:] == ["LOAD_CONST", "CALL"] else 0
        if count and ahead[count + 1].value == count:
            return PathStep(False, second.value), count + 2, Use.ANY
    if first.op in ("LOAD_ATTR", "STORE_ATTR"):
        return PathStep(True, first.value), 1, Use.ANY if first.op == "LOAD_ATTR" else Use.STORE
    if ops[:2] == ["COPY", "LOAD_ATTR"]:
        return PathStep(True, second.value), 2, Use.UPDATE
    if not second.is_target and (first.op == "LOAD_CONST" or _name(first, "LOAD")):
        step = PathStep(False, _name(first, "LOAD") or first.value)
        if second.op in ("BINARY_SUBSCR", "STORE_SUBSCR"):
            return step, 2, Use.ANY if second.op == "BINARY_SUBSCR" else Use.STORE
        if ops[1:] == ["COPY", "COPY", "BINARY_SUBSCR"]:
            return step, 4, Use.UPDATE
    return None


def _path(root: Name, instructions: list[_Instruction], at: int) -> tuple[Access, int]:
    """With the position of the instruction after it."""
    access, at = Access(root, instructions[at].offset, instructions[at].line), at + 1
    ahead = instructions[at : at + 3]
    if root == ("global", "globals") and [x.op for x in ahead] == _BY_NAME:
        access.root, at = Name("global", ahead[1].value), at + 3
    while access.use is Use.ANY and (found := _next_step(instructions[at : at + 4])):
        step, count, access.use = found
        access.steps.append(step)
        at += count
    access.last = instructions[at - 1].offset
    if access.use is Use.ANY:
        uses = {"STORE_FAST": Use.ALIAS, "GET_ITER": Use.ITERATE, "UNPACK_SEQUENCE": Use.ITERATE}
        access.use = uses.get(instructions[at].op, Use.ANY)
    return access, at


@lru_cache(maxsize=4096)
def accesses(code: CodeType) -> dict[int, list[Access]]:
    """By the offset at which each begins."""
    instructions, at = _instructions(code), 0
    found: list[Access] = []
    operands: list[Access | None] = []  # the top of the stack, as far as it is known
    while (x := instructions[at]).op != "END":
        if x.is_target:
            operands = []
        if root := _name(x, "LOAD"):
            access, at = _path(root, instructions, at)
            found.append(access)
            operands.append(access)
            continue
        if root := _name(x, "STORE"):
            is_expression = instructions[at - 1].op == "COPY"
            found.append(Access(root, x.offset, x.line, use=Use.STORE, is_idle=not is_expression))
        elif x.op == "IMPORT_FROM":
            module = next(y.value for y in instructions[at::-1] if y.op == "IMPORT_NAME")
            steps = [PathStep(True, x.value)]
            found.append(Access(Name("module", module), x.offset, x.line, steps, x.offset))
        elif x.op == "LOAD_ATTR":
            found.append(Access(None, x.offset, x.line, [PathStep(True, x.value)]))
        if x.op == "CALL" and 0 < x.value < len(operands):
            for argument in filter(None, operands[-x.value :]):
                argument.callee = operands[-x.value - 1]
        kept = -1 if x.taken is None else len(operands) - x.taken
        operands = [*operands[:kept], None] if kept >= 0 else []
        at += 1
    _mark_idle(found, {x.line for x in instructions if x.op == "POP_TOP"})
    by_offset = defaultdict(list)
    reflecting = {x.line for x in instructions if "LOAD_" in x.op and str(x.value) in _REFLECTS}
    for access in found:
        access.is_reflected = access.line in reflecting
        by_offset[access.offset].append(access)
    return dict(by_offset)


def _mark_idle(found: list[Access], discarding: set[int]) -> None:
    """`discarding` are the lines of statements whose value is dropped."""
    by_line = defaultdict(list)
    for access in found:
        by_line[access.line].append(access)
    for line, alike in by_line.items():
        first = alike[0]
        verb = first.steps[-1].key if first.steps else first.root and first.root.name
        verb = verb if line in discarding and isinstance(verb, str) else None
        stores = [x for x in alike if x.use is Use.STORE and (x.steps or x.is_idle)]
        targets = [(x.root, x.steps) for x in stores] if len(stores) == 1 else []
        if verb in _COLLECTS:
            targets += [(first.root, first.steps), (first.root, first.steps[:-1])]
        for x in alike:
            is_local = not x.steps and x.root is not None and x.root.scope == "local"
            is_own = (x.root, x.steps) in targets and (not is_local or verb in _COLLECTS)
            x.is_idle = is_own or x.use is Use.UPDATE or verb in _REPORTS
