"""Turns torch's symbolic numbers into sizes, or into tensors of rank 0 if they are more."""

import functools
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo

from lanewise._aten.registry import Unsupported
from lanewise._graph import Dim, DType, Graph, Number, Size, Value
from lanewise._library import MAX_SIZE

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool

# By the name of the sympy function.
_SIZE_OPS = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "div",
    "CleanDiv": "div",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
}
_BINARY = {
    **_SIZE_OPS,
    "FloorDiv": "div_floor",
    "CleanDiv": "div_floor",
    "Mod": "remainder",
    "PythonMod": "remainder",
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
_UNARY = {**_ROUNDINGS, "RoundToInt": "round", "TruncToFloat": "trunc", "Abs": "abs", "Not": "not"}


def depends_on_data() -> Unsupported:
    return Unsupported(
        "a shape depends on a tensor's data",
        "keep shapes independent of data, for example with a mask and torch.where",
    )


def is_data(number: object) -> bool:
    """Whether torch's number depends on a tensor's contents."""
    return isinstance(number, Symbolic) and bool(free_unbacked_symbols(number))


def bounds(size: torch.SymInt) -> tuple[int, int]:
    """The least and greatest value that torch allows, as far as a size can go."""
    node: Any = size.node
    found = node.shape_env.bound_sympy(node.expr)
    low = -MAX_SIZE if found.lower == -int_oo else max(int(found.lower), -MAX_SIZE)
    return low, MAX_SIZE if found.upper == int_oo else min(int(found.upper), MAX_SIZE)


class Symbols:
    """What each expression stands for in one graph. The same expression gives the same size."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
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

    def dim(self, dim: int | torch.SymInt) -> Dim:
        if isinstance(dim, int):
            return dim
        if (size := self.find(dim.node.expr)) is None:
            raise self.obstacle(dim.node.expr)
        return size

    def declare(self, dim: int | torch.SymInt) -> Dim:
        """The size of an input's dimension, which is a new symbol unless it follows from others."""
        if isinstance(dim, int):
            return dim
        if is_data(dim):
            raise depends_on_data()
        if (size := self.find(dim.node.expr)) is None:
            low, high = bounds(dim)
            # Torch traces a size as if it were at least 2, but lets it be 0 or 1.
            size = self._graph.symbol(low if low > 2 and dim.node.expr.is_Symbol else 0, high)
            self._bind(dim.node.expr, size)
        return size

    def match(self, example: object, actual: Any) -> None:
        """Learns the sizes in torch's `example` from the operand that it stands for."""
        if isinstance(example, torch.Tensor):
            for dim, size in zip(example.shape, actual.shape, strict=True):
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
            return depends_on_data()
        return Unsupported(
            f"the size {expression} is not integer arithmetic on the inputs' sizes",
            "compute sizes with +, -, *, // and %, or export with a fixed shape",
        )

    def find(self, expression: sympy.Expr) -> Dim | None:
        """The size that `expression` is, if it is one."""
        if expression.is_Integer:
            return int(expression)
        if expression not in self.sizes:
            if (size := self._derive(expression)) is None:
                return None
            self.sizes[expression] = size
        return self.sizes[expression]

    def _derive(self, expression: sympy.Expr) -> Dim | None:
        name, terms = type(expression).__name__, expression.args
        if name in _ROUNDINGS:
            return self._round(_ROUNDINGS[name], terms[0])
        if name in ("Pow", "PowByNatural") and terms[1].is_Integer and terms[1] > 0:
            name, terms = "Mul", [terms[0]] * int(terms[1])
        if name not in _SIZE_OPS:
            return None
        sizes = [size for term in terms if (size := self.find(term)) is not None]
        if len(sizes) < len(terms):
            return None
        return functools.reduce(functools.partial(self._graph.size, _SIZE_OPS[name]), sizes)

    def _round(self, rounding: str, expression: sympy.Expr) -> Dim | None:
        if (fraction := self._fraction(expression)) is None:
            return None
        top, bottom = fraction
        if rounding == "floor":
            return top // bottom
        up = -(-top // bottom)
        if rounding == "ceil":
            return up
        return self._graph.size("max", top // bottom, 0) + self._graph.size("min", up, 0)

    def _fraction(self, expression: sympy.Expr) -> tuple[Dim, Dim] | None:
        """A float as one size over another, where rounding either gives the same integer."""
        name, terms = type(expression).__name__, expression.args
        if name == "ToFloat":
            size = self.find(terms[0])
            return None if size is None else (size, 1)
        if expression.is_Float:
            top, bottom = float(expression).as_integer_ratio()
            return (top, bottom) if max(abs(top), bottom) <= 1 << 16 else None
        if name == "IntTrueDiv":
            a, b = map(self.find, terms)
            return None if a is None or b is None else (a, b)
        if name not in ("Mul", "FloatTrueDiv") or len(terms) != 2:
            return None
        left, right = map(self._fraction, terms)
        if left is None or right is None:
            return None
        right = right if name == "Mul" else (right[1], right[0])
        return left[0] * right[0], left[1] * right[1]

    def _value(self, expression: Any) -> Value:
        graph, name = self._graph, type(expression).__name__
        if expression in self.data:
            return self.data[expression]
        if (size := self.find(expression)) is not None:
            return graph.tensor(size, DType.I64)
        if expression.is_Number:
            return graph.tensor(float(expression), DType.F64)
        terms = [self._value(term) for term in expression.args]
        if name == "ToFloat":
            return graph.cast(terms[0], DType.F64)
        if name.startswith("OpaqueUnaryFn_"):
            return graph.unary(name.partition("_")[2], graph.cast(terms[0], DType.F64))
        if name in _UNARY:
            result = graph.unary(_UNARY[name], terms[0])
            return graph.cast(result, DType.I64) if name.endswith("ToInt") else result
        if name not in _BINARY:
            raise self.obstacle(expression)
        if name == "IntTrueDiv" or any(term.dtype.is_float for term in terms):
            terms = [graph.cast(term, DType.F64) for term in terms]
        return functools.reduce(functools.partial(graph.binary, _BINARY[name]), terms)
