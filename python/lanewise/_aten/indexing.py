"""Operators that read or write where other tensors say."""

from collections.abc import Sequence
from typing import Any

from lanewise._aten.operands import (
    along,
    apply,
    at_least_1d,
    axis_of,
    choose,
    filled,
    finish,
    inverse,
    product,
    scaled,
    widened,
)
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.selection import columns, where_true
from lanewise._aten.translator import Operand, Translator
from lanewise._aten.views import cut, join, slice_indices, slice_start
from lanewise._graph import Dim, DType, Value

_MASKS = (DType.BOOL, DType.U8)
_REDUCTIONS = {
    "add": "sum",
    "mean": "sum",
    "multiply": "prod",
    "amax": "max",
    "amin": "min",
}


@translates("aten.embedding")
def _embedding(t: Translator, table: Value, indices: Value, *_: object) -> Value:
    return t.node("index", table, indices, axis=0)


@translates("aten.index_select")
def _index_select(t: Translator, x: Value, dim: int, indices: Value) -> Value:
    rows = t.node("index", at_least_1d(t, x), at_least_1d(t, indices), axis=axis_of(x, dim))
    return finish(t, rows)


@translates("aten.take")
def _take(t: Translator, x: Value, indices: Value) -> Value:
    return t.node("index", t.reshape(x, [product(x.shape)]), indices, axis=0, wrap=True)


@translates("aten.gather")
def _gather(t: Translator, x: Value, dim: int, indices: Value, sparse: bool) -> Value:
    if 0 in indices.shape:
        return filled(t, 0, t.dtype, t.shape)
    picked = t.node("gather", at_least_1d(t, x), at_least_1d(t, indices), axis=axis_of(x, dim))
    return finish(t, picked)


def _arrange(
    t: Translator, x: Value, indices: Sequence[Value | None]
) -> tuple[list[int], int, list[Value]]:
    """An order that makes the indexed axes neighbours, the first of them, and their indices."""
    spread: list[Value | None] = []
    for index in indices:
        spread += columns(t, where_true(t, index)) if index and index.dtype in _MASKS else [index]
    given = {axis: index for axis, index in enumerate(spread) if index is not None}
    if max(given) - min(given) < len(given):
        return list(range(x.rank)), min(given), list(given.values())
    return [*given, *(a for a in range(x.rank) if a not in given)], 0, list(given.values())


def _is_flag(index: Value | None) -> bool:
    return index is not None and index.dtype in _MASKS and index.rank == 0


def _with_flags_as_vectors(
    t: Translator, x: Value, indices: Sequence[Value | None]
) -> tuple[Value, list[Value | None]]:
    """A mask of rank 0 selects from a new axis of one element."""
    shape, axis = list(x.shape), 0
    for index in indices:
        if _is_flag(index):
            shape.insert(axis, 1)
        axis += max(index.rank, 1) if index and index.dtype in _MASKS else 1
    return t.reshape(x, shape), [at_least_1d(t, i) if i and _is_flag(i) else i for i in indices]


@translates("aten.index.Tensor", "aten._unsafe_index.Tensor")
def _index(t: Translator, x: Value, indices: Sequence[Value | None]) -> Value:
    if any(map(_is_flag, indices)):
        return _index(t, *_with_flags_as_vectors(t, x, indices))
    order, axis, given = _arrange(t, x, indices)
    return t.node("index", t.permute(x, order), *given, axis=axis, wrap=True)


@translates("aten._unsafe_masked_index")
def _masked_index(
    t: Translator, x: Value, mask: Value, indices: Sequence[Value | None], fill: Operand
) -> Value:
    """Indices may be out of range where the mask is false, so eager clamps them all."""
    if 0 in x.shape:
        return filled(t, fill, t.dtype, t.shape)
    clamped = [
        index and apply(t, "min", apply(t, "max", index, -length), length - 1)
        for index, length in zip(indices, x.shape, strict=False)
    ]
    return choose(t, mask, _index(t, x, clamped), fill, t.dtype)


def _without_leading_ones(t: Translator, x: Value) -> Value:
    shape = x.shape
    while shape[:1] == (1,):
        shape = shape[1:]
    return t.reshape(x, shape)


