"""Convolution, sampling, pooling, padding and the shuffles of channels."""

from functools import partial

from lanewise._graph import Attribute, Value
from lanewise.paddle._call import BadOperator, Call, dims_of, translates


def is_channels_first(call: Call) -> bool:
    first, last = ("NCHW", "AnyLayout", "NC", "NCL", "NCDHW"), ("NHWC", "NLC", "NDHWC")
    return call.choice("data_format|data_layout", "NCHW", first + last) in first


def _image(call: Call) -> Value:
    x = call.value(0)
    if x.rank != 4:
        raise BadOperator(f"its input is {x}, but must have four axes")
    return x


def _sides(call: Call, image: Value) -> list[int]:
    return list(map(int, image.shape[2:] if is_channels_first(call) else image.shape[1:3]))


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


def _filter(call: Call, position: int) -> tuple[Value, list[int], int]:
    """With its window, and the number of groups."""
    weight, groups = call.value(position), call.integer("groups", 1)
    if weight.rank != 4:
        raise BadOperator(f"its filter is {weight}, but must have four axes")
    if groups < 1:
        raise call.refuse("groups", "must be positive")
    return weight, dims_of(weight)[2:], groups


def _dilation(call: Call) -> list[int]:
    return [1, 1] if _algorithm(call) == "SAME" else _pair(call, "dilations", [1, 1])


def _convolve(call: Call, x: Value, weight: Value, **attributes: Attribute) -> Value:
    """A filter is channels-first, whatever the images are."""
    g, first = call.graph, is_channels_first(call)
    x = x if first else g.permute(x, [0, 3, 1, 2])
    y = g.node("conv", x, weight, channels_first=True, dilation=_dilation(call), **attributes)
    return y if first else g.permute(y, [0, 2, 3, 1])


@translates("conv2d", "depthwise_conv2d")
def _convolution(call: Call) -> Value:
    x, (weight, window, groups) = _image(call), _filter(call, 1)
    stride = _pair(call, "strides", [1, 1])
    before, after = _padding(call, x, window, stride)
    return _convolve(call, x, weight, stride=stride, before=before, after=after, groups=groups)


@translates("conv2d_transpose", "depthwise_conv2d_transpose")
def _transposed_convolution(call: Call) -> Value:
    x, (weight, window, groups) = _image(call), _filter(call, 1)
    stride = _pair(call, "strides", [1, 1])
    before, after = _padding(call, x, window, stride)
    extra = call.integers("output_padding", []) or [0, 0]
    if wanted := call.integers("output_size", [], 2):
        axes = zip(_sides(call, x), stride, window, _dilation(call), before, after, strict=True)
        least = [(n - 1) * s + (taps - 1) * d + 1 - a - b for n, s, taps, d, a, b in axes]
        extra = [size - shortest for size, shortest in zip(wanted, least, strict=True)]
    if len(extra) != 2 or min(extra) < 0:
        raise ValueError("its output_size or output_padding does not fit its input")
    after = [crop - more for crop, more in zip(after, extra, strict=True)]
    geometry = {"stride": stride, "before": before, "after": after}
    return _convolve(call, x, weight, groups=groups, transposed=True, **geometry)


@translates("deformable_conv")
def _deformable_convolution(call: Call) -> Value:
    x, (weight, window, groups) = _image(call), _filter(call, 2)
    stride = _pair(call, "strides", [1, 1])
    before, after = _padding(call, x, window, stride)
    inputs = x, weight, call.value(1), None, call.optional(3)
    geometry = {"stride": stride, "dilation": _dilation(call), "before": before, "after": after}
    return call.graph.node("deform_conv", *inputs, groups=groups, **geometry)


@translates("grid_sample")
def _sample(call: Call) -> Value:
    call.choice("mode", "bilinear", ["bilinear"])
    paddings = ("zeros", "border", "reflection")
    return call.graph.node(
        "grid_sample",
        call.value(0),
        call.value(1),
        fn="linear",
        padding=paddings.index(call.choice("padding_mode", "zeros", paddings)),
        align_corners=call.flag("align_corners", True),
        channels_first=True,
    )


