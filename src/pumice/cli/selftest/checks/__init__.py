"""The checks. Each computes on a device through public names, and compares with NumPy."""

from pumice.cli.selftest.checks import matmul, numbers, pitfalls, rates, templates
from pumice.cli.selftest.checks.common import Check


def catalogue() -> list[Check]:
    """What most programs need comes first, since a slow machine may not reach the end."""
    basic = (*templates.BASIC, *matmul.BASIC, *pitfalls.BASIC, *numbers.BASIC)
    return [*basic, rates.CHECK, *matmul.FURTHER, *templates.FURTHER, *numbers.FURTHER]
