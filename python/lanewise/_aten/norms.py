"""Softmax, and the norms that networks use as layers."""

import functools
import math
from collections.abc import Sequence

import torch

from lanewise._aten.nodes import TORCH_TYPES, dtype_of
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
    widened,
    working_type,
)
from lanewise._aten.reductions import reduce, vector_norm
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Translator
from lanewise._graph import Dim, Value


def _softmax(log: bool, t: Translator, x: Value, dim: int, *_: object) -> Value:
    axis, x = axis_of(x, dim), at_least_1d(t, t.cast(x, t.dtype))
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return finish(t, t.permute(t.node("softmax", t.permute(x, order), log=log), inverse(order)))


translates("aten.softmax.int", "aten._softmax")(functools.partial(_softmax, False))
translates("aten.log_softmax.int", "aten._log_softmax")(functools.partial(_softmax, True))


@translates("aten._safe_softmax")
def _safe_softmax(t: Translator, x: Value, dim: int, dtype: object) -> Value:
    hidden = reduce(t, "prod", apply(t, "eq", x, -math.inf), dim)
    return finish(t, choose(t, hidden, 0, _softmax(False, t, x, dim), t.dtype))


def _as_rows(t: Translator, x: Value, axes: int) -> Value:
    """Joins the last axes into one."""
    return t.reshape(x, [*x.shape[: x.rank - axes], product(x.shape[x.rank - axes :])])


def _norm(
    t: Translator, fn: str, x: Value, axes: int, vectors: Sequence[Value | None], epsilon: float
) -> Value:
    flat = [None if vector is None else _as_rows(t, vector, axes) for vector in vectors]
    return t.reshape(t.node("norm", _as_rows(t, x, axes), *flat, fn=fn, epsilon=epsilon), x.shape)


def _statistics(t: Translator, rows: Value, epsilon: float) -> list[Value]:
    """The second and third results of a native norm: each row's mean and inverse deviation."""
    rows = widened(t, rows)
    spread = t.unary("rsqrt", apply(t, "add", reduce(t, "variance", rows, -1), epsilon))
    return [
        t.reshape(t.cast(part, dtype_of(t.results[index].dtype)), t.shape_of(index))
        for index, part in enumerate((reduce(t, "mean", rows, -1), spread), 1)
    ]


@translates("aten.layer_norm")
def _layer_norm(
    t: Translator,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: object,
) -> Value:
    return _norm(t, "layer", x, len(shape), [weight, bias], epsilon)


@translates("aten.native_layer_norm")
def _native_layer_norm(
    t: Translator,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> list[Value]:
    result = _layer_norm(t, x, shape, weight, bias, epsilon)
    return [result, *_statistics(t, _as_rows(t, x, len(shape)), epsilon)]


@translates("aten.rms_norm")
def _rms_norm(
    t: Translator, x: Value, shape: Sequence[Dim], weight: Value | None, epsilon: float | None
) -> Value:
    if epsilon is None:
        epsilon = torch.finfo(TORCH_TYPES[working_type(x.dtype)]).eps
    return t.cast(_norm(t, "rms", x, len(shape), [weight], epsilon), t.dtype)


def _per_channel(t: Translator, x: Value, scale: Value | None, shift: Value | None) -> Value:
    if scale is None and shift is None:
        return x
    scale = filled(t, 1, x.dtype, x.shape[1:2]) if scale is None else scale
    shift = filled(t, 0, x.dtype, x.shape[1:2]) if shift is None else shift
    return t.node("affine", x, *(along(t, widened(t, v), 1, x.rank) for v in (scale, shift)))


def _groups(t: Translator, x: Value, groups: Dim) -> Value:
    return t.reshape(x, [x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])])


@translates("aten.group_norm")
def _group_norm(
    t: Translator,
    x: Value,
    groups: Dim,
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: object,
) -> Value:
    x = x if weight is None and bias is None else widened(t, x)
    normal = t.node("norm", _groups(t, x, groups), fn="layer", epsilon=epsilon)
    return t.cast(_per_channel(t, t.reshape(normal, x.shape), weight, bias), t.dtype)


@translates("aten.native_group_norm")
def _native_group_norm(
    t: Translator,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    pixels: Dim,
    groups: int,
    epsilon: float,
) -> list[Value]:
    result = _group_norm(t, x, groups, weight, bias, epsilon)
    return [result, *_statistics(t, _groups(t, x, groups), epsilon)]


def _with_statistics(
    t: Translator,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    epsilon: float,
) -> Value:
    scale = t.unary("rsqrt", apply(t, "add", widened(t, variance), epsilon))
    scale = scale if weight is None else apply(t, "mul", scale, weight)
    shift = t.binary("sub", widened(t, 0 if bias is None else bias), apply(t, "mul", scale, mean))
    return _per_channel(t, x, scale, shift)


def _with_batch_statistics(
    t: Translator, x: Value, weight: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    order = [1, 0, *range(2, x.rank)]
    channels = t.permute(widened(t, x), order)
    normal = t.permute(_norm(t, "layer", channels, x.rank - 1, [], epsilon), order)
    result = t.cast(_per_channel(t, normal, weight, bias), t.dtype)
    if len(t.results) == 1:
        return [result]
    return [result, *_statistics(t, _as_rows(t, channels, x.rank - 1), epsilon)]


@translates("aten._native_batch_norm_legit_no_training", "aten._batch_norm_no_update")
def _inference_batch_norm(
    t: Translator,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    result = _with_statistics(t, x, weight, bias, mean, variance, epsilon)
    unused = [filled(t, 0, dtype_of(empty.dtype), empty.shape) for empty in t.results[1:]]
    return [result, *unused]


@translates("aten._native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    t: Translator,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Value]:
    return _with_batch_statistics(t, x, weight, bias, epsilon)


def _running_norm(
    by_instance: bool,
    t: Translator,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    measure: bool,
    momentum: float,
    epsilon: float,
    cudnn: bool,
) -> Value:
    if mean is not None and variance is not None:
        if measure:
            raise Unsupported("it updates running statistics", "call model.eval() before exporting")
        return _with_statistics(t, x, weight, bias, mean, variance, epsilon)
    if by_instance:
        return _group_norm(t, x, x.shape[1], weight, bias, epsilon)
    return _with_batch_statistics(t, x, weight, bias, epsilon)[0]


translates("aten.batch_norm")(functools.partial(_running_norm, False))
translates("aten.instance_norm")(functools.partial(_running_norm, True))


@translates("aten._weight_norm")
def _weight_norm(t: Translator, direction: Value, length: Value, dim: int) -> Value:
    wide = widened(t, direction)
    others = [axis for axis in range(wide.rank) if dim == -1 or axis != axis_of(wide, dim)]
    norm = vector_norm(t, wide, 2, others) if others else t.unary("abs", wide)
    return t.cast(t.binary("mul", wide, t.binary("div", widened(t, length), norm)), t.dtype)
