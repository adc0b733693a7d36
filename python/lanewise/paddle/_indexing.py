"""Slices, splits and look-ups. Slices of shapes are taken in NumPy."""

import itertools
import math
from collections.abc import Iterator

from lanewise._graph import NUMPY_TYPES, Value
from lanewise.paddle._call import BadOperator, Call, Operand, dims_of, translates

_MOST_PIECES = 4096


def _take(call: Call, x: Operand, axis: int, kept: range) -> Operand:
    if isinstance(x, Value):
        return call.graph.slice(x, axis, kept.start if kept else 0, len(kept), kept.step)
    return x.take(kept, axis) if kept else x[(slice(None),) * axis + (slice(0),)]


def _ranges(call: Call, x: Operand, first: int) -> Iterator[tuple[int, range]]:
    """The starts, the ends and the steps are attributes, or the inputs from `first` on."""
    axes = [call.axis("axes", axis, len(x.shape)) for axis in call.integers("axes")]
    starts, ends = call.integers("starts", None, first), call.integers("ends", None, first + 1)
    steps = call.integers("strides|steps", [], first + 2) or [1] * len(axes)
    if not len(axes) == len(starts) == len(ends) == len(steps):
        raise call.refuse("axes", "must be as many as the starts and the ends")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Both the older format's way to walk back to the start, and x[i] where i is -1.
        is_open = end == -1 and step < 0 and "strides" in call.operator.attributes
        is_open |= (start, end) == (-1, 0) and axis in call.integers("decrease_axis", [])
        yield axis, range(int(x.shape[axis]))[start : None if is_open else end : step]


def _without(call: Call, x: Operand, dropped: list[int]) -> Operand:
    return call.reshaped(x, [dim for axis, dim in enumerate(dims_of(x)) if axis not in dropped])


@translates("slice", "strided_slice")
def _slice(call: Call) -> Operand:
    x = call.operand(0)
    for axis, kept in _ranges(call, x, 1):
        x = _take(call, x, axis, kept)
    return _without(call, x, call.integers("decrease_axis", []))


@translates("set_value", "set_value_with_tensor")
def _write_slice(call: Call) -> Value:
    g, x = call.graph, call.value(0)
    has_tensor = call.operator.kind == "set_value_with_tensor"
    places = g.reshape(g.node("iota", size=math.prod(dims_of(x))), x.shape)
    for axis, kept in _ranges(call, x, 1 + has_tensor):
        places = call.as_value(_take(call, places, axis, kept))
    if has_tensor or call.has(4):
        values = g.cast(call.value(1 if has_tensor else 4), x.dtype)
    else:
        values = g.array(call.listed_values(NUMPY_TYPES[x.dtype]))
    # The values broadcast to the slice as Python's indexing would shape it.
    shape = dims_of(_without(call, places, call.integers("decrease_axes", [])))
    for axis in call.integers("none_axes", []):
        shape.insert(axis, 1)
    shape = [1] * (values.rank - len(shape)) + shape
    values, flat = g.broadcast(values, shape), g.reshape(x, [math.prod(dims_of(x))])
    return g.reshape(g.node("index_put", flat, values, g.reshape(places, shape), axis=0), x.shape)


def _pieces(call: Call, x: Operand, axis: int, sizes: list[int]) -> list[Operand]:
    if min(sizes, default=-1) < 0 or sum(sizes) != x.shape[axis]:
        raise ValueError(f"it cannot cut {x.shape[axis]} elements into {sizes}")
    starts = [0, *itertools.accumulate(sizes)]
    return [_take(call, x, axis, range(*ends)) for ends in itertools.pairwise(starts)]


def _equal_sizes(call: Call, length: int, count: int) -> list[int]:
    if not 0 < count <= _MOST_PIECES:
        raise call.refuse("num", f"must be from 1 to {_MOST_PIECES}")
    return [length // count] * count


@translates("split", "split_with_num")
def _split(call: Call) -> list[Operand]:
    x, is_even = call.operand(0), call.operator.kind == "split_with_num"
    axis = call.axis("axis", call.integer("axis", 0, 1 if is_even else 2), len(x.shape))
    length, count = int(x.shape[axis]), call.integer("num", 0)
    if count:
        return _pieces(call, x, axis, _equal_sizes(call, length, count))
    sizes = call.integers("sections", None, 1, _MOST_PIECES)
    return _pieces(call, x, axis, [length - sum(sizes) - 1 if n == -1 else n for n in sizes])


@translates("unbind", "unstack")
def _unbind(call: Call) -> list[Operand]:
    x = call.operand(0)
    axis = call.axis("axis", call.integer("axis", 0), len(x.shape))
    sizes = _equal_sizes(call, int(x.shape[axis]), int(x.shape[axis]))
    return [_without(call, piece, [axis]) for piece in _pieces(call, x, axis, sizes)]


@translates("flip")
def _flip(call: Call) -> Operand:
    x = call.operand(0)
    for given in call.integers("axis"):
        axis = call.axis("axis", given, len(x.shape))
        x = _take(call, x, axis, range(int(x.shape[axis]))[::-1])
    return x


@translates("roll")
def _roll(call: Call) -> Value:
    g, x, axes = call.graph, call.value(0), call.integers("axis", [])
    y = x if axes else g.reshape(x, [math.prod(dims_of(x))])
    for given, shift in zip(axes or [0], call.integers("shifts", None, 1), strict=True):
        axis = call.axis("axis", given, y.rank)
        length = int(y.shape[axis])
        moved = shift % max(length, 1)
        pieces = _pieces(call, y, axis, [length - moved, moved])
        y = g.node("concat", *map(call.as_value, reversed(pieces)), axis=axis)
    return g.reshape(y, x.shape)


@translates("gather", "index_select")
def _select(call: Call) -> Value:
    x, indices = call.value(0), call.value(1)
    if indices.rank == 2:  # a column
        indices = call.graph.reshape(indices, indices.shape[:1])
    axis = call.axis("axis|dim", call.integer("axis|dim", 0, 2), x.rank)
    return call.graph.node("index", x, indices, axis=axis, wrap=True)


@translates("gather_nd")
def _select_by_coordinates(call: Call) -> Value:
    x, places = call.value(0), call.value(1)
    if not places.rank or not 0 < int(places.shape[-1]) <= x.rank:
        raise BadOperator(f"its indices are {places}, which are not coordinates in {x}")
    last = places.rank - 1
    columns = _pieces(call, places, last, [1] * int(places.shape[-1]))
    indices = [call.as_value(_without(call, column, [last])) for column in columns]
    return call.graph.node("index", x, *indices, axis=0, wrap=True)
