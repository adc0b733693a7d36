"""Reductions, running reductions, sorting and searching."""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from lanewise._aten.operands import (
    apply,
    at_least_1d,
    axis_of,
    choose,
    filled,
    finish,
    product,
    widened,
)
from lanewise._aten.registry import translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Dim, DType, Number, Value

Dims: TypeAlias = Sequence[int] | int | None


def reduce(t: Translator, fn: str, x: Value, dims: Dims, correction: Number | None = None) -> Value:
    """Keeps the axes. No dims means all of them."""
    x = at_least_1d(t, x)
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    axes = sorted(axis_of(x, dim) for dim in listed)
    return t.node("reduce", x, fn=fn, axes=axes, correction=correction)


def _dims_among(arguments: Sequence[object]) -> Dims:
    """Every overload that has dims gives them first; the rest is seen in the result's type."""
    first = arguments[0] if arguments else None
    return first if isinstance(first, list) or type(first) is int else None


def _in_result_type(fn: str, t: Translator, x: Value, *arguments: object) -> Value:
    # A mean that is asked for in a narrower type is rounded only at the end.
    x = widened(t, x) if fn == "mean" and x.dtype != t.dtype else t.cast(x, t.dtype)
    return finish(t, reduce(t, fn, x, _dims_among(arguments)))


def _position(fn: str, t: Translator, x: Value, dim: int | None, keep: bool) -> Value:
    return finish(t, reduce(t, fn, x, dim))


def _with_position(fn: str, t: Translator, x: Value, dim: int, keep: bool) -> list[Value]:
    return [t.reshape(reduce(t, name, x, dim), t.shape) for name in (fn, f"arg{fn}")]


