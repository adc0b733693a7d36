"""Python's arithmetic on sizes, as sympy expressions that keep the form it was written in.

Torch's own expressions are simplified: floats are regrouped, which changes their rounding, and a
condition that it has been told of becomes plain True. These use the names of torch's functions, but
sympy knows nothing about them and so leaves them alone.
"""

import ast
import functools
from collections.abc import Callable, Mapping

import sympy
import torch
from torch import fx

from lanewise._aten.nodes import example, is_arithmetic

# By the name that a function has in an FX graph, in a guard's text, or as a node of Python's ast.
_FUNCTIONS = {
    name: function
    for function, names in {
        "Add": "add Add",
        "Sub": "sub Sub",
        "Mul": "mul Mult",
        "FloatTrueDiv": "truediv Div",
        "FloorDiv": "floordiv FloorDiv",
        "PythonMod": "mod Mod",
        "Pow": "pow Pow",
        "Neg": "neg USub",
        "Abs": "abs",
        "Min": "min sym_min",
        "Max": "max sym_max",
        "ToFloat": "float sym_float",
        "FloorToInt": "floor",
        "CeilToInt": "ceil",
        "TruncToInt": "trunc sym_int",
        "RoundToInt": "round",
        "Equality": "eq Eq",
        "Unequality": "ne NotEq",
        "StrictLessThan": "lt Lt",
        "LessThan": "le LtE",
        "StrictGreaterThan": "gt Gt",
        "GreaterThan": "ge GtE",
        "And": "and_ And",
        "Or": "or_ Or",
        "BitwiseFn_bitwise_and": "BitAnd",
        "BitwiseFn_bitwise_or": "BitOr",
        "BitwiseFn_bitwise_xor": "BitXor",
        "Not": "sym_not Not",
        "Where": "sym_ite IfExp",
        "OpaqueUnaryFn_sqrt": "sqrt _sym_sqrt",
        "OpaqueUnaryFn_log2": "log2 _sym_log2",
    }.items()
    for name in names.split()
}


@functools.lru_cache(1 << 12, typed=True)  # guards repeat their parts over and over
def call(function: str, *arguments: sympy.Expr | int) -> sympy.Expr:
    return sympy.Function(function)(*arguments)


def _number(number: float) -> sympy.Expr:
    return sympy.Float(number) if isinstance(number, float) else sympy.Integer(number)


def function_of(node: fx.Node) -> str | None:
    """The function that a node applies to numbers, if it is one of those above."""
    function = _FUNCTIONS.get(getattr(node.target, "__name__", ""))
    is_bitwise = function in ("And", "Or") and not isinstance(example(node), torch.SymBool | bool)
    has_digits = function == "RoundToInt" and len(node.args) > 1
    return None if not is_arithmetic(node) or is_bitwise or has_digits else function


def of_node(argument: object, leaf: Callable[[fx.Node], sympy.Expr | None]) -> sympy.Expr:
    """What an FX argument computes. `leaf` may stand in for a node, and so for all behind it."""

    @functools.cache
    def follow(node: fx.Node) -> sympy.Expr:
        if (given := leaf(node)) is not None:
            return given
        if function := function_of(node):
            return call(function, *map(convert, node.args))
        return convert(example(node))

    def convert(item: object) -> sympy.Expr:
        if isinstance(item, fx.Node):
            return follow(item)
        return _number(item) if isinstance(item, int | float) else item.node.expr  # type: ignore[attr-defined]

    return convert(argument)


def of_text(tree: ast.expr, leaves: Mapping[str, sympy.Expr]) -> sympy.Expr:
    """What parsed Python computes from `leaves`. Raises KeyError at anything else."""
    arguments: list[ast.expr]
    match tree:
        case ast.Constant(int() | float() as number):
            return _number(number)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            name, arguments = type(op).__name__, [left, right]
        case ast.UnaryOp(op, operand):
            name, arguments = type(op).__name__, [operand]
        case ast.BoolOp(op, arguments):
            name = type(op).__name__
        case ast.IfExp(test, body, otherwise):
            name, arguments = "IfExp", [test, body, otherwise]
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments):
            pass
        case ast.Name(name):
            return leaves[name]
        case _:
            raise KeyError(tree)
    if name == "round" and len(arguments) > 1:
        raise KeyError(name)
    return call(_FUNCTIONS[name], *(of_text(argument, leaves) for argument in arguments))
