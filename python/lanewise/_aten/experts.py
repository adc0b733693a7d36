"""Mixtures of experts."""

from lanewise._aten.operands import apply, choose, filled, product
from lanewise._aten.reductions import reduce
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Operand, Translator
from lanewise._aten.views import transpose
from lanewise._graph import Dim, DType, Value


def _range_of(t: Translator, x: Value, low: Operand, high: Operand) -> tuple[Value, Value]:
    """Equal ends stand for those of the data. If these are equal too, they move apart by one."""
    if low != high:
        return t.tensor(low, x.dtype), t.tensor(high, x.dtype)
    least, most = (reduce(t, fn, x, 0) for fn in ("min", "max"))
    for end in (least, most):
        finite = apply(t, "lt", t.unary("abs", end), float("inf"))
        t.require_all(finite, f"{t.name[-100:]}: histc needs finite data, or a range")
    margin = t.cast(t.binary("eq", least, most), x.dtype)
    return t.binary("sub", least, margin), t.binary("add", most, margin)


@translates("aten.histc")
def _histc(t: Translator, x: Value, bins: Dim, low: Operand, high: Operand) -> Value:
    """A bin is found with eager's roundings. A spare one takes what lies outside the range."""
    if 0 in x.shape:
        return filled(t, 0, t.dtype, t.shape)
    x = t.reshape(x, [product(x.shape)])
    start, end = _range_of(t, x, low, high)
    scaled = apply(t, "mul", t.binary("sub", x, start), bins)
    place = t.cast(t.binary("div", scaled, t.binary("sub", end, start)), DType.I64)
    place = apply(t, "max", apply(t, "min", place, bins - 1), 0)
    inside = t.binary("and", t.binary("le", start, x), t.binary("le", x, end))
    zeros, one = filled(t, 0, DType.I64, [bins + 1]), t.tensor(1, DType.I64)
    places = choose(t, inside, place, bins, DType.I64)
    counts = t.node("index_put", zeros, one, places, axis=0, fn="sum")
    return t.cast(t.slice(counts, 0, 0, bins), t.dtype)


@translates("aten._grouped_mm", "transformers.grouped_mm_fallback")
def _grouped_mm(
    t: Translator, a: Value, b: Value, ends: Value | None, bias: Value | None = None, *_: object
) -> Value:
    if bias is not None:
        raise Unsupported("eager has no bias for it either", "add the bias to its result")
    a, b = t.cast(a, t.dtype), t.cast(b, t.dtype)
    if ends is None:
        return t.node("matmul", a, b)
    if b.rank == 3:
        return t.node("grouped_linear", a, transpose(t, b, 1, 2), ends)
    if a.rank == 3:
        return transpose(t, t.node("grouped_linear", transpose(t, b, 0, 1), a, ends), 0, 1)
    raise Unsupported("its groups cut the axis that is summed", "leave gradients to the host")
