"""Operators whose result's shape depends on data."""

from lanewise._aten.operands import apply, at_least_1d, axis_of, choose, filled, inverse, product
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Translator
from lanewise._aten.views import cut, join
from lanewise._graph import Dim, DType, Value

_MOST_KEYS = 256  # each element of the slices that `unique` compares costs a sort


def _flat(t: Translator, x: Value) -> Value:
    return t.reshape(x, [product(x.shape)])


def _rows(t: Translator, x: Value, indices: Value, axis: int = 0) -> Value:
    return t.node("index", x, indices, axis=axis)


@translates("aten.nonzero", "aten.argwhere")
def where_true(t: Translator, mask: Value) -> Value:
    """[count, rank]. All that one mask selects shares one size, and so one segment."""
    if mask not in t.places:
        t.places[mask] = t.node("argwhere", mask)
    return t.places[mask]


def columns(t: Translator, x: Value) -> list[Value]:
    return [t.reshape(cut(t, x, 1, i, 1), x.shape[:1]) for i in range(int(x.shape[1]))]


@translates("aten.nonzero_numpy", "aten.where")
def _nonzero_by_axis(t: Translator, mask: Value) -> list[Value]:
    return columns(t, where_true(t, at_least_1d(t, mask)))


@translates("aten.nonzero_static")
def _nonzero_static(t: Translator, x: Value, size: Dim, fill: int) -> Value:
    found = t.node("nonzero", x, size=size)
    return found if fill == -1 else choose(t, apply(t, "lt", found, 0), fill, found, DType.I64)


@translates("aten.masked_select")
def _masked_select(t: Translator, x: Value, mask: Value) -> Value:
    shape = t.node("where", t.cast(mask, DType.BOOL), x, x).shape  # only for its broadcasting
    (chosen,) = _nonzero_by_axis(t, _flat(t, t.broadcast(mask, shape)))
    return _rows(t, _flat(t, t.broadcast(x, shape)), chosen)


def _sorted_order(t: Translator, table: Value) -> Value:
    """Of the rows, by stable sorts from the last column to the first."""
    count, width = table.shape
    if not isinstance(width, int) or width > _MOST_KEYS:
        raise Unsupported(
            f"it sorts slices whose size varies, or is over {_MOST_KEYS}",
            "find the unique values of a key for each slice",
        )
    order = None
    for column in reversed(columns(t, table)):
        keys = _rows(t, column, order) if order else column
        moves = t.nodes("sort", 2, keys, axis=0, count=count)[1]
        order = _rows(t, order, moves) if order else moves
    return order or t.node("iota", size=count)


def _unique(t: Translator, x: Value, dim: int | None, sorts: bool, *wanted: bool) -> list[Value]:
    """The first of each run of equal slices, the run of each slice, and the runs' lengths."""
    source, axis = (_flat(t, x), 0) if dim is None else (x, axis_of(x, dim))
    axes = [axis, *(other for other in range(source.rank) if other != axis)]
    source = t.permute(source, axes)
    count, *rest = source.shape
    table = t.reshape(source, [count, product(rest)])
    order = _sorted_order(t, table) if sorts else None
    table = _rows(t, table, order) if order else table
    first = t.size("min", count, 1)
    differs = t.binary("ne", *(cut(t, table, 0, start, count - first) for start in (first, 0)))
    differs = t.node("reduce", differs, fn="sum", axes=[1]) if rest else differs
    differs = t.reshape(differs, [count - first])
    is_start = join(t, [filled(t, True, DType.BOOL, [first]), differs], 0)
    (starts,) = _nonzero_by_axis(t, is_start)
    (runs,) = starts.shape
    values = t.permute(t.reshape(_rows(t, table, starts), [runs, *rest]), inverse(axes))
    run_of = apply(t, "sub", t.node("scan", t.cast(is_start, DType.I64), fn="sum", axis=0), 1)
    run_of = t.node("index_put", run_of, run_of, order, axis=0) if order else run_of
    ends = cut(t, join(t, [starts, filled(t, count, DType.I64, [1])], 0), 0, 1, runs)
    extras = [t.reshape(run_of, x.shape) if dim is None else run_of, t.binary("sub", ends, starts)]
    return [values] + [
        extra if is_wanted or dim is not None else filled(t, 0, DType.I64, [0])
        for extra, is_wanted in zip(extras, wanted, strict=False)
    ]


@translates("aten._unique", "aten._unique2")
def _unique_values(t: Translator, x: Value, ordered: bool, *wanted: bool) -> list[Value]:
    return _unique(t, x, None, True, *wanted)


@translates("aten.unique_dim")
def _unique_slices(t: Translator, x: Value, dim: int, ordered: bool, *wanted: bool) -> list[Value]:
    return _unique(t, x, dim, True, *wanted)


@translates("aten.unique_consecutive")
def _unique_consecutive(
    t: Translator, x: Value, with_inverse: bool, with_counts: bool, dim: int | None
) -> list[Value]:
    return _unique(t, x, dim, False, with_inverse, with_counts)


def _natural(t: Translator, x: Value, what: str) -> Value:
    """`x` as int64. A call in which it has a negative element fails."""
    x = t.cast(x, DType.I64)
    t.require_all(apply(t, "ge", x, 0), f"{t.name[-200:]}: {what} must not be negative")
    return x


def _tally(t: Translator, indices: Value, weights: Value, length: Dim) -> Value:
    zeros = filled(t, 0, weights.dtype, [length])
    return t.node("index_put", zeros, weights, indices, axis=0, fn="sum")


@translates("aten.repeat_interleave.Tensor")
def _repeated_positions(t: Translator, repeats: Value, size: Dim | None) -> Value:
    counts = _natural(t, repeats, "repeats")
    total = t.node("reduce", counts, fn="sum", axes=[0])
    if size is None:
        size = t.data_size(total)
    else:
        text = f"{t.name[-200:]}: output_size must be the sum of the repeats"
        t.require_all(apply(t, "eq", total, size), text)
    # A result is the number of runs that end at or before it.
    ends = _tally(t, t.node("scan", counts, fn="sum", axis=0), t.tensor(1, DType.I64), size + 1)
    return t.cast(t.node("scan", cut(t, ends, 0, 0, size), fn="sum", axis=0), repeats.dtype)


@translates("aten.repeat_interleave.self_Tensor")
def _repeat_interleave(
    t: Translator, x: Value, repeats: Value, dim: int | None, size: Dim | None
) -> Value:
    x = _flat(t, x) if dim is None or x.rank == 0 else x
    axis = axis_of(x, dim or 0)
    return _rows(t, x, _repeated_positions(t, t.broadcast(repeats, [x.shape[axis]]), size), axis)


@translates("aten.bincount")
def _bincount(t: Translator, x: Value, weights: Value | None, least: Dim) -> Value:
    x = _natural(t, x, "the elements that bincount counts")
    candidates = join(t, [x, filled(t, least - 1, DType.I64, [1])], 0)
    length = t.data_size(apply(t, "add", t.node("reduce", candidates, fn="max", axes=[0]), 1))
    return _tally(t, x, t.tensor(weights or 1, t.dtype), length)
