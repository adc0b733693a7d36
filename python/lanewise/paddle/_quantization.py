"""Paddle's quantization operators. Its scale is the largest magnitude, which qmax steps cover."""

import math
from collections.abc import Callable

from lanewise._graph import DType, Value
from lanewise.paddle._call import BadOperator, Call, translates

_FLOAT8_LIMITS = (448, 57344)


class _Codes(Value):
    """Paddle keeps quantized values as whole floats. Dequantizing takes them as integers."""

    def __init__(self, x: Value, make: Callable[[DType], Value], integer_type: DType) -> None:
        super().__init__(lambda: make(x.dtype).id, x.dtype, x.shape)
        self.integers = make(integer_type)


def _largest_value(call: Call) -> int:
    bits = call.integer("bit_length", 8)
    if not 2 <= bits <= 16:
        raise call.refuse("bit_length", "must be from 2 to 16")
    qmax = call.integer("qmax", 2 ** (bits - 1) - 1)
    if not 1 <= qmax < 2**15 or qmax in _FLOAT8_LIMITS:
        raise call.refuse("qmax", "must be from 1 to 32767, and not that of a float8 type")
    return qmax


def _block(call: Call, x: Value) -> list[int]:
    axis = call.choice("quant_axis", 0, (-1, 0, 1))
    if axis >= x.rank:
        raise call.refuse("quant_axis", f"the input is {x}")
    return [int(i == axis) for i in range(x.rank)]


def _per_block(call: Call, x: Value, scale: Value) -> Value:
    shape = [int(dim) if own else 1 for own, dim in zip(_block(call, x), x.shape, strict=True)]
    if math.prod(map(int, scale.shape)) != math.prod(shape):
        raise call.refuse("quant_axis", f"needs {math.prod(shape)} scales, and Scale is {scale}")
    return call.graph.reshape(scale, shape)


def _largest_magnitude(call: Call, x: Value, block: list[int]) -> Value:
    axes = [axis for axis, own in enumerate(block) if not own]
    largest = call.graph.node("reduce", call.graph.unary("abs", x), fn="max", axes=axes)
    return call.graph.reshape(largest, [math.prod(map(int, largest.shape))])


def _moving_average(call: Call, accum_position: int) -> tuple[Value, Value, Value]:
    """The new scale, state and accumulator."""
    g, x = call.graph, call.value(0)
    rate = g.tensor(call.real("moving_rate", 0.9), x.dtype)
    accum, state = (g.binary("mul", rate, call.value(accum_position + i)) for i in (0, 1))
    accum = g.binary("add", accum, _largest_magnitude(call, x, [0] * x.rank))
    state = g.binary("add", state, g.tensor(1, x.dtype))
    return g.binary("div", accum, state), state, accum


@translates("moving_average_abs_max_scale")
def _observe(call: Call) -> object:
    call.real("moving_rate", 0.9)
    if call.flag("is_test", False) or not call.is_wanted(1):
        return call.operand(0)
    return call.operand(0), *_moving_average(call, 1)


def _quantized(call: Call, x: Value, scale: Value) -> Value:
    g, qmax = call.graph, _largest_value(call)
    ties_away = call.choice("round_type", 0, (0, 1)) == 1
    scale = _per_block(call, x, scale)
    # Paddle avoids dividing by a vanishing scale. Having clamped to it first, it then gets zeros.
    vanishes = g.binary("le", scale, g.tensor(1e-30, scale.dtype))
    substitute = g.binary("add", scale, g.tensor(math.inf if ties_away else 1e-6, scale.dtype))
    scale = g.node("where", vanishes, substitute, scale)
    limits = {"min": -qmax if ties_away else -qmax - 1, "max": qmax, "levels": qmax}

    def make(dtype: DType) -> Value:
        block = _block(call, x)
        return g.node("quantize", x, scale, block=block, dtype=dtype, ties_away=ties_away, **limits)

    return _Codes(x, make, DType.I8 if qmax < 128 else DType.I16)


@translates("quantize_linear")
def _quantize(call: Call) -> object:
    only_observer, is_test = call.flag("only_observer", False), call.flag("is_test", True)
    if only_observer and (is_test or not call.is_wanted(3)):
        return call.operand(0)
    x, state, accum = call.value(0), None, None
    if not x.dtype.is_float:
        raise BadOperator(f"its input is {x}, but must be of floats")
    if is_test:
        return _quantized(call, x, call.value(1))
    if any(_block(call, x)):
        scale = _largest_magnitude(call, x, _block(call, x))
    else:
        scale, state, accum = _moving_average(call, 3)
    return x if only_observer else _quantized(call, x, scale), state, accum, scale


@translates("dequantize_linear")
def _dequantize(call: Call) -> object:
    if call.flag("only_observer", False):
        return call.operand(0)
    q = call.value(0)
    q = q.integers if isinstance(q, _Codes) else q
    scale = _per_block(call, q, call.value(1))
    levels = _largest_value(call)
    return call.graph.node(
        "dequantize", q, scale, block=_block(call, q), levels=levels, dtype=scale.dtype
    )
