"""The simulated rounding of quantization-aware training, bit for bit."""

import math

from lanewise._aten.operands import along, apply, axis_of, choose, working_type
from lanewise._aten.reductions import reduce
from lanewise._aten.registry import translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import DType, Value

# Of the fused observer: its scale for a range of nothing, and the least for any other.
_EMPTY_SCALE = 0.1
_LEAST_SCALE = 6.1e-5


def _clamp(t: Translator, x: Value, low: float, high: float) -> Value:
    return t.unary("clamp", x, alpha=low, beta=high)


def _simulate(
    t: Translator, x: Value, scale: Operand, zero: Value, low: int, high: int, axis: int | None
) -> list[Value]:
    """Gives the result, and where nothing was clamped."""
    wide = working_type(x.dtype)
    may_be_fraction = zero.dtype.is_float
    scale, zero = (
        t.reshape(v, []) if axis is None else along(t, v, axis_of(x, axis), x.rank)
        for v in (t.tensor(scale, DType.F32), t.cast(zero, wide))
    )
    steps = apply(t, "mul", t.cast(x, wide), t.unary("reciprocal", scale))
    if may_be_fraction:
        code = t.unary("round", t.binary("add", steps, zero))
    else:
        code = t.binary("add", t.unary("round", steps), zero)
    # NaN gives the lowest code. So does what overflows int64, which eager goes through by channel.
    fits = apply(t, "le", code, math.inf) if axis is None else apply(t, "lt", code, 2.0**63)
    clamped = choose(t, fits, _clamp(t, code, low, high), low, wide)
    last = DType.F64 if may_be_fraction else DType.F32 if axis is None else wide
    whole = t.cast(apply(t, "add", clamped, 0), last)  # the sum clears a zero's sign
    result = apply(t, "mul", apply(t, "sub", whole, zero), scale)
    return [t.cast(result, x.dtype), t.binary("eq", clamped, code)]


@translates("aten.fake_quantize_per_tensor_affine_cachemask")
def _per_tensor_with_mask(
    t: Translator, x: Value, scale: Operand, zero: Operand, low: int, high: int
) -> list[Value]:
    return _simulate(t, x, scale, t.tensor(zero, DType.I32), low, high, None)


@translates(
    "aten.fake_quantize_per_tensor_affine", "aten.fake_quantize_per_tensor_affine.tensor_qparams"
)
def _per_tensor(
    t: Translator, x: Value, scale: Operand, zero: Operand, low: int, high: int
) -> Value:
    return _per_tensor_with_mask(t, x, scale, zero, low, high)[0]


def _is_on(t: Translator, flag: Value) -> Value:
    return t.reshape(t.cast(flag, DType.BOOL), [])


def _if_enabled(t: Translator, flag: Value, x: Value, simulated: list[Value]) -> list[Value]:
    is_on, (result, mask) = _is_on(t, flag), simulated
    return [choose(t, is_on, result, x, x.dtype), choose(t, is_on, mask, True, DType.BOOL)]


@translates("aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _per_tensor_if_enabled(
    t: Translator, x: Value, scale: Value, zero: Value, enabled: Value, low: int, high: int
) -> list[Value]:
    return _if_enabled(t, enabled, x, _per_tensor_with_mask(t, x, scale, zero, low, high))


