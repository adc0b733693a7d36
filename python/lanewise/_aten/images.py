"""Convolution, pooling, resampling and padding."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from lanewise._aten.nodes import is_channels_last
from lanewise._aten.operands import along, filled, finish, product, scaled, widened
from lanewise._aten.registry import translates
from lanewise._aten.translator import Operand, Translator
from lanewise._aten.views import cut, join
from lanewise._graph import Dim, DType, Value

_SPATIAL_RANKS = (1, 2, 3)


def _batched(t: Translator, x: Value, rank: int) -> Value:
    """`x` has `rank` spatial dimensions, and may lack a batch."""
    return x if x.rank == rank + 2 else t.reshape(x, [1, *x.shape])


def _image_op(
    t: Translator, op: str, rank: int, x: Value, *inputs: Value | None, **attributes: Any
) -> Value:
    result = t.node(op, _batched(t, x, rank), *inputs, channels_first=True, **attributes)
    return t.reshape(result, result.shape[-x.rank :])


def _each(values: Sequence[int] | int, rank: int) -> list[int]:
    """One entry stands for every spatial dimension."""
    listed = [values] if isinstance(values, int) else [int(value) for value in values]
    return listed * rank if len(listed) == 1 else listed


@translates("aten.convolution", "aten._convolution")
def _convolution(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: object,
) -> Value:
    rank = weight.rank - 2
    dilation = _each(dilation, rank)
    if padding == "same":
        totals = [d * (int(side) - 1) for d, side in zip(dilation, weight.shape[2:], strict=True)]
        before, after = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    else:
        before = after = _each(0 if isinstance(padding, str) else padding, rank)
    if transposed:
        after = [a - b for a, b in zip(before, _each(output_padding, rank), strict=True)]
    return _image_op(
        t,
        "conv",
        rank,
        x,
        weight,
        bias,
        stride=_each(stride, rank),
        dilation=dilation,
        before=before,
        after=after,
        groups=groups,
        transposed=transposed,
    )


@translates(*(f"aten.conv{n}d{form}" for n in _SPATIAL_RANKS for form in ("", ".padding")))
def _conv(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Value:
    return _convolution(t, x, weight, bias, stride, padding, dilation, False, [0], groups)


@translates("aten.conv_transpose1d", "aten.conv_transpose2d.input", "aten.conv_transpose3d.input")
def _conv_transpose(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Value:
    return _convolution(t, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _pool(
    t: Translator,
    fn: str,
    rank: int,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    **attributes: Any,
) -> Value:
    return _image_op(
        t,
        "pool",
        rank,
        x,
        fn=fn,
        window=_each(window, rank),
        stride=_each(stride or window, rank),
        before=_each(padding, rank),
        after=_each(padding, rank),
        **attributes,
    )


def _max_pool(
    rank: int,
    t: Translator,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil: bool,
) -> Value | list[Value]:
    results = [
        _pool(t, fn, rank, x, window, stride, padding, dilation=_each(dilation, rank), ceil=ceil)
        for fn in ("max", "argmax")[: len(t.results)]
    ]
    return results if len(results) > 1 else results[0]


def _average_pool(
    rank: int,
    t: Translator,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Value:
    attributes = {"ceil": ceil, "count_padding": count_padding, "divisor": divisor}
    return _pool(t, "average", rank, x, window, stride, padding, **attributes)


def _adaptive_pool(fn: str, rank: int, t: Translator, x: Value, shape: object) -> Value:
    """Uses the plainer ops where they will do, since those have the faster kernels."""
    pairs = list(zip(x.shape[-rank:], t.shape[-rank:], strict=True))
    if fn == "average" and all(new == 1 for _, new in pairs):
        mean = t.node("reduce", _batched(t, x, rank), fn="mean", axes=range(2, rank + 2))
        return t.reshape(mean, mean.shape[-x.rank :])
    window = [
        old // new
        for old, new in pairs
        if isinstance(old, int) and isinstance(new, int) and new and old % new == 0
    ]
    if len(window) == rank:
        return _pool(t, fn, rank, x, window, window, [0])
    return _image_op(t, "adaptive_pool", rank, x, fn=fn, shape=t.shape[-rank:])


def _adaptive_max_pool(rank: int, t: Translator, x: Value, shape: object) -> list[Value]:
    return [_adaptive_pool(fn, rank, t, x, shape) for fn in ("max", "argmax")]


for _n in _SPATIAL_RANKS:
    translates(f"aten.max_pool{_n}d", f"aten.max_pool{_n}d_with_indices")(
        functools.partial(_max_pool, _n)
    )
    translates(f"aten.avg_pool{_n}d")(functools.partial(_average_pool, _n))
    translates(f"aten.adaptive_max_pool{_n}d")(functools.partial(_adaptive_max_pool, _n))
    translates(f"aten.adaptive_avg_pool{_n}d", *[f"aten._adaptive_avg_pool{_n}d"] * (_n > 1))(
        functools.partial(_adaptive_pool, "average", _n)
    )


def _snapping_limit(image: torch.Tensor) -> int:
    """Only one of eager's kernels for nearest ignores a scale that keeps or doubles a side.

    It takes channels-last images of four channels or more, and 2-D results of up to this height
    plus width.
    """
    layout = torch.channels_last if image.dim() == 4 else torch.channels_last_3d
    if is_channels_last(image, layout) and optimization_hint(image.shape[1]) > 3:
        return 2**31 - 1
    return 128 if image.dim() == 4 else 0


def _resample(
    fn: str, antialias: bool, t: Translator, x: Value, shape: object, *arguments: Any
) -> Value:
    """After the shape come align_corners, unless it is nearest, then the scales or a list."""
    rank, sides = x.rank - 2, t.shape[2:]
    align_corners, *scales = (False, *arguments) if fn.startswith("nearest") else arguments
    scales = scales[0] if isinstance(scales[0], list) else scales
    scales = [scale or 0 for scale in scales] if any(scales) else [0] * rank
    attributes = {"scales": scales, "align_corners": align_corners, "antialias": antialias}
    if fn == "nearest":
        attributes["snap_up_to"] = _snapping_limit(t.examples[0])
    return _image_op(t, "resample", rank, x, fn=fn, shape=sides, **attributes)


_RESAMPLINGS = {
    **{f"upsample_nearest{n}d": "nearest" for n in _SPATIAL_RANKS},
    **{f"_upsample_nearest_exact{n}d": "nearest_exact" for n in _SPATIAL_RANKS},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear",
    "_upsample_bicubic2d_aa": "cubic",
}
for _name, _fn in _RESAMPLINGS.items():
    translates(f"aten.{_name}", f"aten.{_name}.vec")(
        functools.partial(_resample, _fn, _name.endswith("_aa"))
    )


@translates(
    "aten.grid_sampler",
    "aten.grid_sampler_2d",
    "aten.grid_sampler_3d",
    "aten._grid_sampler_2d_cpu_fallback",
)
def _grid_sample(
    t: Translator, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Value:
    fn = ("linear", "nearest", "cubic")[mode]
    attributes = {"fn": fn, "padding": padding, "align_corners": align_corners}
    return _image_op(
        t, "grid_sample", x.rank - 2, t.cast(x, t.dtype), t.cast(grid, t.dtype), **attributes
    )


@translates("torchvision.deform_conv2d")
def _deform_conv(
    t: Translator, x: Value, weight: Value, offsets: Value, mask: Value, bias: Value, *geometry: int
) -> Value:
    """Under autocast, torchvision computes it in fp32."""
    *sides, groups, _, has_mask = geometry
    stride, padding, dilation = sides[:2], sides[2:4], sides[4:]
    operands = [x, weight, offsets, bias, *([mask] if has_mask else [])]
    dtype = x.dtype if all(operand.dtype == x.dtype for operand in operands) else DType.F32
    result = t.node(
        "deform_conv",
        *(t.cast(operand, dtype) for operand in operands),
        stride=stride,
        dilation=dilation,
        before=padding,
        after=padding,
        groups=groups,
    )
    return t.cast(result, t.dtype)


def _window_counts(
    t: Translator, sides: Sequence[Dim], window: list[int], dilation: list[int], stride: list[int]
) -> list[Dim]:
    counts = [
        (side - spacing * (taps - 1) - 1) // step + 1
        for side, taps, spacing, step in zip(sides, window, dilation, stride, strict=True)
    ]
    for count in counts:
        t.require("le", 1, count, "the window must fit the padded image")
    return counts


@translates("aten.im2col")
def _unfold(t: Translator, x: Value, *geometry: Sequence[int]) -> Value:
    """Every window is a view of the padded image."""
    window, dilation, padding, stride = (_each(values, 2) for values in geometry)
    x = _pad(t, x, [padding[1], padding[1], padding[0], padding[0]], "constant")
    height, width = x.shape[-2:]
    counts = _window_counts(t, (height, width), window, dilation, stride)
    strides = [height * width, dilation[0] * width, dilation[1], stride[0] * width, stride[1]]
    shape = [product(x.shape[:-2]), *window, *counts]
    return t.reshape(t.node("restride", x, shape=shape, strides=strides), t.shape)


@translates("aten.col2im")
def _fold(t: Translator, x: Value, shape: object, *geometry: Sequence[int]) -> Value:
    """Adds each window into a padded image."""
    window, dilation, padding, stride = (_each(values, 2) for values in geometry)
    sides = [side + 2 * amount for side, amount in zip(t.shape[-2:], padding, strict=True)]
    counts = _window_counts(t, sides, window, dilation, stride)

    def ramp(count: Dim, step: int, axis: int) -> Value:
        return along(t, scaled(t, t.node("iota", size=count), step), axis, 4)

    places = [
        t.binary("add", ramp(window[i], dilation[i], i), ramp(counts[i], stride[i], 2 + i))
        for i in range(2)
    ]
    planes = product(t.shape[:-2])
    values = t.reshape(widened(t, x), [planes, *window, *counts])
    zeros = filled(t, 0, values.dtype, [planes, *sides])
    image = t.node("index_put", zeros, values, *places, axis=1, fn="sum")
    margins = [0, -padding[0], -padding[1]]
    return finish(t, _crop(t, image, margins, margins))


def _wrap_around(t: Translator, x: Value, before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    for axis, length in enumerate(x.shape):
        if (before[axis], after[axis]) != (0, 0):
            tail = cut(t, x, axis, length - before[axis], before[axis])
            x = join(t, [tail, x, cut(t, x, axis, 0, after[axis])], axis)
    return x


def _crop(t: Translator, x: Value, before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    """Removes what negative amounts say."""
    for axis, length in enumerate(x.shape):
        first, last = (t.size("max", -amounts[axis], 0) for amounts in (before, after))
        x = cut(t, x, axis, first, length - first - last)
    return x


@translates("aten.pad")
def _pad(
    t: Translator, x: Value, amounts: Sequence[Dim], mode: str, value: Operand | None = None
) -> Value:
    pairs = [*amounts, *[0] * (2 * x.rank - len(amounts))]
    before, after = pairs[-2::-2], pairs[::-2]
    grow = [[t.size("max", amount, 0) for amount in side] for side in (before, after)]
    if mode == "circular":
        return _wrap_around(t, _crop(t, x, before, after), *grow)
    if any(amount != 0 for side in grow for amount in side):
        fill = None if value is None or value == 0 else t.tensor(value, x.dtype)
        x = t.node("pad", x, fill, fn=mode, before=grow[0], after=grow[1])
    return _crop(t, x, before, after)


@translates("aten.constant_pad_nd")
def _constant_pad(t: Translator, x: Value, amounts: Sequence[Dim], value: Operand) -> Value:
    return _pad(t, x, amounts, "constant", value)


@translates(*(f"aten.reflection_pad{n}d" for n in _SPATIAL_RANKS))
def _reflection_pad(t: Translator, x: Value, amounts: Sequence[Dim]) -> Value:
    return _pad(t, x, amounts, "reflect")


@translates(*(f"aten.replication_pad{n}d" for n in _SPATIAL_RANKS))
def _replication_pad(t: Translator, x: Value, amounts: Sequence[Dim]) -> Value:
    return _pad(t, x, amounts, "replicate")
