"""Elementwise functions of one tensor, and activations."""

import functools
import math

from lanewise._aten.operands import along, apply, axis_of, choose, filled, scaled, widened
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import DType, Number, Value

# Past this, softplus(x) equals x even in float64.
_SOFTPLUS_IS_LINEAR = 40


def _function(fn: str, t: Translator, x: Value) -> Value:
    return t.unary(fn, t.cast(x, t.dtype))


def _rounding(fn: str, t: Translator, x: Value) -> Value:
    return t.unary(fn, x) if x.dtype.is_float else x


def _test(fn: str, t: Translator, x: Value) -> Value:
    return t.unary(fn, x) if x.dtype.is_float else filled(t, False, DType.BOOL, x.shape)


for _fn in (
    *("abs", "neg", "square", "reciprocal", "sqrt", "rsqrt", "exp", "exp2", "expm1"),
    *("log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc"),
    *("sigmoid", "silu", "hardsigmoid", "hardswish"),
):
    translates(f"aten.{_fn}")(functools.partial(_function, _fn))
for _fn in ("floor", "ceil", "round", "trunc"):
    translates(f"aten.{_fn}")(functools.partial(_rounding, _fn))
for _fn in ("isnan", "isinf"):
    translates(f"aten.{_fn}")(functools.partial(_test, _fn))
translates("aten.bitwise_not")(functools.partial(_function, "not"))


@translates("aten.logical_not")
def _logical_not(t: Translator, x: Value) -> Value:
    return t.unary("not", t.cast(x, DType.BOOL))


@translates("aten.sign", "aten.sgn")
def _sign(t: Translator, x: Value) -> Value:
    return x if x.dtype == DType.BOOL else t.unary("sign", x)


@translates("aten.signbit")
def _signbit(t: Translator, x: Value) -> Value:
    signed = t.binary("copysign", t.tensor(1, x.dtype), x) if x.dtype.is_float else x
    return apply(t, "lt", signed, 0)


@translates("aten.round.decimals")
def _round_decimals(t: Translator, x: Value, decimals: int) -> Value:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    power = t.tensor(10.0 ** abs(decimals), t.dtype)
    whole = t.unary("round", apply(t, there, widened(t, x), power))
    return t.cast(apply(t, back, whole, power), t.dtype)


@translates("aten.deg2rad")
def _deg2rad(t: Translator, x: Value) -> Value:
    return t.binary("mul", t.cast(x, t.dtype), widened(t, math.pi / 180))


@translates("aten.rad2deg")
def _rad2deg(t: Translator, x: Value) -> Value:
    return t.binary("mul", t.cast(x, t.dtype), widened(t, 180 / math.pi))


@translates("aten.clamp", "aten.clamp.Tensor", "aten.clip", "aten.clip.Tensor", "aten.hardtanh")
def _clamp(t: Translator, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = t.cast(x, t.dtype)
    bounds = [-math.inf if low is None else low, math.inf if high is None else high]
    plain = [float(b) for b in bounds if isinstance(b, Number) and not math.isnan(b)]
    if x.dtype.is_float and len(plain) == 2:
        return t.unary("clamp", x, alpha=plain[0], beta=plain[1])
    if x.dtype == DType.U8 and isinstance(low, Number):
        low = max(low, 0)
    x = x if low is None else apply(t, "max", x, low)
    return x if high is None else apply(t, "min", x, high)


@translates("aten.clamp_min", "aten.clamp_min.Tensor")
def _clamp_min(t: Translator, x: Value, low: Operand) -> Value:
    return _clamp(t, x, low, None)


@translates("aten.clamp_max", "aten.clamp_max.Tensor")
def _clamp_max(t: Translator, x: Value, high: Operand) -> Value:
    return _clamp(t, x, None, high)


@translates("aten.relu")
def _relu(t: Translator, x: Value) -> Value:
    return _clamp(t, x, 0, None)


@translates("aten.relu6")
def _relu6(t: Translator, x: Value) -> Value:
    return _clamp(t, x, 0, 6)


@translates("aten.gelu")
def _gelu(t: Translator, x: Value, approximate: str) -> Value:
    return t.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@translates("aten.leaky_relu")
def _leaky_relu(t: Translator, x: Value, slope: Number) -> Value:
    return t.unary("leaky_relu", x, alpha=slope)


@translates("aten.elu")
def _elu(t: Translator, x: Value, alpha: Number, scale: Number, input_scale: Number) -> Value:
    x = x if scale == 1 else widened(t, x)
    return t.cast(scaled(t, t.unary("elu", x, alpha=alpha, beta=input_scale), scale), t.dtype)


@translates("aten.celu")
def _celu(t: Translator, x: Value, alpha: Number) -> Value:
    return _elu(t, x, alpha, 1, 1 / alpha)


@translates("aten.softplus")
def _softplus(t: Translator, x: Value, beta: Number, threshold: Number) -> Value:
    return t.unary("softplus", x, alpha=beta, beta=threshold)


@translates("aten.log_sigmoid")
def _log_sigmoid(t: Translator, x: Value) -> Value:
    return _softplus(t, x, -1, _SOFTPLUS_IS_LINEAR)


@translates("aten.mish")
def _mish(t: Translator, x: Value) -> Value:
    wide = widened(t, x)
    gate = t.unary("tanh", _softplus(t, wide, 1, _SOFTPLUS_IS_LINEAR))
    return t.cast(t.binary("mul", wide, gate), t.dtype)


@translates("aten.glu")
def _glu(t: Translator, x: Value, dim: int) -> Value:
    axis = axis_of(x, dim)
    half, wide = t.shape[axis], widened(t, x)
    gate = t.unary("sigmoid", t.slice(wide, axis, half, half))
    return t.cast(t.binary("mul", t.slice(wide, axis, 0, half), gate), t.dtype)


@translates("aten.threshold")
def _threshold(t: Translator, x: Value, threshold: Operand, value: Operand) -> Value:
    return choose(t, apply(t, "le", widened(t, x), threshold), value, x, t.dtype)


@translates("aten.prelu")
def _prelu(t: Translator, x: Value, slopes: Value) -> Value:
    per_channel = x.rank > 1 and slopes.rank == 1
    slopes = along(t, slopes, 1, x.rank) if per_channel else t.reshape(slopes, [])
    return t.binary("prelu", x, slopes)


@translates("aten._prelu_kernel")
def _prelu_kernel(t: Translator, x: Value, slopes: Value) -> Value:
    return t.binary("prelu", x, slopes)


@translates(
    "aten.dropout", "aten.feature_dropout", "aten.alpha_dropout", "aten.feature_alpha_dropout"
)
def _dropout(t: Translator, x: Value, probability: float, train: bool | None) -> Value:
    if train is not False and probability != 0:
        raise Unsupported("dropout is random while training", "call model.eval() before exporting")
    return x


@translates("aten.native_dropout")
def _native_dropout(t: Translator, x: Value, probability: float, train: bool | None) -> list[Value]:
    return [_dropout(t, x, probability, train), filled(t, True, DType.BOOL, x.shape)]
