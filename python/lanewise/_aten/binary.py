"""Elementwise functions of two or three tensors. Type promotion becomes explicit casts."""

import functools

from lanewise._aten.operands import apply, choose, filled, scaled, widened
from lanewise._aten.registry import translates
from lanewise._aten.small_floats import block_scaled_weight
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Number, Value

# Eager leaves the scalar on the right of these in fp32, and rounds any other to the tensor's type.
_KEEP_SCALAR_WIDE = {"mul", "div", "div_trunc", "div_floor"}
_POWERS = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def _arithmetic(fn: str, t: Translator, a: Operand, b: Operand) -> Value:
    is_scalar = not isinstance(b, Value) or (b.rank == 0 and b.dtype != t.dtype)
    right = widened(t, b) if is_scalar and fn in _KEEP_SCALAR_WIDE else t.tensor(b, t.dtype)
    return t.binary(fn, t.tensor(a, t.dtype), right)


def _comparison(fn: str, t: Translator, a: Operand, b: Operand) -> Value:
    return apply(t, fn, t.tensor(a, t.promoted(a, b)), b)


def _overloads(name: str, *overloads: str) -> list[str]:
    return [f"aten.{name}.{overload}" for overload in ("Tensor", "Scalar", *overloads)]


@translates("aten.mul.Tensor")
def _mul(t: Translator, a: Operand, b: Operand) -> Value:
    return block_scaled_weight(t) or _arithmetic("mul", t, a, b)


_ARITHMETIC = {
    "mul": ["aten.mul.Scalar", *_overloads("multiply")],
    "div": [*_overloads("div"), *_overloads("true_divide")],
    "div_floor": ["aten.floor_divide", "aten.floor_divide.Scalar"],
    "remainder": _overloads("remainder", "Scalar_Tensor"),
    "fmod": _overloads("fmod"),
    "pow": ["aten.pow.Tensor_Tensor", "aten.pow.Scalar"],
    "max": ["aten.maximum", "aten.max.other"],
    "min": ["aten.minimum", "aten.min.other"],
    "atan2": ["aten.atan2"],
    "hypot": ["aten.hypot"],
    "copysign": _overloads("copysign"),
    "shift_left": [
        *("aten.bitwise_left_shift.Tensor", "aten.bitwise_left_shift.Tensor_Scalar"),
        *("aten.bitwise_left_shift.Scalar_Tensor", *_overloads("__lshift__")),
    ],
    "shift_right": [
        *("aten.bitwise_right_shift.Tensor", "aten.bitwise_right_shift.Tensor_Scalar"),
        *("aten.bitwise_right_shift.Scalar_Tensor", *_overloads("__rshift__")),
    ],
    **{
        fn: [
            f"aten.logical_{fn}",
            *_overloads(f"bitwise_{fn}", "Scalar_Tensor"),
            *_overloads(f"__{fn}__"),
        ]
        for fn in ("and", "or", "xor")
    },
}
for _fn, _names in _ARITHMETIC.items():
    translates(*_names)(functools.partial(_arithmetic, _fn))
for _fn in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(*_overloads(_fn))(functools.partial(_comparison, _fn))


def _with_alpha(fn: str, t: Translator, a: Operand, b: Operand, alpha: Operand) -> Value:
    if alpha == 1:
        return _arithmetic(fn, t, a, b)
    a, b, alpha = (widened(t, t.tensor(operand, t.dtype)) for operand in (a, b, alpha))
    return t.cast(t.binary(fn, a, t.binary("mul", b, alpha)), t.dtype)


translates(*_overloads("add"))(functools.partial(_with_alpha, "add"))
translates(*_overloads("sub"))(functools.partial(_with_alpha, "sub"))


@translates(*_overloads("rsub"))
def _rsub(t: Translator, a: Operand, b: Operand, alpha: Operand) -> Value:
    return _with_alpha("sub", t, b, a, alpha)


@translates("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def _div_rounding(t: Translator, a: Operand, b: Operand, mode: str | None) -> Value:
    return _arithmetic(f"div_{mode}" if mode else "div", t, a, b)


@translates("aten.pow.Tensor_Scalar")
def _pow(t: Translator, x: Value, exponent: Operand) -> Value:
    x = t.cast(x, t.dtype)
    if exponent == 0:
        return filled(t, 1, x.dtype, x.shape)
    if exponent == 1:
        return x
    if exponent == 3:
        return t.binary("mul", t.unary("square", x), x)
    if isinstance(exponent, Number) and exponent in _POWERS:
        return t.unary(_POWERS[exponent], x)
    return apply(t, "pow", x, exponent)


@translates(
    "aten.where.self", "aten.where.ScalarSelf", "aten.where.ScalarOther", "aten.where.Scalar"
)
def _where(t: Translator, condition: Value, a: Operand, b: Operand) -> Value:
    return choose(t, condition, a, b, t.dtype)


@translates("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def _masked_fill(t: Translator, x: Value, mask: Value, value: Operand) -> Value:
    return choose(t, mask, value, x, t.dtype)


def _ignoring_nan(fn: str, t: Translator, a: Value, b: Value) -> Value:
    a, b = t.cast(a, t.dtype), t.cast(b, t.dtype)
    if t.dtype.is_float:
        a = choose(t, t.unary("isnan", a), b, a, t.dtype)
        b = choose(t, t.unary("isnan", b), a, b, t.dtype)
    return t.binary(fn, a, b)


translates("aten.fmax")(functools.partial(_ignoring_nan, "max"))
translates("aten.fmin")(functools.partial(_ignoring_nan, "min"))


def _add_scaled(fn: str, t: Translator, x: Value, a: Value, b: Value, factor: Operand) -> Value:
    term = t.binary(fn, scaled(t, widened(t, a), factor), widened(t, b))
    return t.cast(t.binary("add", widened(t, x), term), t.dtype)


translates("aten.addcmul")(functools.partial(_add_scaled, "mul"))
translates("aten.addcdiv")(functools.partial(_add_scaled, "div"))
