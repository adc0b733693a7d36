"""Torch's functions of numbers, in the library's operations on sizes.

An operand may be one of the library's reals. A truth is 1 or 0.
"""

import functools
import math
from collections.abc import Callable

import sympy

from lanewise._graph import Dim, Graph

_Function = Callable[..., Dim]
MOST_FACTORS = 60  # of a power that is multiplied out, and so stays whole
_GIVE_REALS = {"Float", "ToFloat", "IntTrueDiv", "FloatTrueDiv", "FloatPow", "TruncToFloat"}


def is_real(expression: sympy.Expr) -> bool:
    name = type(expression).__name__
    if name in _GIVE_REALS or name.startswith("OpaqueUnaryFn_"):
        return True
    if name == "Pow" and not (
        expression.args[1].is_Integer and 0 < expression.args[1] <= MOST_FACTORS
    ):
        return True
    return not name.endswith("ToInt") and any(map(is_real, expression.args))


def real(g: Graph, number: float) -> Dim:
    fraction, exponent = math.frexp(number)
    return g.size("ldexp", int(math.ldexp(fraction, 53)), exponent - 53)


def _negative(g: Graph, x: Dim) -> Dim:
    return g.size("sub", 0, x)


def _floor(g: Graph, x: Dim) -> Dim:
    return g.size("floor", x, 0)


def _ceil(g: Graph, x: Dim) -> Dim:
    return -_floor(g, _negative(g, x))


def towards_zero(g: Graph, floor: Dim, ceil: Dim) -> Dim:
    return g.size("max", floor, 0) + g.size("min", ceil, 0)


def _trunc(g: Graph, x: Dim) -> Dim:
    return towards_zero(g, _floor(g, x), _ceil(g, x))


def _differ(g: Graph, a: Dim, b: Dim) -> Dim:
    return g.size("less", a, b) + g.size("less", b, a)


def _folding(op: str) -> _Function:
    return lambda g, *terms: functools.reduce(functools.partial(g.size, op), terms)


# By the name of the sympy function.
FUNCTIONS: dict[str, _Function] = {
    "Add": _folding("add"),
    "Sub": _folding("sub"),
    "Mul": _folding("mul"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _folding("div")),
    **dict.fromkeys(("Mod", "PythonMod"), _folding("mod")),
    **dict.fromkeys(("Min", "And"), _folding("min")),
    **dict.fromkeys(("Max", "Or"), _folding("max")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), _folding("true_div")),
    **dict.fromkeys(("Pow", "FloatPow"), _folding("pow")),
    "PowByNatural": lambda g, a, b: g.size("round", g.size("pow", a, b), 0),
    "OpaqueUnaryFn_sqrt": lambda g, x: g.size("pow", x, real(g, 0.5)),
    "BitwiseFn_bitwise_and": _folding("and"),
    "BitwiseFn_bitwise_or": lambda g, a, b: a + b - g.size("and", a, b),
    "BitwiseFn_bitwise_xor": lambda g, a, b: a + b - 2 * g.size("and", a, b),
    "Neg": _negative,
    "Abs": lambda g, x: g.size("max", x, _negative(g, x)),
    "ToFloat": lambda g, x: g.size("ldexp", x, 0),
    "FloorToInt": _floor,
    "CeilToInt": _ceil,
    "TruncToInt": _trunc,
    "TruncToFloat": lambda g, x: g.size("ldexp", _trunc(g, x), 0),
    "RoundToInt": lambda g, x: g.size("round", x, 0),
    "StrictLessThan": lambda g, a, b: g.size("less", a, b),
    "StrictGreaterThan": lambda g, a, b: g.size("less", b, a),
    "LessThan": lambda g, a, b: 1 - g.size("less", b, a),
    "GreaterThan": lambda g, a, b: 1 - g.size("less", a, b),
    "Unequality": _differ,
    "Equality": lambda g, a, b: 1 - _differ(g, a, b),
    "Not": lambda g, x: 1 - x,
    "Where": lambda g, truth, a, b: truth * a + (1 - truth) * b,
}
