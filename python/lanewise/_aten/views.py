"""Operators that rearrange, cut and join tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from lanewise._aten.nodes import example, is_assertion
from lanewise._aten.operands import (
    apply,
    axis_of,
    choose,
    filled,
    from_start,
    positions,
    product,
    scaled,
)
from lanewise._aten.registry import Unsupported, operator_name, translates
from lanewise._aten.short_slices import claim_length, too_small
from lanewise._aten.symbols import is_data
from lanewise._aten.translator import Translator
from lanewise._graph import Dim, Size, Value

_MAX_INPUTS = 64


@translates(
    *("aten.view", "aten._unsafe_view", "aten.reshape", "aten._reshape_alias", "aten.view_as"),
    *("aten.reshape_as", "aten.flatten.using_ints", "aten.unflatten.int", "aten.unsqueeze"),
    *("prims.squeeze", "prims.split_dim", "prims.collapse_view", "prims.view_of"),
)
def _reshape(t: Translator, x: Value, *_: object) -> Value:
    return t.reshape(x, t.shape)


def _ignores_leading_axes(node: fx.Node) -> bool:
    """Whether all that comes of the tensor is the same if it lacks leading axes of one element."""

    def ignores(user: fx.Node) -> bool:
        name = operator_name(user.target).removesuffix("_copy")
        if name in ("aten.view", "aten.reshape", "aten._unsafe_view") or is_assertion(user):
            return True
        is_elementwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
        is_layer = name == "aten.linear" and user.args[0] is node and example(node).dim() > 1
        return (is_elementwise or is_layer) and _ignores_leading_axes(user)

    return all(map(ignores, node.users))


@translates("aten.squeeze", "aten.squeeze.dim", "aten.squeeze.dims")
def _squeeze(t: Translator, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    """Torch keeps a varying axis, where eager would drop it in a call that makes it 1."""
    dims = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
    for axis in [axis_of(x, dim) for dim in dims if x.rank]:
        if isinstance(length := x.shape[axis], Size):
            leads = all(dim == 1 for dim in x.shape[:axis])
            if not (leads and t.current and _ignores_leading_axes(t.current)):
                t.require("ne", length, 1, too_small(t, f"keeps axis {axis}"))
    return t.reshape(x, t.shape)


@translates("aten.expand", "aten.expand_as", "aten.broadcast_to")
def _expand(t: Translator, x: Value, *_: object) -> Value:
    return t.broadcast(x, t.shape)


@translates("prims.broadcast_in_dim")
def _broadcast_in_dim(t: Translator, x: Value, shape: Sequence[Dim], axes: Sequence[int]) -> Value:
    own = dict(zip(axes, x.shape, strict=True))
    return t.broadcast(t.reshape(x, [own.get(axis, 1) for axis in range(len(shape))]), shape)


@translates("aten.permute", "prims.transpose")
def _permute(t: Translator, x: Value, dims: Sequence[int]) -> Value:
    return t.permute(x, [axis_of(x, dim) for dim in dims])


@translates("aten.transpose.int")
def transpose(t: Translator, x: Value, first: int, second: int) -> Value:
    a, b = axis_of(x, first), axis_of(x, second)
    return t.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def _shuffled(t: Translator, x: Value, parts: Sequence[Dim], order: Sequence[int]) -> Value:
    """Splits the last three axes into five, and joins them in another order."""
    batch = x.rank - 3
    split = t.reshape(x, [*x.shape[:batch], *parts])
    return t.reshape(t.permute(split, [*range(batch), *(batch + i for i in order)]), t.shape)


@translates("aten.pixel_shuffle")
def _pixel_shuffle(t: Translator, x: Value, factor: int) -> Value:
    return _shuffled(t, x, [t.shape[-3], factor, factor, *x.shape[-2:]], (0, 3, 1, 4, 2))


@translates("aten.pixel_unshuffle")
def _pixel_unshuffle(t: Translator, x: Value, factor: int) -> Value:
    height, width = t.shape[-2:]
    return _shuffled(t, x, [x.shape[-3], height, factor, width, factor], (0, 2, 4, 1, 3))


@translates("aten.t", "aten.numpy_T")
def _reverse_axes(t: Translator, x: Value) -> Value:
    return t.permute(x, range(x.rank)[::-1])


def cut(t: Translator, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    return t.slice(x, axis, start, length, step)


def slice_start(t: Translator, start: Dim | None, length: Dim) -> Dim:
    """A slice that starts past the end is empty, so only the near end needs a limit."""
    if isinstance(start, Size):
        return t.size("max", from_start(t, start, length), 0)
    if not start or start > 0:
        return min(start or 0, 1 << 40)
    return t.size("max", length + max(start, -(1 << 40)), 0)


def slice_indices(t: Translator, start: Dim | Value, count: Dim, step: Dim) -> Value:
    steps = scaled(t, t.node("iota", size=count), step)
    return steps if start == 0 else apply(t, "add", steps, start)


def _slice_end(t: Translator, end: Dim | None, length: Dim) -> Dim:
    if isinstance(end, Size):
        return t.size("min", from_start(t, end, length), length)
    if end is None or end >= 1 << 40:
        return length
    return length + max(end, -(1 << 40)) if end < 0 else t.size("min", end, length)


@translates("aten.slice.Tensor", data_ints=True)
def _slice(
    t: Translator,
    x: Value,
    dim: int,
    start: Dim | Value | None,
    end: Dim | Value | None,
    step: Dim,
) -> Value:
    axis = axis_of(x, dim)
    if is_data(t.results[0].shape[axis]):
        start, end, step = t.as_sizes([start, end, step], t.examples[2:])
    if not isinstance(start, Value) and not isinstance(end, Value):
        span = _slice_end(t, end, x.shape[axis]) - slice_start(t, start, x.shape[axis])
        step = min(step, 1 << 40) if isinstance(step, int) else step
        claim_length(t, axis, (t.size("max", span, 0) + step - 1) // step)
    return _take_slice(t, x, axis, start, step)


def _take_slice(t: Translator, x: Value, axis: int, start: Dim | Value | None, step: Dim) -> Value:
    length = t.shape[axis]
    if not isinstance(start, Value):
        start = slice_start(t, start, x.shape[axis])
        if isinstance(step, int):
            return cut(t, x, axis, start, length, 1 if length in (0, 1) else step)
    return t.node("index", x, slice_indices(t, start, length, step), axis=axis, wrap=True)


@translates("aten.narrow", data_ints=True)
def _narrow(t: Translator, x: Value, dim: int, start: Dim | Value, length: object) -> Value:
    return _take_slice(t, x, axis_of(x, dim), start, 1)


@translates("aten.select.int", data_ints=True)
def _select(t: Translator, x: Value, dim: int, index: Dim | Value) -> Value:
    axis = axis_of(x, dim)
    if isinstance(index, Value):
        return t.node("index", x, index, axis=axis, wrap=True)
    one = cut(t, x, axis, from_start(t, index, x.shape[axis]), 1)
    return t.reshape(one, x.shape[:axis] + x.shape[axis + 1 :])


@translates("aten.split.Tensor", "aten.split.sizes", "aten.split_with_sizes")
def _split(t: Translator, x: Value, sizes: object, dim: int) -> list[Value]:
    axis = axis_of(x, dim)
    parts: list[Value] = []
    start: Dim = 0
    for index in range(len(t.results)):
        length = t.shape_of(index)[axis]
        parts.append(cut(t, x, axis, start, length))
        start += length
    return parts


@translates("aten.chunk")
def _chunk(t: Translator, x: Value, count: int, dim: int) -> list[Value]:
    """An axis that is too short gives fewer parts, unless it is empty."""
    parts, axis = _split(t, x, count, dim), axis_of(x, dim)
    least = t.size("min", x.shape[axis], 1)
    t.require("le", least, parts[-1].shape[axis], too_small(t, f"has {len(parts)} parts"))
    return parts


@translates("aten.unbind.int")
def _unbind(t: Translator, x: Value, dim: int) -> list[Value]:
    return [_select(t, x, dim, index) for index in range(len(t.results))]


def join(t: Translator, parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) > _MAX_INPUTS:
        starts = range(0, len(parts), _MAX_INPUTS)
        return join(t, [join(t, parts[i : i + _MAX_INPUTS], axis) for i in starts], axis)
    return parts[0] if len(parts) == 1 else t.node("concat", *parts, axis=axis)


@translates("aten.cat", "aten.concat", "aten.concatenate")
def _cat(t: Translator, tensors: Sequence[Value], dim: int) -> Value:
    # An empty vector may be joined to anything.
    parts = [t.cast(x, t.dtype) for x in tensors if x.shape != (0,)]
    return join(t, parts, axis_of(parts[0], dim)) if parts else filled(t, 0, t.dtype, t.shape)


@translates("aten.stack")
def _stack(t: Translator, tensors: Sequence[Value], dim: int) -> Value:
    axis = dim % len(t.shape)
    parts = [t.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]]) for x in tensors]
    return _cat(t, parts, axis)


@translates("aten.repeat", "aten.tile")
def _repeat(t: Translator, x: Value, repeats: Sequence[Dim]) -> Value:
    rank = len(t.shape)
    counts = [*[1] * (rank - len(repeats)), *repeats]
    axes: list[tuple[Dim, Dim]] = []
    for count, dim in zip(counts, [*[1] * (rank - x.rank), *x.shape], strict=True):
        axes += [pair for pair in ((1, count), (dim, dim)) if pair != (1, 1)]
    spread = t.broadcast(t.reshape(x, [own for own, _ in axes]), [full for _, full in axes])
    return t.reshape(spread, t.shape)


def interleave(t: Translator, x: Value, axis: int, count: Dim) -> Value:
    """Repeats each position of an axis."""
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = t.broadcast(t.reshape(x, [*before, 1, *after]), [*before, count, *after])
    return t.reshape(spread, [*before[:-1], before[-1] * count, *after])


@translates("aten.repeat_interleave.self_int")
def _repeat_interleave(t: Translator, x: Value, count: Dim, dim: int | None, size: object) -> Value:
    x = t.reshape(x, [product(x.shape)]) if dim is None or x.rank == 0 else x
    return interleave(t, x, axis_of(x, dim or 0), count)


@translates("aten.flip", "prims.rev")
def _flip(t: Translator, x: Value, dims: Sequence[int]) -> Value:
    for axis in [axis_of(x, dim) for dim in dims if x.rank]:
        x = t.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@translates("aten.roll")
def _roll(t: Translator, x: Value, shifts: Sequence[Dim], dims: Sequence[int]) -> Value:
    x = x if dims and x.rank else t.reshape(x, [product(x.shape)])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(x, dim)
        length = x.shape[axis]
        moved = shift % t.size("max", length, 1)
        kept = length - moved
        x = join(t, [cut(t, x, axis, kept, moved), cut(t, x, axis, 0, kept)], axis)
    return t.reshape(x, t.shape)


def _dense_strides(x: Value) -> list[Dim]:
    return [product(x.shape[axis + 1 :]) for axis in range(x.rank)]


@translates("aten.as_strided")
def _as_strided(
    t: Translator, x: Value, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> Value:
    # The strides address the input's storage, so put its axes in the order that they have there.
    source = t.examples[0]
    order = sorted(range(x.rank), key=lambda axis: -optimization_hint(source.stride(axis)))
    for place, axis in enumerate(order):
        dense = source.stride(axis) == product([source.shape[a] for a in order[place + 1 :]])
        if x.shape[axis] != 1 and not statically_known_true(dense):
            raise Unsupported("it addresses a tensor that has gaps", "call contiguous() before it")
    start = 0 if offset is None else offset - t.symbols.dim(source.storage_offset())
    return t.node("restride", t.permute(x, order), shape=shape, strides=strides, offset=start)


@translates("aten.unfold")
def _unfold(t: Translator, x: Value, dim: int, size: int, step: int) -> Value:
    axis, strides = axis_of(x, dim), _dense_strides(x)
    within = strides[axis] if x.rank else 1
    t.require("le", size, x.shape[axis] if x.rank else 1, too_small(t, "has room for a window"))
    strides = [stride * step if i == axis else stride for i, stride in enumerate(strides)]
    return t.node("restride", x, shape=t.shape, strides=[*strides, within])


@translates("aten.diagonal")
def _diagonal(t: Translator, x: Value, offset: int, first: int, second: int) -> Value:
    a, b, strides = axis_of(x, first), axis_of(x, second), _dense_strides(x)
    others = [stride for axis, stride in enumerate(strides) if axis not in (a, b)]
    start = abs(offset) * strides[b if offset > 0 else a]
    return t.node(
        "restride", x, shape=t.shape, strides=[*others, strides[a] + strides[b]], offset=start
    )


def _triangle(fn: str, t: Translator, x: Value, diagonal: Dim) -> Value:
    limits = apply(t, "add", positions(t, x, x.rank - 2), diagonal)
    return choose(t, t.binary(fn, positions(t, x, x.rank - 1), limits), x, 0, x.dtype)


translates("aten.tril")(functools.partial(_triangle, "le"))
translates("aten.triu")(functools.partial(_triangle, "ge"))
