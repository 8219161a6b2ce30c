"""The vjps of cumulative products and log-sum-exps. They and their own vjps are right at zeros."""

import math

from pumice import ops
from pumice.core.dtypes import INT32
from pumice.graph.value import Value
from pumice.ops.arithmetic import chain, equal, log, where
from pumice.ops.complex.vjps import closed_form
from pumice.ops.overlaps import pad_axis
from pumice.ops.scan import scan
from pumice.ops.shaping import flip


def _delayed(x: Value, axis: int, steps: int = 1) -> Value:
    return pad_axis(x, axis, steps, -steps)


def _carried(terms: Value, factors: Value, axis: int) -> Value:
    """`s[i] = terms[i] + factors[i] * s[i - 1]`. Each step doubles the runs that it has joined."""
    reach = 1
    while reach < terms.shape[axis]:
        terms += chain(factors, _delayed(terms, axis, reach))
        factors, reach = chain(factors, _delayed(factors, axis, reach)), 2 * reach
    return terms


def _product_vjp(h: Value, _: Value, g: Value, x: Value, axis: int) -> list[Value]:
    """Without the divisions of the first derivative, which are quicker but hide the zeros."""
    following = _delayed(flip(x, axis), axis)

    def carried_back(terms: Value) -> Value:
        return flip(_carried(flip(terms, axis), following, axis), axis)

    before, after = scan("multiply", x, axis, exclusive=True), carried_back(g)
    of_g = _carried(h * before, x, axis)
    of_before = carried_back(pad_axis(h * after, axis, -1, 1))
    return [of_g, _delayed(of_g, axis) * after + before * of_before]


@closed_form(_product_vjp)
def of_running_product(g: Value, x: Value, axis: int) -> Value:
    def from_here_on(factors: Value) -> Value:
        return scan("add", g * scan("multiply", factors, axis), axis, reverse=True)

    is_first_zero = equal(x, 0) & equal(scan("add", ops.cast(equal(x, 0), INT32), axis), 1)
    past_zero = from_here_on(where(is_first_zero, 1, x))
    return where(is_first_zero, past_zero, chain(from_here_on(x), 1 / x))


def _log_sum_vjp(h: Value, found: Value, g: Value, x: Value, y: Value, axis: int) -> list[Value]:
    of_g = flip(of_running_log_sum(flip(h, axis), flip(-y, axis), flip(-x, axis), axis), axis)
    return [of_g, chain(h, found), -chain(g, of_g)]


@closed_form(_log_sum_vjp)
def of_running_log_sum(g: Value, x: Value, y: Value, axis: int) -> Value:
    """At `i`, the sum of `g[j] * exp(x[i] - y[j])` from `j = i` on."""
    logs = (where(part > 0, log(part) - y, -math.inf) for part in (g, -g))
    gains, losses = (ops.exp(scan("logaddexp", part, axis, reverse=True) + x) for part in logs)
    return where(equal(x, -math.inf), 0, gains - losses)
