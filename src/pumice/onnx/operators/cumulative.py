"""Cumulative sums, products and log-sum-exps."""

from collections.abc import Callable

from pumice.graph.host import host_number
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.scan import scan


def _handler(function: str) -> Callable[..., Value]:
    def cumulate(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = int(host_number(axis))
        return scan(function, x, along, exclusive=bool(exclusive), reverse=bool(reverse))

    return cumulate


operator("CumSum")(_handler("add"))
operator("CumProd")(_handler("multiply"))


@operator("LogCumSumExp")
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return scan("logaddexp", x, axis)
