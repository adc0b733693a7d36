"""Arithmetic, comparisons and activations."""

import math
from functools import partial, reduce

import numpy as np

from lanewise._graph import NUMPY_TYPES, DType, Value
from lanewise.paddle._call import Call, dims_of, translates
from lanewise.paddle._images import is_channels_first


def scaled(call: Call, x: Value, factor: float, offset: float = 0) -> Value:
    g = call.graph
    x = x if factor == 1 else g.binary("mul", x, g.tensor(factor, x.dtype))
    return x if offset == 0 else g.binary("add", x, g.tensor(offset, x.dtype))


def _binary(fn: str, call: Call) -> Value:
    x, y = call.value(0), call.value(1)
    axis, spare = call.integer("axis", -1), abs(x.rank - y.rank)
    if not -1 <= axis <= spare:
        raise call.refuse("axis", f"must be from -1 to {spare}")
    if axis != -1:  # where the operand of lower rank starts
        rank = max(x.rank, y.rank)
        x, y = (
            call.graph.reshape(v, [*v.shape, *[1] * (spare - axis) * (v.rank < rank)])
            for v in (x, y)
        )
    if call.operator.kind.startswith("logical"):
        x, y = (call.graph.cast(v, DType.BOOL) for v in (x, y))
    return call.graph.binary("div_trunc" if fn == "div" and not x.dtype.is_float else fn, x, y)


_BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "div_floor",
    "remainder": "remainder",
    "elementwise_pow": "pow",
    "maximum": "max",
    "minimum": "min",
    "equal": "eq",
    "not_equal": "ne",
    "less_than": "lt",
    "less_equal": "le",
    "greater_than": "gt",
    "greater_equal": "ge",
    **{f"{kind}_{fn}": fn for kind in ("logical", "bitwise") for fn in ("and", "or", "xor")},
}
for _kind, _fn in _BINARY.items():
    translates(_kind)(partial(_binary, _fn))


@translates("add_n")
def _add_all(call: Call) -> Value:
    return reduce(partial(call.graph.binary, "add"), map(call.as_value, call.operand_list(0)))


@translates("where")
def _where(call: Call) -> Value:
    return call.graph.node("where", call.value(0), call.value(1), call.value(2))


@translates("logical_not", "bitwise_not")
def _not(call: Call) -> Value:
    x, is_logical = call.value(0), call.operator.kind == "logical_not"
    return call.graph.unary("not", call.graph.cast(x, DType.BOOL) if is_logical else x)


@translates("pow")
def _power(call: Call) -> Value:
    g, x, exponent = call.graph, call.value(0), call.real("y|factor", 1, 1)
    return (
        g.unary("square", x) if exponent == 2 else g.binary("pow", x, g.tensor(exponent, x.dtype))
    )


@translates("scale")
def _scale(call: Call) -> Value:
    factor, bias = call.real("scale", 1, 1), call.real("bias", 0)
    if call.flag("bias_after_scale", True):
        return scaled(call, call.value(0), factor, bias)
    return scaled(call, scaled(call, call.value(0), 1, bias), factor)


def _clamped(call: Call, x: Value, low: float, high: float) -> Value:
    return call.graph.unary("clamp", x, alpha=low, beta=high)


@translates("relu")
def _relu(call: Call) -> Value:
    return _clamped(call, call.value(0), 0, math.inf)


@translates("relu6")
def _relu6(call: Call) -> Value:
    return _clamped(call, call.value(0), 0, call.real("threshold", 6))


@translates("clip")
def _clip(call: Call) -> Value:
    g, x = call.graph, call.value(0)
    low, high = call.real("min", None, 1), call.real("max", None, 2)
    if x.dtype.is_float:
        return _clamped(call, x, low, high)
    limits = np.iinfo(NUMPY_TYPES[x.dtype])  # a missing bound is written as a float's
    for fn, bound in (("max", low), ("min", high)):
        x = g.binary(fn, x, g.tensor(int(min(max(bound, limits.min), limits.max)), x.dtype))
    return x


@translates("hardsigmoid")
def _hardsigmoid(call: Call) -> Value:
    line = scaled(call, call.value(0), call.real("slope", 0.2), call.real("offset", 0.5))
    return _clamped(call, line, 0, 1)


@translates("hardswish")
def _hardswish(call: Call) -> Value:
    for name, usual in (("threshold", 6), ("scale", 6), ("offset", 3)):
        call.choice(name, usual, [usual])
    return call.graph.unary("hardswish", call.value(0))


@translates("leaky_relu")
def _leaky_relu(call: Call) -> Value:
    return call.graph.unary(
        "leaky_relu", call.value(0), alpha=call.real("negative_slope|alpha", 0.02)
    )


@translates("gelu")
def _gelu(call: Call) -> Value:
    return call.graph.unary(
        "gelu_tanh" if call.flag("approximate", False) else "gelu", call.value(0)
    )


@translates("silu", "swish")
def _silu(call: Call) -> Value:
    call.choice("beta", 1, [1])
    return call.graph.unary("silu", call.value(0))


@translates("prelu")
def _prelu(call: Call) -> Value:
    x, slope = call.value(0), call.value(1)
    mode = call.choice("mode", "all", ("all", "channel", "element"))
    shape = dims_of(x)[1:] if mode == "element" else [math.prod(dims_of(slope))]
    if mode == "channel" and is_channels_first(call):
        shape += [1] * (x.rank - 2)
    return call.graph.binary("prelu", x, call.graph.reshape(slope, shape))


@translates("elu")
def _elu(call: Call) -> Value:
    return call.graph.unary("elu", call.value(0), alpha=call.real("alpha", 1), beta=1)


@translates("softplus", "mish")
def _softplus(call: Call) -> Value:
    g, x = call.graph, call.value(0)
    y = g.unary("softplus", x, alpha=call.real("beta", 1), beta=call.real("threshold|lambda", 20))
    return g.binary("mul", x, g.unary("tanh", y)) if call.operator.kind == "mish" else y


@translates("sigmoid", "tanh", "exp", "log", "sqrt", "rsqrt", "square", "reciprocal", "abs")
@translates("sign", "floor", "ceil", "sin", "cos", "erf")
def _plain_function(call: Call) -> Value:
    return call.graph.unary(call.operator.kind, call.value(0))
