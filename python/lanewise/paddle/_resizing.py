"""Resizing images. Where Paddle samples as the `resample` op does, that op is used."""

from functools import partial, reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import Value
from lanewise.paddle._call import BadOperator, Call, dims_of, translates
from lanewise.paddle._images import is_channels_first

Places: TypeAlias = NDArray[np.float32]
_LONGEST_SIDE = 1 << 20


def _target(call: Call, sides: list[int]) -> tuple[list[int], list[float]]:
    """The result's sides, and the scales that place its samples, or zeros."""
    scales = [0.0, 0.0]
    if call.has(2):
        return call.integers("SizeTensor", None, 2), scales
    given = [scale for scale in call.reals("scale", [], 3) if 0 < scale < _LONGEST_SIDE]
    if given:
        factors = [given[0], given[-1]]
        shape = [int(np.float32(n) * np.float32(f)) for n, f in zip(sides, factors, strict=True)]
        # The operators' first version has one scale, which serves only for the sides.
        scales = scales if isinstance(call.operator.attributes.get("scale"), float) else factors
    else:
        shape = [call.integer("out_h", 0), call.integer("out_w", 0)]
    return call.integers("OutSize", None, 1) if call.has(1) else shape, scales


def _places(side: int, count: int, scale: float, corners: bool, centred: bool) -> Places:
    """Where each sample lies, counted from the first pixel. A lone one ignores the scale."""
    ratio = np.float32(1 / scale) if scale else np.float32(side) / np.float32(count)
    if corners or count == 1:
        ratio = np.float32((side - 1) / (count - 1) if count > 1 else 0)
    shift = np.float32(0.5 * centred)
    return (np.arange(count, dtype=np.float32) + shift) * ratio - shift


def _pick(call: Call, x: Value, axis: int, places: Places) -> Value:
    indices = np.clip(places.astype(np.int64), 0, int(x.shape[axis]) - 1)
    return call.graph.node("index", x, call.graph.array(indices), axis=axis)


def _cubic(distance: Places) -> Places:
    """Keys' kernel with a = -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return np.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def _blend(call: Call, x: Value, axis: int, places: Places, is_cubic: bool) -> Value:
    g, terms = call.graph, []
    for offset in range(-1, 3) if is_cubic else range(2):
        pixels = np.floor(places) + offset
        distance = np.abs(places - pixels).reshape(-1, *[1] * (3 - axis))
        weights = g.cast(g.array(_cubic(distance) if is_cubic else 1 - distance), x.dtype)
        terms.append(g.binary("mul", _pick(call, x, axis, pixels), weights))
    return reduce(partial(g.binary, "add"), terms)


@translates("nearest_interp", "bilinear_interp", "bicubic_interp")
def _resize(call: Call) -> Value:
    x, first = call.value(0), is_channels_first(call)
    if x.rank != 4:
        raise BadOperator(f"its input is {x}, but must have four axes")
    axes = (2, 3) if first else (1, 2)
    sides = [dims_of(x)[axis] for axis in axes]
    shape, scales = _target(call, sides)
    if len(shape) != 2 or not 0 < min(*shape, *sides) <= max(*shape, *sides) <= _LONGEST_SIDE:
        raise ValueError(f"it cannot resize {sides} to {shape}")
    if shape == sides:
        return x

    fn = {"nearest_interp": "nearest", "bilinear_interp": "linear"}.get(call.operator.kind, "cubic")
    corners = call.flag("align_corners", True)
    centred = not corners and fn != "nearest"
    centred &= fn == "cubic" or call.choice("align_mode", 1, (0, 1)) == 0
    each_axis = list(zip(scales, sides, shape, strict=True))
    if fn == "nearest":
        is_usual = not corners and all(m % n == 0 and s in (0, m / n) for s, n, m in each_axis)
    else:
        # `resample` centres a lone sample, and does not blend along a side that stays as it is.
        odd = (m == 1 or (m == n and s not in (0, 1)) for s, n, m in each_axis)
        is_usual = corners or (centred and not any(odd))
    if is_usual:
        return call.graph.node(
            "resample",
            x,
            fn=fn,
            shape=shape,
            scales=scales,
            align_corners=corners,
            channels_first=first,
        )
    for axis, (scale, side, count) in zip(axes, each_axis, strict=True):
        places = _places(side, count, scale, corners, centred)
        if fn == "nearest":
            x = _pick(call, x, axis, places + np.float32(0.5 * corners))
        else:
            x = _blend(call, x, axis, places, fn == "cubic")
    return x
