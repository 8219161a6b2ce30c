"""What the emitters of text share: names, indentation, and the walk over a kernel's blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

from pumice.core.pacing import give_way
from pumice.ir.kernel import Block, Instruction, Kernel, Op
from pumice.ir.types import VectorType

SIGNS = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "/",
    Op.REMAINDER: "%",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHIFT_LEFT: "<<",
    Op.SHIFT_RIGHT: ">>",
    Op.EQUAL: "==",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
}


class Writer:
    """Nothing of a user's reaches the text: every name in it is made here."""

    FOREVER: str

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.lines, self._depth, self._count = kernel, list[str](), 1, 0
        self.lanes: dict[Instruction, list[str]] = {}
        """The name of each value, or of each lane of a vector."""

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def name(self, instruction: Instruction) -> str:
        (name,) = self.lanes[instruction]
        return name

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def block(self, block: Block) -> None:
        for instruction in block:
            give_way()
            operands = instruction.operands
            match instruction.op:
                case Op.IF:
                    self.branch(instruction)
                case Op.FOR:
                    self.count(instruction)
                case Op.LOOP:
                    with self.braces(self.FOREVER):
                        self.block(instruction.blocks[0])
                case Op.BREAK:
                    self.line(f"if ({self.name(operands[0])}) {{ break; }}")
                case Op.PACK if isinstance(instruction.type, VectorType):
                    self.lanes[instruction] = [self.name(lane) for lane in operands]
                case Op.EXTRACT if isinstance(operands[0].type, VectorType):
                    self.lanes[instruction] = [self.lanes[operands[0]][instruction.attribute]]
                case _:
                    self.lanes[instruction] = self.instruction(instruction)

    def branch(self, branch: Instruction) -> None:
        yes, no = branch.blocks
        with self.braces(f"if ({self.name(branch.operands[0])})"):
            self.block(yes)
        if no:
            with self.braces("else"):
                self.block(no)

    def count(self, loop: Instruction) -> None:
        raise NotImplementedError

    def instruction(self, instruction: Instruction) -> list[str]:
        """Write it, and return the names of its lanes."""
        raise NotImplementedError
