"""`explain`: the kernels that gave an array its value, and why they ran where they did."""

from typing import Any

from pumice.array.core.conversion import to_array
from pumice.array.lazy import execution
from pumice.array.lazy.compiling import executor_of
from pumice.core.text import printable
from pumice.execution.executor.report import Operation
from pumice.runtime.arrays import DeviceArray

_MOST_NAMED = 24


class Explanation(str):
    """Text for people, whose form may change, with its facts as attributes."""

    device: str
    reason: str
    kernels: tuple[str, ...]
    """The kind of each, in order. A call of NumPy is "numpy"."""

    def __repr__(self) -> str:
        return str(self)


def _line(number: int, operation: Operation) -> str:
    fused = list(operation.fused[:_MOST_NAMED])
    if left := len(operation.fused) - len(fused):
        fused.append(f"and {left} more")
    work = f": {', '.join(fused)}" * bool(fused)
    results = f" -> {', '.join(operation.results)}" * bool(operation.results)
    return f"  {number}. {operation.kernel}{work}{results}"


def explain(x: Any, /) -> Explanation:
    """It computes `x` if that is still to do. What was computed with `x` shows too."""
    node = to_array(x).node
    data, run = execution.data_of(node), node.ran
    operations: tuple[Operation, ...] = ()
    notes: tuple[str, ...] = ()
    if run is None:
        device = data.device if isinstance(data, DeviceArray) else "cpu"
        reason = "it was given there, and needed no work"
    else:
        device, reason, notes = run.choice.device.id, run.choice.reason, run.notes
        if run.bound is not None:
            operations = (
                executor_of(run.choice.device, run.choice.compiles).report(run.bound).operations
            )
    lines = [f"{node.dtype}{list(node.shape)} on {device}: {reason}"]
    lines += [f"  before that, on the host: {note}" for note in notes]
    lines += [_line(*pair) for pair in enumerate(operations, 1)]
    text = Explanation("\n".join(map(printable, lines)))
    text.device, text.reason, text.kernels = device, reason, tuple(x.kernel for x in operations)
    return text
