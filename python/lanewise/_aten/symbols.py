"""Turns torch's symbolic numbers into sizes, or into tensors of rank 0 if they are more."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lanewise._aten import sizes
from lanewise._aten.registry import Unsupported
from lanewise._compat import int_oo
from lanewise._graph import Dim, DType, Graph, Number, Size, Value
from lanewise._library import MAX_SIZE

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

# The library's functions of tensors, by the name of the sympy function.
_BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "FloorDiv": "div_floor",
    "CleanDiv": "div_floor",
    "Mod": "remainder",
    "PythonMod": "remainder",
    "Min": "min",
    "Max": "max",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "Pow": "pow",
    "FloatPow": "pow",
    "PowByNatural": "pow",
    "And": "and",
    "Or": "or",
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "StrictGreaterThan": "gt",
    "GreaterThan": "ge",
}
_ROUNDINGS = {"FloorToInt": "floor", "CeilToInt": "ceil", "TruncToInt": "trunc"}
_UNARY = {**_ROUNDINGS, "RoundToInt": "round", "TruncToFloat": "trunc", "Abs": "abs", "Neg": "neg"}
# A guard's relation, whether the operands change places, and what is added to the first.
_RELATIONS = {
    "Equality": ("eq", False, 0),
    "Unequality": ("ne", False, 0),
    "LessThan": ("le", False, 0),
    "StrictLessThan": ("le", False, 1),
    "GreaterThan": ("le", True, 0),
    "StrictGreaterThan": ("le", True, 1),
}


def is_data(number: object) -> bool:
    """Whether torch's number depends on a tensor's contents."""
    return isinstance(number, Symbolic) and bool(free_unbacked_symbols(number))


def expression_of(size: int | torch.SymInt | sympy.Expr) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)


def bounds(size: torch.SymInt) -> tuple[int, int]:
    """The least and greatest value that torch allows, as far as a size can go."""
    node: Any = size.node
    found = node.shape_env.bound_sympy(node.expr)
    low = -MAX_SIZE if found.lower == -int_oo else max(int(found.lower), -MAX_SIZE)
    return low, MAX_SIZE if found.upper == int_oo else min(int(found.upper), MAX_SIZE)


class Symbols:
    """What each expression stands for in one graph. The same expression gives the same size."""

    def __init__(self, graph: Graph, least: Mapping[sympy.Symbol, int] | None = None) -> None:
        """`least` replaces torch's bounds, since it traces a size as if it were at least 2."""
        self._graph = graph
        self._least = least or {}
        self.sizes: dict[sympy.Expr, Dim] = {}
        self.data: dict[sympy.Symbol, Value] = {}  # numbers that were read from tensors

    def number(self, number: Symbolic) -> Number | Size | Value:
        expression = number.node.expr
        if isinstance(number, torch.SymInt) and (size := self.find(expression)) is not None:
            return size
        if expression.is_Float:
            return float(expression)
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        return self._value(expression)

    def dim(self, dim: int | torch.SymInt | sympy.Expr) -> Dim:
        if isinstance(dim, int):
            return dim
        if (size := self._settle(expression_of(dim))) is None:
            raise self.obstacle(expression_of(dim))
        return size

    def _settle(self, expression: sympy.Expr) -> Dim | None:
        """As `find`, but makes sizes of the numbers from data that it needs, which costs a plan."""
        if (size := self.find(expression)) is not None:
            return size
        unbacked = sorted(free_unbacked_symbols(expression), key=str)
        for part in (*unbacked, expression):
            if part in self.data and self.data[part].dtype == DType.I64 and self.find(part) is None:
                self.sizes[part] = self._graph.data_size(self.data[part], -MAX_SIZE)
        is_read = unbacked and all(part in self.data or part in self.sizes for part in unbacked)
        if is_read and self.find(expression) is None:  # such as int(x.item() / 2)
            self.sizes[expression] = self._graph.data_size(self._value(expression), -MAX_SIZE)
        return self.find(expression)

    def adopt(self, dim: int | torch.SymInt, size: Dim, text: str) -> Dim:
        """The size that torch's `dim` stands for: `size`, or one that a guard ties to that."""
        if self.find(expression := expression_of(dim)) is None:
            self._bind(expression, size)
        self._graph.require("eq", known := self.dim(dim), size, text)
        return known

    def may_be_small(self, symbol: sympy.Symbol) -> bool:
        return self._least.get(symbol, 2) < 2

    def require(self, condition: sympy.Expr, text: str) -> None:
        """Adds a guard, which is on sizes if it can be, and otherwise on data."""
        graph, name, terms = self._graph, type(condition).__name__, condition.args
        operands = self._operands(condition) if name in _RELATIONS else None
        if operands and not any(map(sizes.is_real, terms)):
            relation, swapped, margin = _RELATIONS[name]
            a, b = operands[::-1] if swapped else operands
            graph.require(relation, a + margin, b, text)
        elif (truth := self.find(condition)) is not None:
            graph.require("ne", truth, 0, text)
        else:
            graph.require_all(self._value(condition), text)

    def equate(self, expression: sympy.Expr, size: Dim, text: str) -> None:
        """Has `expression` stand for `size` from now on, or else requires that they are equal."""
        if expression.is_Integer or self.sizes.setdefault(expression, size) != size:
            self._graph.require("eq", self.dim(expression), size, text)

    def declare(self, dim: int | torch.SymInt) -> Dim:
        """The size of an input's dimension, which is a new symbol unless it follows from others."""
        if isinstance(dim, int):
            return dim
        if (size := self.find(dim.node.expr)) is None:
            low, high = bounds(dim)
            low = self._least.get(dim.node.expr, low) if dim.node.expr.is_Symbol else 0
            size = self._graph.symbol(0 if is_data(dim) else max(low, 0), high)
            self._bind(dim.node.expr, size)
        return size

    def match(self, example: object, actual: Any) -> None:
        """Learns the sizes in torch's `example` from the operand that it stands for."""
        if isinstance(example, torch.Tensor):
            for dim, size in zip(example.shape, actual.shape[: example.dim()], strict=True):
                self.match(dim, size)
        elif isinstance(example, torch.SymInt) and isinstance(actual, Value):
            self.data[example.node.expr] = actual
        elif isinstance(example, torch.SymInt) and self.find(example.node.expr) is None:
            self._bind(example.node.expr, actual)

    def _bind(self, expression: sympy.Expr, size: Dim) -> None:
        """From a * x + b, x follows too."""
        self.sizes[expression] = size
        offset, term = expression.as_coeff_Add()
        factor, core = term.as_coeff_Mul()
        if core not in self.sizes and offset.is_Integer and factor.is_Integer:
            self.sizes[core] = solved = (size - int(offset)) // int(factor)
            if abs(factor) != 1:
                self.sizes[expression] = solved * int(factor) + int(offset)

    def obstacle(self, expression: sympy.Expr) -> Unsupported:
        """Why `expression` is no size."""
        if free_unbacked_symbols(expression):
            return Unsupported(
                "a size comes from data in a way that Lanewise cannot follow",
                "read it with item(), or take it from the shape of an operand",
            )
        return Unsupported(
            f"the size {expression} is not plain arithmetic on the inputs' sizes",
            "compute sizes with +, -, *, /, //, %, ** and rounding, or export with a fixed shape",
        )

    def find(self, expression: sympy.Expr) -> Dim | None:
        """The size that `expression` is, if it is one. A float gives a real, and a truth 1 or 0."""
        if expression.is_Integer:
            return int(expression)
        if expression is sympy.true or expression is sympy.false:
            return int(bool(expression))
        if expression.is_Float:  # not kept, since it may compare equal to an integer
            return (
                sizes.real(self._graph, number)
                if math.isfinite(number := float(expression))
                else None
            )
        if expression not in self.sizes:
            if (size := self._derive(expression)) is None:
                return None
            self.sizes[expression] = size
        return self.sizes[expression]

    def _derive(self, expression: sympy.Expr) -> Dim | None:
        name, terms = type(expression).__name__, expression.args
        if name in _ROUNDINGS and (fraction := self._fraction(terms[0])):
            top, bottom = fraction
            floor, ceil = top // bottom, -(-top // bottom)
            if name == "TruncToInt":
                return sizes.towards_zero(self._graph, floor, ceil)
            return floor if name == "FloorToInt" else ceil
        is_power = (
            name in ("Pow", "PowByNatural")
            and terms[1].is_Integer
            and 0 < terms[1] <= sizes.MOST_FACTORS
        )
        if name not in sizes.FUNCTIONS or (operands := self._operands(expression)) is None:
            return None
        if is_power and not sizes.is_real(terms[0]):
            name, operands = "Mul", operands[:1] * int(terms[1])
        return sizes.FUNCTIONS[name](self._graph, *operands)

    def _operands(self, expression: sympy.Expr) -> list[Dim] | None:
        found = [size for term in expression.args if (size := self.find(term)) is not None]
        if type(expression).__name__ in (*_RELATIONS, "Min", "Max"):
            # Torch compares sizes with 2^63 - 1, which is more than the library takes.
            limit = MAX_SIZE // 2
            found = [max(-limit, min(n, limit)) if isinstance(n, int) else n for n in found]
        return found if len(found) == len(expression.args) else None

    def _fraction(self, expression: sympy.Expr) -> tuple[Dim, Dim] | None:
        """One product or quotient of exact floats, which rounds to the same integer as a fraction.

        As a fraction, int(2.0 * n) is known to be the same size as 2 * n.
        """
        name, terms = type(expression).__name__, expression.args
        if name not in ("Mul", "IntTrueDiv", "FloatTrueDiv") or len(terms) != 2:
            return None
        left, right = map(self._exact, terms)
        if left is None or right is None:
            return None
        right = right if name == "Mul" else (right[1], right[0])
        return left[0] * right[0], left[1] * right[1]

    def _exact(self, term: sympy.Expr) -> tuple[Dim, Dim] | None:
        if term.is_Float:
            top, bottom = float(term).as_integer_ratio()
            return (top, bottom) if max(abs(top), bottom) <= 1 << 16 else None
        term = term.args[0] if type(term).__name__ == "ToFloat" else term
        size = None if sizes.is_real(term) else self.find(term)
        return None if size is None else (size, 1)

    def _value(self, expression: Any) -> Value:
        graph, name = self._graph, type(expression).__name__
        if expression in self.data:
            return self.data[expression]
        is_truth = name in _RELATIONS or name in ("And", "Or", "Not") or expression.is_Boolean
        if (is_truth or not sizes.is_real(expression)) and (
            size := self.find(expression)
        ) is not None:
            return graph.tensor(size, DType.BOOL if is_truth else DType.I64)
        if expression.is_Number:
            return graph.tensor(float(expression), DType.F64)
        terms = [self._value(term) for term in expression.args]
        if name in ("And", "Or", "Not"):
            terms = [graph.cast(term, DType.BOOL) for term in terms]
        if name == "Not":
            return graph.unary("not", terms[0])
        if name == "Where":
            dtype = DType.F64 if any(term.dtype.is_float for term in terms) else DType.I64
            choices = [graph.cast(term, dtype) for term in terms[1:]]
            return graph.node("where", graph.cast(terms[0], DType.BOOL), *choices)
        if name == "ToFloat":
            return graph.cast(terms[0], DType.F64)
        if name.startswith("OpaqueUnaryFn_"):
            return graph.unary(name.partition("_")[2], graph.cast(terms[0], DType.F64))
        if name in _UNARY:
            is_whole = name.endswith("ToInt") and not terms[0].dtype.is_float
            result = terms[0] if is_whole else graph.unary(_UNARY[name], terms[0])
            return graph.cast(result, DType.I64) if name.endswith("ToInt") else result
        if name not in _BINARY:
            raise self.obstacle(expression)
        if name.endswith("TrueDiv") or any(term.dtype.is_float for term in terms):
            terms = [graph.cast(term, DType.F64) for term in terms]
        elif any(term.dtype == DType.I64 for term in terms):
            terms = [graph.cast(term, DType.I64) for term in terms]
        return functools.reduce(functools.partial(graph.binary, _BINARY[name]), terms)