def _logical(fn: str, t: Translator, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    x = t.cast(x, DType.BOOL)
    return finish(t, x if dims == [] else reduce(t, fn, x, dims))


_IN_RESULT_TYPE = {
    "sum": ["aten.sum", "aten.sum.dim_IntList"],
    "mean": ["aten.mean", "aten.mean.dim"],
    "prod": ["aten.prod", "aten.prod.dim_int"],
    "max": ["aten.max", "aten.amax"],
    "min": ["aten.min", "aten.amin"],
    "logsumexp": ["aten.logsumexp"],
}
for _fn, _names in _IN_RESULT_TYPE.items():
    translates(*_names)(functools.partial(_in_result_type, _fn))
for _fn in ("max", "min"):
    translates(f"aten.arg{_fn}")(functools.partial(_position, f"arg{_fn}"))
    translates(f"aten.{_fn}.dim")(functools.partial(_with_position, _fn))
translates("aten.any", "aten.any.dim", "aten.any.dims")(functools.partial(_logical, "sum"))
translates("aten.all", "aten.all.dim", "aten.all.dims")(functools.partial(_logical, "prod"))


@translates("aten.aminmax")
def _aminmax(t: Translator, x: Value, dim: int | None, keep: bool) -> list[Value]:
    return [finish(t, reduce(t, fn, x, dim)) for fn in ("min", "max")]


@translates("aten.var.correction")
def _var(t: Translator, x: Value, dims: Dims, correction: Number | None, keep: bool) -> Value:
    return finish(t, reduce(t, "variance", x, dims, 1 if correction is None else correction))


@translates("aten.std.correction")
def _std(t: Translator, x: Value, dims: Dims, correction: Number | None, keep: bool) -> Value:
    variance = reduce(t, "variance", widened(t, x), dims, 1 if correction is None else correction)
    return finish(t, t.unary("sqrt", variance))


@translates("aten.var_mean.correction")
def _var_mean(
    t: Translator, x: Value, dims: Dims, correction: Number | None, keep: bool
) -> list[Value]:
    return [_var(t, x, dims, correction, keep), finish(t, reduce(t, "mean", x, dims))]


@translates("aten.std_mean.correction")
def _std_mean(
    t: Translator, x: Value, dims: Dims, correction: Number | None, keep: bool
) -> list[Value]:
    return [_std(t, x, dims, correction, keep), finish(t, reduce(t, "mean", x, dims))]


def vector_norm(t: Translator, x: Value, order: Number, dims: Dims) -> Value:
    if order == 0:
        return reduce(t, "sum", t.cast(apply(t, "ne", x, 0), x.dtype), dims)
    if order == 2:
        return t.unary("sqrt", reduce(t, "sum", t.unary("square", x), dims))
    sizes = t.unary("abs", x)
    if order in (1, math.inf, -math.inf):
        return reduce(t, "sum" if order == 1 else "max" if order > 0 else "min", sizes, dims)
    return apply(t, "pow", reduce(t, "sum", apply(t, "pow", sizes, order), dims), 1 / order)


@translates("aten.linalg_vector_norm")
def _vector_norm(t: Translator, x: Value, order: Number, dims: Dims, *_: object) -> Value:
    return finish(t, vector_norm(t, widened(t, x), order, dims))


def _scan(fn: str, t: Translator, x: Value, dim: int, *_: object) -> Value:
    line = at_least_1d(t, t.cast(x, t.dtype))
    return finish(t, t.node("scan", line, fn=fn, axis=axis_of(x, dim)))


def _scan_with_position(fn: str, t: Translator, x: Value, dim: int) -> list[Value]:
    where = t.node("scan", at_least_1d(t, x), fn=f"arg{fn}", axis=axis_of(x, dim))
    return [_scan(fn, t, x, dim), t.reshape(where, t.shape)]


translates("aten.cumsum")(functools.partial(_scan, "sum"))
translates("aten.cumprod")(functools.partial(_scan, "prod"))
translates("aten.logcumsumexp")(functools.partial(_scan, "logsumexp"))
translates("aten.cummax")(functools.partial(_scan_with_position, "max"))
translates("aten.cummin")(functools.partial(_scan_with_position, "min"))


def _ranked(t: Translator, x: Value, dim: int, count: Dim | None, descending: bool) -> list[Value]:
    x, axis = at_least_1d(t, x), axis_of(x, dim)
    count = x.shape[axis] if count is None else count
    return t.nodes("sort", 2, x, axis=axis, count=count, descending=descending)


@translates("aten.sort")
def _sort(t: Translator, x: Value, dim: int, descending: bool) -> list[Value]:
    return [t.reshape(part, t.shape) for part in _ranked(t, x, dim, None, descending)]


@translates("aten.sort.stable")
def _stable_sort(t: Translator, x: Value, stable: bool, dim: int, descending: bool) -> list[Value]:
    return _sort(t, x, dim, descending)


@translates("aten.topk")
def _topk(t: Translator, x: Value, k: Dim, dim: int, largest: bool, ordered: bool) -> list[Value]:
    return [t.reshape(part, t.shape) for part in _ranked(t, x, dim, k if x.rank else 1, largest)]


@translates("aten.kthvalue")
def _kthvalue(t: Translator, x: Value, k: Dim, dim: int, keep: bool) -> list[Value]:
    ranked = _ranked(t, x, dim, k, descending=False)
    return [t.reshape(t.slice(part, axis_of(x, dim), k - 1, 1), t.shape) for part in ranked]


@translates("aten.median.dim")
def _median_along(t: Translator, x: Value, dim: int, keep: bool) -> list[Value]:
    x = at_least_1d(t, x)
    middle = _kthvalue(t, x, (x.shape[dim] + 1) // 2, dim, keep)
    if not x.dtype.is_float:
        return middle
    # The maximum is the first NaN, if there is one, and so then is the median.
    largest = _with_position("max", t, x, dim, keep)
    has_nan = t.unary("isnan", largest[0])
    return [choose(t, has_nan, a, b, a.dtype) for a, b in zip(largest, middle, strict=True)]


@translates("aten.median")
def _median(t: Translator, x: Value) -> Value:
    if 0 in x.shape:
        return filled(t, math.nan, t.dtype, [])
    return _median_along(t, t.reshape(x, [product(x.shape)]), 0, keep=False)[0]


@translates("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def _searchsorted(
    t: Translator,
    ordered: Value,
    wanted: Operand,
    narrow: bool,
    right: bool,
    side: str | None,
    order: Value | None,
) -> Value:
    """A binary search, unrolled: each step settles one bit of the answer."""
    axis, length = ordered.rank - 1, int(ordered.shape[-1])
    ordered = ordered if order is None else t.node("gather", ordered, order, axis=axis)
    keys = t.tensor(wanted, t.promoted(ordered, wanted))
    keys = keys if axis else t.reshape(keys, [product(keys.shape)])
    found = filled(t, 0, DType.I64, keys.shape)
    for bit in reversed(range(length.bit_length())):
        further = apply(t, "min", apply(t, "add", found, 1 << bit), length)
        before = t.node("gather", ordered, apply(t, "sub", further, 1), axis=axis)
        too_far = apply(t, "lt" if right or side == "right" else "le", keys, before)
        found = choose(t, too_far, found, further, DType.I64)
    return finish(t, found)


@translates("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def _bucketize(t: Translator, x: Operand, boundaries: Value, narrow: bool, right: bool) -> Value:
    return _searchsorted(t, boundaries, x, narrow, right, None, None)