@translates("aten.fake_quantize_per_channel_affine_cachemask")
def _per_channel_with_mask(
    t: Translator, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> list[Value]:
    return _simulate(t, x, scale, zero, low, high, axis)


@translates("aten.fake_quantize_per_channel_affine")
def _per_channel(
    t: Translator, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int
) -> Value:
    return _simulate(t, x, scale, zero, low, high, axis)[0]


def _learned_zero(t: Translator, zero: Value, low: int, high: int) -> Value:
    return t.cast(_clamp(t, t.unary("round", t.cast(zero, DType.F32)), low, high), DType.I32)


@translates("aten._fake_quantize_learnable_per_tensor_affine")
def _learned_per_tensor(
    t: Translator, x: Value, scale: Value, zero: Value, low: int, high: int, gradient: float
) -> Value:
    return _per_tensor(t, x, scale, _learned_zero(t, zero, low, high), low, high)


@translates("aten._fake_quantize_learnable_per_channel_affine")
def _learned_per_channel(
    t: Translator, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int, _: float
) -> Value:
    return _per_channel(t, x, scale, _learned_zero(t, zero, low, high), axis, low, high)


def _moved_toward(t: Translator, running: Value, seen: Value, rate: float) -> Value:
    seen = t.reshape(t.cast(seen, running.dtype), running.shape)
    moved = t.binary("add", running, apply(t, "mul", t.binary("sub", seen, running), rate))
    return choose(t, t.unary("isinf", running), seen, moved, running.dtype)


def _parameters_for(
    t: Translator, least: Value, most: Value, low: int, high: int, symmetric: bool
) -> tuple[Value, Value]:
    """The scale and zero point for a range, with the roundings of torch's fused observer."""
    narrow, wide = DType.F32, DType.F64
    least, most, levels = t.cast(least, narrow), t.cast(most, narrow), high - low
    is_centred = t.binary("and", apply(t, "lt", least, 0), apply(t, "gt", most, 0))
    is_centred = apply(t, "and", is_centred, symmetric)
    ends = -(levels // 2 + 1), levels // 2
    step = t.binary("max", apply(t, "div", least, ends[0]), apply(t, "div", most, ends[1]))
    least, most = (
        choose(t, is_centred, apply(t, "mul", step, end), apply(t, fn, x, 0), narrow)
        for x, end, fn in ((least, ends[0], "min"), (most, ends[1], "max"))
    )
    exact = apply(t, "div", apply(t, "sub", t.cast(most, wide), least), levels)
    is_empty = t.unary("isinf", t.unary("reciprocal", t.cast(exact, narrow)))
    rounded = choose(t, is_empty, _EMPTY_SCALE, exact, narrow)
    scale = apply(t, "max", rounded, _LEAST_SCALE)
    # A range that is too narrow is widened, about zero.
    gain = t.binary("div", scale, rounded)
    below, above = (
        apply(t, "div", t.cast(t.binary("mul", x, gain), wide), scale) for x in (least, most)
    )
    by_least = apply(t, "add", t.unary("abs", below), abs(low))
    by_most = apply(t, "add", t.unary("abs", above), abs(high))
    zeros = [t.binary("sub", t.tensor(end, wide), x) for end, x in ((low, below), (high, above))]
    zero = choose(t, t.binary("lt", by_least, by_most), zeros[0], zeros[1], wide)
    zero = choose(t, is_centred, (low + high) / 2, zero, wide)
    return scale, t.cast(t.unary("round", _clamp(t, zero, low, high)), DType.I32)


@translates("aten._fused_moving_avg_obs_fq_helper_functional")
def _observe_and_simulate(
    t: Translator,
    x: Value,
    observes: Value,
    enabled: Value,
    least: Value,
    most: Value,
    scale: Value,
    zero: Value,
    rate: float,
    low: int,
    high: int,
    axis: int,
    by_channel: bool,
    symmetric: bool,
) -> list[Value]:
    def observed(fn: str, running: Value) -> Value:
        axes = [i for i in range(x.rank) if not by_channel or i != axis_of(x, axis)]
        seen = reduce(t, fn, x, axes) if axes else x
        moved = _moved_toward(t, running, seen, rate)
        return choose(t, _is_on(t, observes), moved, running, running.dtype)

    least, most = observed("min", least), observed("max", most)
    chosen = _parameters_for(t, least, most, low, high, symmetric)
    scale, zero = (
        choose(t, _is_on(t, enabled), t.reshape(new, old.shape), old, old.dtype)
        for new, old in zip(chosen, (scale, zero), strict=True)
    )
    simulated = _simulate(t, x, scale, zero, low, high, axis if by_channel else None)
    return [*_if_enabled(t, enabled, x, simulated), least, most, scale, zero]