def _put_by_mask(
    t: Translator, x: Value, axis: int, mask: Value, values: Value, accumulate: bool
) -> Value | None:
    """Works where every selected place gets the same values, so that their number is moot."""
    trailing = x.rank - axis - mask.rank
    if values.rank > trailing:
        *leading, count = values.shape[: values.rank - trailing]
        if count != 1:
            return None
        after = values.shape[values.rank - trailing :]
        values = t.reshape(values, [*leading, *[1] * mask.rank, *after])
    written = t.binary("add", x, values) if accumulate else values
    return choose(t, t.reshape(mask, [*mask.shape, *[1] * trailing]), written, x, x.dtype)


def _put(
    t: Translator, op: str, fn: str, x: Value, values: Operand, *indices: Value, **attributes: int
) -> Value:
    """Sums and products of fp16 and bf16 are kept in fp32."""
    x = widened(t, x) if fn in ("sum", "prod") else x
    return t.node(op, x, t.tensor(values, x.dtype), *indices, fn=fn, **attributes)


@translates("aten.index_put", "aten._unsafe_index_put")
def _index_put(
    t: Translator, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    values = t.cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in _MASKS:
        chosen = _put_by_mask(t, x, *given[0], _without_leading_ones(t, values), accumulate)
        if chosen is not None:
            return chosen
    if any(map(_is_flag, indices)):
        return finish(t, _index_put(t, *_with_flags_as_vectors(t, x, indices), values, accumulate))
    order, axis, arranged = _arrange(t, x, indices)
    if values.rank > x.rank - len(arranged) + max(index.rank for index in arranged):
        values = _without_leading_ones(t, values)
    fn = "sum" if accumulate else "replace"
    result = _put(t, "index_put", fn, t.permute(x, order), values, *arranged, axis=axis, wrap=True)
    return t.cast(t.permute(result, inverse(order)), t.dtype)


def _put_slices(
    t: Translator, fn: str, x: Value, dim: int, indices: Value, values: Operand, wrap: bool = False
) -> Value:
    axis, x, indices = axis_of(x, dim), at_least_1d(t, x), at_least_1d(t, indices)
    return finish(t, _put(t, "index_put", fn, x, values, indices, axis=axis, wrap=wrap))


@translates("aten.put")
def _put_flat(t: Translator, x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    x, indices, source = (t.reshape(v, [product(v.shape)]) for v in (x, indices, source))
    return _put_slices(t, "sum" if accumulate else "replace", x, 0, indices, source, wrap=True)


@translates("aten.as_strided_scatter")
def _as_strided_scatter(t: Translator, x: Value, new: Value, *geometry: object) -> Value:
    places = t.reshape(t.node("iota", size=product(x.shape)), x.shape)
    return _put_flat(t, x, t.call("aten.as_strided", places, *geometry), new, accumulate=False)


@translates("aten.diagonal_scatter")
def _diagonal_scatter(
    t: Translator, x: Value, new: Value, offset: int, first: int, second: int
) -> Value:
    axes = [axis_of(x, first), axis_of(x, second)]
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    places = [slice_indices(t, max(start, 0), new.shape[-1], 1) for start in (-offset, offset)]
    result = _put(t, "index_put", "replace", t.permute(x, order), new, *places, axis=x.rank - 2)
    return t.permute(result, inverse(order))


@translates("aten.index_copy")
def _index_copy(t: Translator, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return _put_slices(t, "replace", x, dim, indices, source)


@translates("aten.index_fill.int_Scalar", "aten.index_fill.int_Tensor")
def _index_fill(t: Translator, x: Value, dim: int, indices: Value, value: Operand) -> Value:
    return _put_slices(t, "replace", x, dim, indices, value, wrap=True)


@translates("aten.index_add")
def _index_add(
    t: Translator, x: Value, dim: int, indices: Value, source: Value, alpha: Operand
) -> Value:
    return _put_slices(t, "sum", x, dim, indices, scaled(t, widened(t, source), alpha))


@translates("aten.slice_scatter", data_ints=True)
def _slice_scatter(
    t: Translator, x: Value, new: Value, dim: int, start: Dim | Value | None, end: object, step: Dim
) -> Value:
    axis, new = axis_of(x, dim), t.cast(new, x.dtype)
    count, length = new.shape[axis], x.shape[axis]
    if count == length:
        return new
    if not isinstance(start, Value):
        start = t.size("min", slice_start(t, start, length), length)
        # On the last axis index_put would move single elements.
        if step == 1 and axis == x.rank - 1 and isinstance(count, int):
            rest = cut(t, x, axis, start + count, length - start - count)
            return join(t, [cut(t, x, axis, 0, start), new, rest], axis)
    return _put_slices(t, "replace", x, axis, slice_indices(t, start, count, step), new, wrap=True)


@translates("aten.select_scatter", data_ints=True)
def _select_scatter(t: Translator, x: Value, new: Value, dim: int, index: Dim | Value) -> Value:
    place = t.tensor(index, DType.I64)
    return _put(t, "index_put", "replace", x, new, place, axis=axis_of(x, dim), wrap=True)


def _scatter_with(
    t: Translator, fn: str, x: Value, dim: int, indices: Value, source: Operand, keep: bool = True
) -> Value:
    axis, x, indices = axis_of(x, dim), at_least_1d(t, x), at_least_1d(t, indices)
    if 0 in indices.shape:
        return x
    if isinstance(source, Value) and source.rank:
        for i, length in enumerate(indices.shape):
            source = cut(t, source, i, 0, length)
    else:
        source = filled(t, source, x.dtype, indices.shape)
    return _put(t, "scatter", fn, x, source, indices, axis=axis, exclude_self=not keep)


@translates("aten.scatter.src", "aten.scatter.value")
def _scatter(t: Translator, x: Value, dim: int, indices: Value, source: Operand) -> Value:
    return finish(t, _scatter_with(t, "replace", x, dim, indices, source))


@translates("aten.scatter_add")
def _scatter_add(t: Translator, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return finish(t, _scatter_with(t, "sum", x, dim, indices, source))


@translates("aten.scatter.reduce", "aten.scatter.value_reduce", "aten.scatter_reduce.two")
def _scatter_reduce(
    t: Translator, x: Value, dim: int, indices: Value, source: Operand, how: str, keep: bool = True
) -> Value:
    result = _scatter_with(t, _REDUCTIONS.get(how, how), x, dim, indices, source, keep)
    if how == "mean":
        counts = _scatter_with(t, "sum", filled(t, 1, x.dtype, x.shape), dim, indices, 1, keep)
        result = t.binary("div" if x.dtype.is_float else "div_floor", result, counts)
    return finish(t, result)


@translates("aten.index_reduce")
def _index_reduce(
    t: Translator, x: Value, dim: int, indices: Value, source: Value, how: str, keep: bool
) -> Value:
    if keep and how != "mean":
        return _put_slices(t, _REDUCTIONS.get(how, how), x, dim, indices, source)
    source = at_least_1d(t, source)
    spread = along(t, at_least_1d(t, indices), axis_of(x, dim), source.rank)
    return _scatter_reduce(t, x, dim, t.broadcast(spread, source.shape), source, how, keep)


@translates("aten.masked_scatter")
def _masked_scatter(t: Translator, x: Value, mask: Value, source: Value) -> Value:
    chosen = t.reshape(t.broadcast(mask, t.shape), [product(t.shape)])
    ranks = t.node("scan", t.cast(chosen, DType.I64), fn="sum", axis=0)
    # Place 0 is a spare, for the elements that come before the first chosen one.
    supply = join(t, [filled(t, 0, x.dtype, [1]), t.reshape(source, [product(source.shape)])], 0)
    return choose(t, mask, finish(t, t.node("index", supply, ranks, axis=0)), x, x.dtype)


@translates("aten.embedding_bag.padding_idx")
def _embedding_bag_with_padding(t: Translator, table: Value, *rest: Any) -> list[Value | None]:
    """Here a negative padding index counts from the end; in the other overloads it means none."""
    padding = rest[-1]
    if padding is not None and padding < 0:
        if not isinstance(table.shape[0], int):
            raise Unsupported("its table's length varies", "count padding_idx from the start")
        rest = (*rest[:-1], padding + table.shape[0])
    return _embedding_bag(t, table, *rest)


@translates("aten.embedding_bag", "aten._embedding_bag", "aten._embedding_bag_forward_only")
def _embedding_bag(
    t: Translator,
    table: Value,
    indices: Value,
    offsets: Value,
    scale_gradients: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    last_offset_ends: bool,
    padding: int | None = None,
) -> list[Value | None]:
    if indices.rank != 1:
        raise Unsupported("its indices are not a vector", "flatten them and give offsets")
    fn = ("sum", "mean", "max")[mode]
    attributes = {"fn": fn, "padding": padding, "last_offset_ends": last_offset_ends}
    return [t.node("embedding_bag", table, indices, offsets, weights, **attributes), *[None] * 3]
