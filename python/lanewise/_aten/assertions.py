"""A model's run-time assertions, which become guards."""

from collections.abc import Callable
from typing import Any

import sympy
from torch import fx

from lanewise._aten import expressions
from lanewise._aten.registry import operator_name

_CONSTRAINTS = ("aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
_TORCHS_PREFIX = "Runtime assertion failed for expression "


def condition_of(node: fx.Node, follow: Callable[[object], sympy.Expr]) -> tuple[sympy.Expr, str]:
    """What an assertion about numbers asserts, and its wording. `follow` reads an argument."""
    subject = follow(node.args[0])
    if (name := operator_name(node.target)) not in _CONSTRAINTS:
        return subject, str(node.args[1]).removeprefix(_TORCHS_PREFIX).partition(" on node '")[0]
    low: Any = node.kwargs.get("min")
    high: Any = node.kwargs.get("max")
    low = 0 if low is None and name.endswith("for_size") else low
    bounds = [(a, b) for a, b in ((low, subject), (subject, high)) if None not in (a, b)]
    tests = [expressions.call("LessThan", a, b) for a, b in bounds]
    return expressions.call("And", 1, *tests), f"{node.args[0]} is from {low} to {high}"


def failure(name: str, wording: str) -> str:
    return (
        f"the inputs break the model's assertion '{name[-100:]}': {wording[:250]}. "
        "Pass inputs that meet it, or change the model and export again"
    )
