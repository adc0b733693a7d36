"""What translations of many kinds do to their arguments."""

import math
from collections.abc import Sequence

from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Dim, DType, Size, Value


def axis_of(x: Value, dim: int) -> int:
    """torch lets a tensor of rank 0 have the axis 0 or -1."""
    return dim % max(x.rank, 1)


def at_least_1d(t: Translator, x: Value) -> Value:
    return t.reshape(x, x.shape or [1])


def product(dims: Sequence[Dim]) -> Dim:
    return math.prod(dims)


def finish(t: Translator, x: Value) -> Value:
    """`x` in the type and shape of the operator's first result."""
    return t.reshape(t.cast(x, t.dtype), t.shape)


def working_type(dtype: DType) -> DType:
    """The type in which eager keeps an operator's intermediate values."""
    return DType.F32 if dtype.is_half else dtype


def widened(t: Translator, x: Operand) -> Value:
    """`x` in the working type of the operator's first result."""
    return t.tensor(x, working_type(t.dtype))


def apply(t: Translator, fn: str, a: Value, b: Operand) -> Value:
    """A binary function in the type of `a`."""
    return t.binary(fn, a, t.tensor(b, a.dtype))


def scaled(t: Translator, x: Value, factor: Operand) -> Value:
    return x if factor == 1 else apply(t, "mul", x, factor)


def choose(t: Translator, condition: Value, a: Operand, b: Operand, dtype: DType) -> Value:
    return t.node("where", t.cast(condition, DType.BOOL), t.tensor(a, dtype), t.tensor(b, dtype))


def filled(t: Translator, value: Operand, dtype: DType, shape: Sequence[Dim]) -> Value:
    return t.broadcast(t.tensor(value, dtype), shape)


def along(t: Translator, vector: Value, axis: int, rank: int) -> Value:
    """Shapes a vector so that it broadcasts along one axis of a tensor of `rank`."""
    return t.reshape(vector, [*vector.shape, *[1] * (rank - axis - 1)])


def positions(t: Translator, x: Value, axis: int) -> Value:
    """Each element's position on an axis, in a shape that broadcasts to `x`."""
    return along(t, t.node("iota", size=x.shape[axis]), axis, x.rank)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def from_start(t: Translator, index: Dim, length: Dim) -> Dim:
    """A position that counts from the end if it is negative, counted from the start."""
    if isinstance(index, Size):
        return index + length * t.size("min", t.size("max", -index, 0), 1)
    return index + length if index < 0 else index
