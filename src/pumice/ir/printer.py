"""A kernel as text."""

from collections.abc import Iterator

from pumice.ir.kernel import Block, Instruction, Kernel, walk


def format_kernel(kernel: Kernel) -> str:
    names = {instruction: f"%{i}" for i, instruction in enumerate(walk(kernel.body))}
    lines = _lines(kernel.body, names, "  ")
    return "\n".join([f"kernel {kernel.name}, {kernel.threads} threads", *lines])


def format_instruction(instruction: Instruction, names: dict[Instruction, str]) -> str:
    words = [instruction.op.name.lower(), *(names.get(i, "%?") for i in instruction.operands)]
    if instruction.attribute is not None:
        words.append(f"[{instruction.attribute}]")
    if instruction.type is not None:
        words.insert(0, f"{names[instruction]}: {instruction.type} =")
    return " ".join(words)


def _lines(block: Block, names: dict[Instruction, str], indent: str) -> Iterator[str]:
    for instruction in block:
        yield indent + format_instruction(instruction, names)
        for position, inner in enumerate(instruction.blocks):
            if position and inner:
                yield f"{indent}else"
            yield from _lines(inner, names, indent + "  ")
