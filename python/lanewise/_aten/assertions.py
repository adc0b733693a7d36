"""A model's run-time assertions, which become guards."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lanewise._aten import expressions
from lanewise._aten.nodes import asserts_numbers, asserts_tensor, example
from lanewise._aten.registry import operator_name
from lanewise._aten.short_slices import too_small
from lanewise._aten.symbols import expression_of
from lanewise._compat import ValueRanges, bound_sympy, int_oo
from lanewise._graph import Size, Value

if TYPE_CHECKING:
    from lanewise._aten.translator import Translator

UNWORDED = "a condition is false"
_CONSTRAINTS = ("aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
_TORCHS_PREFIX = "Runtime assertion failed for expression "
# The sign of left - right where an inequality holds, and how far from zero that must be.
_INEQUALITIES = {
    "LessThan": (-1, 0),
    "StrictLessThan": (-1, 1),
    "GreaterThan": (1, 0),
    "StrictGreaterThan": (1, 1),
}


def require(t: Translator, node: fx.Node) -> None:
    """Adds the guard for an assertion, if it needs one."""
    if asserts_numbers(node) and not (is_inferred(node) or _wants_two_boxes(node)):
        condition, wording = condition_of(node, lambda argument: _as_written(t, argument))
        t.symbols.require(condition, failure(t.name, wording))
    elif asserts_tensor(node):
        wording = str(node.args[1]) if len(node.args) > 1 else UNWORDED
        t.require_all(t.operand(node.args[0]), failure(t.name, wording))


def require_rounding(t: Translator, node: fx.Node) -> None:
    """Has a size round as the model wrote it. Torch's expression may have its floats regrouped."""
    number = example(node)
    if isinstance(number, torch.SymInt) and (expressions.function_of(node) or "").endswith("ToInt"):
        size = t.symbols.find(_as_written(t, node))
        if size is not None:
            t.symbols.equate(number.node.expr, size, too_small(t, f"is {number}"))


def _as_written(t: Translator, argument: object) -> sympy.Expr:
    def leaf(node: fx.Node) -> sympy.Expr | None:
        if not isinstance(value := t.values.get(node), Value):
            return expression_of(example(node)) if isinstance(value, Size) else None
        symbol = sympy.Dummy()
        t.symbols.data[symbol] = value
        return symbol

    return expressions.of_node(argument, leaf)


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


def is_inferred(node: fx.Node) -> bool:
    """Whether torch drew this bound on data from another assertion, and from the sizes' ranges.

    From position + n <= 8 it draws position <= 6, which is wrong for an n of 1.
    """
    if (slack := _slack(node)) is None or len(slack.node.expr.free_symbols) != 1:
        return False
    traced = ValueRanges(2, int_oo)  # a program from a file has the declared ranges instead
    for other in map(_slack, filter(asserts_numbers, node.graph.nodes)):
        rest = sympy.S.Zero if other is None else other.node.expr - slack.node.expr
        if rest.free_symbols and not free_unbacked_symbols(rest):
            ranges = {s: slack.node.shape_env.bound_sympy(s) & traced for s in rest.free_symbols}
            if bound_sympy(rest, ranges).upper == 0:
                return True
    return False


def _wants_two_boxes(assertion: fx.Node) -> bool:
    """torchvision tells torch that NMS keeps at least two boxes, which is not so."""
    test: Any = assertion.args[0]
    if not isinstance(test, fx.Node) or expressions.function_of(test) != "GreaterThan":
        return False
    sources = [source for size in test.all_input_nodes for source in size.all_input_nodes]
    is_nms = [operator_name(source.target) for source in sources] == ["torchvision.nms"]
    return is_nms and bool(test.args[1] == 2)


def _slack(assertion: fx.Node) -> Any:
    """For an inequality on whole numbers from data, the number that must not be negative."""
    test = assertion.args[0]
    if (
        not isinstance(test, fx.Node)
        or (name := expressions.function_of(test)) not in _INEQUALITIES
    ):
        return None
    sides: Any = fx.node.map_arg(test.args, example)
    if not all(isinstance(side, int | torch.SymInt) for side in sides):
        return None
    sign, margin = _INEQUALITIES[name]
    slack = sign * (sides[0] - sides[1]) - margin
    return slack if free_unbacked_symbols(slack) else None


def failure(name: str, wording: str) -> str:
    return (
        f'{name[-100:]}: the inputs break the model\'s assertion "{wording[:250]}". '
        "Pass inputs that meet it, or change the model and export again"
    )
