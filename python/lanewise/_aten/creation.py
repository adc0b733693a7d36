"""Operators that make a tensor from numbers, and those that copy or convert one."""

import torch

from lanewise._aten.operands import apply, choose, filled, scaled
from lanewise._aten.registry import translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Dim, DType, Value

_EXPONENT = torch.float8_e8m0fnu
_MANTISSA_BITS = 23  # of fp32


@translates(
    *("aten.zeros", "aten.zeros_like", "aten.new_zeros", "aten.zero"),
    *("aten.empty.memory_format", "aten.empty_like", "aten.new_empty", "aten.empty_strided"),
    *("aten.new_empty_strided", "aten.empty_permuted", "dim_order_ops._empty_dim_order"),
)
def _zeros(t: Translator, *_: object) -> Value:
    return filled(t, 0, t.dtype, t.shape)


@translates("aten.ones", "aten.ones_like", "aten.new_ones")
def _ones(t: Translator, *_: object) -> Value:
    return _full(t, None, 1)


@translates("aten.scalar_tensor")
def _scalar_tensor(t: Translator, value: Operand, dtype: object) -> Value:
    return t.tensor(value, t.dtype)


@translates("aten.full", "aten.full_like", "aten.fill.Scalar", "aten.fill.Tensor")
def _full(t: Translator, like: object, value: Operand, *_: object) -> Value:
    return t.broadcast(_converted(t, value, None), t.shape)


@translates("aten.new_full")
def _new_full(t: Translator, like: Value, shape: object, value: Operand, dtype: object) -> Value:
    return _full(t, like, value)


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
    return _converted(t, x, t.examples[0])


def _converted(t: Translator, x: Operand, example: object) -> Value:
    """In the result's type. E8M0 is held as its codes, which are those of fp32's exponent."""
    source, target = getattr(example, "dtype", None), t.results[0].dtype
    if source == _EXPONENT != target:
        bits = apply(t, "shift_left", t.tensor(x, DType.I32), _MANTISSA_BITS)
        # The lowest code is a subnormal, and the highest NaN: each has the mantissa's top bit.
        is_end = t.binary("or", *(apply(t, "eq", t.tensor(x, DType.U8), end) for end in (0, 255)))
        bits = apply(t, "or", bits, choose(t, is_end, 1 << _MANTISSA_BITS - 1, 0, DType.I32))
        x = t.node("bitcast", bits, dtype=DType.F32)
    elif target == _EXPONENT != source:
        bits = t.node("bitcast", t.tensor(x, DType.F32), dtype=DType.I32)
        bits = apply(t, "min", apply(t, "and", bits, 2**31 - 1), 255 << _MANTISSA_BITS)
        half = 1 << _MANTISSA_BITS - 1
        nearest = apply(t, "shift_right", apply(t, "add", bits, half), _MANTISSA_BITS)
        x = choose(t, apply(t, "eq", bits, half), 0, nearest, DType.I32)
    return t.tensor(x, t.dtype)


@translates("aten.copy")
def _copy(t: Translator, destination: Value, source: Operand) -> Value:
    return t.broadcast(_converted(t, source, t.examples[1]), destination.shape)


@translates("aten.view.dtype")
def _reinterpret(t: Translator, x: Value, dtype: DType) -> Value:
    if t.results[0].itemsize != t.examples[0].itemsize:
        x = t.node("reinterpret", x, dtype=DType.U8 if dtype == DType.BOOL else dtype)
    if x.dtype == dtype or dtype == DType.BOOL:
        return t.cast(x, dtype)
    return t.node("bitcast", x, dtype=dtype)
