"""Operators that make a tensor from numbers, and those that copy or convert one."""

from lanewise._aten.operands import apply, choose, filled, scaled
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Dim, DType, Value


@translates(
    *("aten.zeros", "aten.zeros_like", "aten.new_zeros", "aten.zero"),
    *("aten.empty.memory_format", "aten.empty_like", "aten.new_empty", "aten.empty_strided"),
    *("aten.new_empty_strided", "aten.empty_permuted", "dim_order_ops._empty_dim_order"),
)
def _zeros(t: Translator, *_: object) -> Value:
    return filled(t, 0, t.dtype, t.shape)


@translates("aten.ones", "aten.ones_like", "aten.new_ones")
def _ones(t: Translator, *_: object) -> Value:
    return filled(t, 1, t.dtype, t.shape)


@translates("aten.scalar_tensor")
def _scalar_tensor(t: Translator, value: Operand, dtype: object) -> Value:
    return t.tensor(value, t.dtype)


@translates("aten.full", "aten.full_like", "aten.fill.Scalar", "aten.fill.Tensor")
def _full(t: Translator, like: object, value: Operand, *_: object) -> Value:
    return filled(t, value, t.dtype, t.shape)


@translates("aten.new_full")
def _new_full(t: Translator, like: Value, shape: object, value: Operand, dtype: object) -> Value:
    return filled(t, value, t.dtype, t.shape)


@translates("aten.arange.start_step")
def _arange_by(t: Translator, start: Operand, end: Operand, step: Operand, dtype: object) -> Value:
    steps = t.node("iota", size=t.shape[0])
    if t.dtype.is_float and any(t.promoted(steps, x).is_float for x in (start, step)):
        steps = t.cast(steps, DType.F64)
    steps = scaled(t, steps, step)
    return t.cast(steps if start == 0 else apply(t, "add", steps, start), t.dtype)


@translates("aten.arange.start")
def _arange_from(t: Translator, start: Operand, end: Operand, dtype: object) -> Value:
    return _arange_by(t, start, end, 1, dtype)


@translates("aten.arange")
def _arange(t: Translator, end: Operand, dtype: object) -> Value:
    return _arange_by(t, 0, end, 1, dtype)


@translates(
    *("aten.linspace", "aten.linspace.Tensor_Tensor"),
    *("aten.linspace.Tensor_Scalar", "aten.linspace.Scalar_Tensor"),
)
def _linspace(t: Translator, start: Operand, end: Operand, count: Dim, dtype: object) -> Value:
    first, last = (t.cast(t.tensor(x, t.dtype), DType.F64) for x in (start, end))
    step = apply(t, "div", t.binary("sub", last, first), t.size("max", count - 1, 1))
    index = t.node("iota", size=count)
    # Each half counts from its own end, so that both ends are exact.
    rising = t.binary("add", first, apply(t, "mul", step, index))
    falling = t.binary("add", last, apply(t, "mul", step, apply(t, "sub", index, count - 1)))
    is_early = apply(t, "lt", index, t.size("max", count // 2, 1))
    return choose(t, is_early, rising, falling, t.dtype)


@translates(
    *("aten.to.dtype", "aten.to.dtype_layout", "aten.to.device", "aten.to.other", "aten.type_as"),
    *("aten._to_copy", "dim_order_ops._to_dim_order_copy", "prims.convert_element_type"),
    *("aten.clone", "dim_order_ops._clone_dim_order", "aten.contiguous", "aten.alias"),
    *("aten.detach", "aten.lift_fresh", "aten.resolve_conj", "aten.resolve_neg"),
)
def _convert(t: Translator, x: Operand, *_: object) -> Value:
    return t.tensor(x, t.dtype)


@translates("aten.copy")
def _copy(t: Translator, destination: Value, source: Operand) -> Value:
    return filled(t, source, t.dtype, destination.shape)


@translates("aten.view.dtype")
def _reinterpret(t: Translator, x: Value, dtype: DType) -> Value:
    if t.results[0].itemsize != t.examples[0].itemsize:
        raise Unsupported("it views elements as a type of another size", "use shifts and masks")
    return x if x.dtype == dtype else t.node("bitcast", x, dtype=dtype)
