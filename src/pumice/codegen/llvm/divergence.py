"""Finds what may differ between the threads of a workgroup."""

from pumice.ir.kernel import Block, Instruction, Kernel, Op


def divergent(kernel: Kernel) -> set[Instruction]:
    """The values, the local arrays, and the loops that threads may leave at different times."""
    found = set[Instruction]()

    def visit(block: Block, owner: Instruction | None, is_masked: bool) -> None:
        for instruction in block:
            op, operands = instruction.op, instruction.operands
            differs = not found.isdisjoint(operands[1:] if op is Op.SHUFFLE else operands)
            if (
                differs
                or op in (Op.ATOMIC, Op.DOT, Op.SHUFFLE_XOR)
                or (op is Op.THREAD and kernel.threads > 1)
            ):
                found.add(instruction)
            if op is Op.STORE and operands[0].op is Op.LOCAL and (differs or is_masked):
                found.add(operands[0])
            if op is Op.BREAK and differs and owner:
                found.add(owner)
            for inner in instruction.blocks:
                visit(inner, instruction, is_masked or instruction in found)

    count = -1
    while count < len(found):
        count = len(found)
        visit(kernel.body, None, False)
    return found