@translates("pool2d", "max_pool2d_with_index")
def _pool(call: Call) -> Value:
    x = _image(call)
    if call.is_wanted(1):
        raise BadOperator("the positions of its maxima are read, which Lanewise lacks")
    call.choice("dilations", [1, 1], [[1, 1]])
    fn = "max" if call.choice("pooling_type", "max", ("max", "avg")) == "max" else "average"
    node = partial(call.graph.node, fn=fn, channels_first=is_channels_first(call))
    whole = call.flag("global_pooling", False)
    window = [1, 1] if whole else [*_pair(call, "ksize|kernel_size", None, 1)]
    if whole or call.flag("adaptive", False):
        return node("adaptive_pool", x, shape=window)

    stride, ceil = _pair(call, "strides", [1, 1]), call.flag("ceil_mode", False)
    before, after = _padding(call, x, window, stride)
    count_padding = fn == "average" and not call.flag("exclusive", True)
    if count_padding and before != after:
        raise call.refuse("exclusive", "must be true when the padding is uneven")
    # Paddle rounds the number of steps toward zero, so a lone window may stick out of the image.
    for i, side in enumerate(_sides(call, x)):
        if 0 < window[i] - (side + before[i] + after[i]) < stride[i]:
            window[i] = side + before[i] + after[i]
    geometry = {"window": window, "stride": stride, "before": before, "after": after}
    y = node("pool", x, ceil=ceil, count_padding=count_padding, **geometry)
    for i in range(2):
        covered = (_sides(call, y)[i] - 1) * stride[i] + window[i]
        if ceil and covered < _sides(call, x)[i] + before[i] + after[i]:
            raise ValueError("its attribute ceil_mode adds a window that holds no pixel")
    return y


def _padded(call: Call, fn: str, pairs: list[int], value: float) -> Value:
    """`pairs` has the amounts before and after each axis in turn."""
    g, x = call.graph, call.value(0)
    if len(pairs) != 2 * x.rank or min(pairs, default=0) < 0:
        raise call.refuse("paddings", "must have two amounts for each padded axis, none negative")
    fill = g.tensor(value, x.dtype) if fn == "constant" else None
    return g.node("pad", x, fill, fn=fn, before=pairs[::2], after=pairs[1::2])


@translates("pad")
def _pad(call: Call) -> Value:
    pairs = call.integers("paddings", most=2 * call.value(0).rank)
    return _padded(call, "constant", pairs, call.real("pad_value", 0, 1))


@translates("pad2d", "pad3d")
def _pad_image(call: Call) -> Value:
    pairs = call.integers("paddings", None, 1)
    if call.operator.kind == "pad3d":  # it starts from the last axis
        pairs = [*pairs[4:], *pairs[2:4], *pairs[:2]]
    pairs = [0, 0, 0, 0, *pairs] if is_channels_first(call) else [0, 0, *pairs, 0, 0]
    mode = call.choice("mode", "constant", ("constant", "reflect", "replicate", "edge"))
    fn = "replicate" if mode == "edge" else mode
    return _padded(call, fn, pairs, call.real("pad_value|value", 0))


def _planar(call: Call, x: Value, shape: list[int], order: list[int], result: list[int]) -> Value:
    """Reshapes, permutes and reshapes the channels-first form of an image."""
    g, first = call.graph, is_channels_first(call)
    x = x if first else g.permute(x, [0, 3, 1, 2])
    y = g.reshape(g.permute(g.reshape(x, shape), order), result)
    return y if first else g.permute(y, [0, 2, 3, 1])


def _split_channels(call: Call, x: Value, names: str, power: int) -> tuple[int, int]:
    """The attribute, and the channels over its power."""
    factor, channels = call.integer(names), dims_of(x)[1 if is_channels_first(call) else 3]
    if factor < 1 or channels % factor**power:
        raise call.refuse(names, f"must suit {channels} channels")
    return factor, channels // factor**power


@translates("channel_shuffle")
def _shuffle_channels(call: Call) -> Value:
    x = _image(call)
    groups, channels = _split_channels(call, x, "groups|group", 1)
    images, sides = int(x.shape[0]), _sides(call, x)
    shape = [images, groups, channels, *sides]
    return _planar(call, x, shape, [0, 2, 1, 3, 4], [images, groups * channels, *sides])


@translates("pixel_shuffle")
def _shuffle_pixels(call: Call) -> Value:
    x = _image(call)
    factor, channels = _split_channels(call, x, "upscale_factor", 2)
    images, (height, width) = int(x.shape[0]), _sides(call, x)
    shape = [images, channels, factor, factor, height, width]
    result = [images, channels, height * factor, width * factor]
    return _planar(call, x, shape, [0, 1, 4, 2, 5, 3], result)
