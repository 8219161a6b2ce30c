"""Control flow."""

from collections.abc import Callable

from pumice.graph.evaluation import host_number
from pumice.onnx.registry import operator
from pumice.ops import Value

Branch = Callable[[], list[Value]]


@operator("If")
def if_(condition: Value, *, then_branch: Branch, else_branch: Branch) -> list[Value]:
    """The branch is chosen while tracing, and guards the trace."""
    return then_branch() if host_number(condition) else else_branch()
