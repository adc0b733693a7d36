"""Convolution, pooling, batch norm, products and activations."""

import math
from functools import partial

import numpy as np

from lanewise._graph import Value
from lanewise._library import MAX_RANK
from lanewise.paddle._call import BadOperator, Call, translates


def _is_channels_first(call: Call) -> bool:
    layouts = ("NCHW", "NHWC", "AnyLayout")
    return call.choice("data_format|data_layout", "NCHW", layouts) != "NHWC"


def _image(call: Call) -> Value:
    x = call.value(0)
    if x.rank != 4:
        raise BadOperator(f"its input is {x}, but must have four axes")
    return x


def _sides(call: Call, image: Value) -> list[int]:
    return list(map(int, image.shape[2:] if _is_channels_first(call) else image.shape[1:3]))


def _pair(
    call: Call, names: str, default: list[int] | None, position: int | None = None
) -> list[int]:
    pair = call.integers(names, default, position)
    if len(pair) != 2 or min(pair) < 1:
        raise call.refuse(names, "must be two positive integers")
    return pair


def _algorithm(call: Call) -> str:
    return call.choice("padding_algorithm", "EXPLICIT", ("EXPLICIT", "SAME", "VALID"))


def _padding(call: Call, x: Value, window: list[int], stride: list[int]) -> list[list[int]]:
    """Before, and after."""
    if _algorithm(call) == "SAME":
        sides = zip(_sides(call, x), window, stride, strict=True)
        totals = [max((size - 1) // step * step + taps - size, 0) for size, taps, step in sides]
        return [[total // 2 for total in totals], [total - total // 2 for total in totals]]
    given = [0, 0] if _algorithm(call) == "VALID" else call.integers("paddings", [0, 0])
    if len(given) not in (2, 4) or min(given) < 0:
        raise call.refuse("paddings", "must be two or four integers, none negative")
    return [given, given] if len(given) == 2 else [given[::2], given[1::2]]


@translates("conv2d", "depthwise_conv2d")
def _convolution(call: Call) -> Value:
    x, weight, first = _image(call), call.value(1), _is_channels_first(call)
    if weight.rank != 4:
        raise BadOperator(f"its filter is {weight}, but must have four axes")
    stride, groups = _pair(call, "strides", [1, 1]), call.integer("groups", 1)
    if groups < 1:
        raise call.refuse("groups", "must be positive")
    before, after = _padding(call, x, [int(dim) for dim in weight.shape[2:]], stride)
    dilation = [1, 1] if _algorithm(call) == "SAME" else _pair(call, "dilations", [1, 1])
    return call.graph.node(
        "conv",
        x,
        weight if first else call.graph.permute(weight, [0, 2, 3, 1]),
        channels_first=first,
        stride=stride,
        dilation=dilation,
        before=before,
        after=after,
        groups=groups,
    )


@translates("pool2d")
def _pool(call: Call) -> Value:
    x = _image(call)
    fn = "max" if call.choice("pooling_type", "max", ("max", "avg")) == "max" else "average"
    node = partial(call.graph.node, fn=fn, channels_first=_is_channels_first(call))
    whole = call.flag("global_pooling", False)
    window = [1, 1] if whole else _pair(call, "ksize|kernel_size", None, 1)
    if whole or call.flag("adaptive", False):
        return node("adaptive_pool", x, shape=window)

    stride, ceil = _pair(call, "strides", [1, 1]), call.flag("ceil_mode", False)
    before, after = _padding(call, x, window, stride)
    count_padding = fn == "average" and not call.flag("exclusive", True)
    if count_padding and before != after:
        raise call.refuse("exclusive", "must be true when the padding is uneven")
    geometry = {"window": window, "stride": stride, "before": before, "after": after}
    y = node("pool", x, ceil=ceil, count_padding=count_padding, **geometry)
    for i in range(2):
        covered = (_sides(call, y)[i] - 1) * stride[i] + window[i]
        if ceil and covered < _sides(call, x)[i] + before[i] + after[i]:
            raise ValueError("its attribute ceil_mode adds a window that holds no pixel")
    return y


@translates("batch_norm")
def _batch_norm(call: Call) -> Value:
    if not call.flag("is_test", False) and not call.flag("use_global_stats", False):
        raise call.refuse("is_test", "must be true; save the model after calling eval()")
    inputs = [call.value(i) if i < 3 or call.has(i) else None for i in range(5)]
    epsilon, first = call.real("epsilon", 1e-5), _is_channels_first(call)
    return call.graph.node("batch_norm", *inputs, epsilon=epsilon, channels_first=first)


def _scaled(call: Call, x: Value, factor: float, offset: float = 0) -> Value:
    g = call.graph
    x = x if factor == 1 else g.binary("mul", x, g.tensor(factor, x.dtype))
    return x if offset == 0 else g.binary("add", x, g.tensor(offset, x.dtype))


@translates("matmul")
def _matmul(call: Call) -> Value:
    g, x, y = call.graph, call.value(0), call.value(1)
    if not (x.rank and y.rank):
        raise BadOperator(f"its inputs are {x} and {y}, but each must have an axis")

    def matrix(operand: Value, names: str, as_vector: list[int]) -> Value:
        if operand.rank == 1:
            return g.reshape(operand, as_vector)
        last = operand.rank - 1
        swapped = [*range(last - 1), last, last - 1]
        return g.permute(operand, swapped) if call.flag(names, False) else operand

    depth = int(x.shape[-1] if x.rank == 1 else y.shape[0])
    a = matrix(x, "transpose_x|trans_x|transpose_X", [1, depth])
    b = matrix(y, "transpose_y|trans_y|transpose_Y", [depth, 1])
    product = _scaled(call, g.node("matmul", a, b), call.real("alpha", 1))
    *batch, rows, columns = product.shape
    return g.reshape(product, [*batch, *[rows][: x.rank - 1], *[columns][: y.rank - 1]])


def _binary(fn: str, call: Call) -> object:
    operands = call.operand(0), call.operand(1)
    sizes = [o for o in operands if isinstance(o, np.ndarray) and o.dtype.kind == "i"]
    if fn != "div" and len(sizes) == 2 and np.broadcast(*sizes).size <= MAX_RANK:
        return np.asarray({"add": np.add, "sub": np.subtract, "mul": np.multiply}[fn](*sizes))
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
    return call.graph.binary(fn, x, y)


for _kind, _fn in {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}.items():
    translates(_kind)(partial(_binary, _fn))


@translates("scale")
def _scale(call: Call) -> Value:
    factor, bias = call.real("scale", 1, 1), call.real("bias", 0)
    if call.flag("bias_after_scale", True):
        return _scaled(call, call.value(0), factor, bias)
    return _scaled(call, _scaled(call, call.value(0), 1, bias), factor)


@translates("dropout")
def _dropout(call: Call) -> Value:
    if not call.flag("is_test", False):
        raise call.refuse("is_test", "must be true; save the model after calling eval()")
    modes = ("downgrade_in_infer", "upscale_in_train")
    if call.choice("mode|dropout_implementation", modes[0], modes) == "upscale_in_train":
        return call.value(0)
    return _scaled(call, call.value(0), 1 - call.real("p|dropout_prob", 0.5, 2))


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
    return _clamped(call, call.value(0), call.real("min", None, 1), call.real("max", None, 2))


@translates("hardsigmoid")
def _hardsigmoid(call: Call) -> Value:
    line = _scaled(call, call.value(0), call.real("slope", 0.2), call.real("offset", 0.5))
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


@translates("sigmoid", "tanh")
def _plain_function(call: Call) -> Value:
    return call.graph.unary(call.operator.kind, call.value(0))


@translates("softmax")
def _softmax(call: Call) -> Value:
    x = call.value(0)
    return call.graph.node("softmax", x, axis=call.axis("axis", call.integer("axis", -1), x.rank))


@translates("mean")
def _mean(call: Call) -> Value:
    x = call.value(0)
    given = [] if call.flag("reduce_all", False) else call.integers("axis|dim", [], 1)
    axes = sorted({call.axis("axis|dim", axis, x.rank) for axis in given} or range(x.rank))
    y = call.graph.node("reduce", x, fn="mean", axes=axes)
    kept = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    return y if call.flag("keepdim|keep_dim", False) else call.graph.reshape(y, kept)
