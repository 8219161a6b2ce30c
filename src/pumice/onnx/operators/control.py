"""Control flow."""

from pumice.graph.host import host_number
from pumice.onnx.containers import Subgraph
from pumice.onnx.registry import operator
from pumice.ops import Value


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    """The branch is chosen while tracing, and guards the trace."""
    return then_branch() if host_number(condition) else else_branch()
