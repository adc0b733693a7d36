"""Softmax, and the norms that networks use as layers."""

import functools
import math
from collections.abc import Sequence

import torch

from lanewise._aten.nodes import TORCH_TYPES, dtype_of
from lanewise._aten.operands import (
    apply,
    at_least_1d,
    axis_of,
    choose,
    filled,
    finish,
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
    return finish(t, t.node("softmax", x, axis=axis, log=log))


translates("aten.softmax.int", "aten._softmax")(functools.partial(_softmax, False))
translates("aten.log_softmax.int", "aten._log_softmax")(functools.partial(_softmax, True))


@translates("aten._safe_softmax")
def _safe_softmax(t: Translator, x: Value, dim: int, dtype: object) -> Value:
    hidden = reduce(t, "prod", apply(t, "eq", x, -math.inf), dim)
    return finish(t, choose(t, hidden, 0, _softmax(False, t, x, dim), t.dtype))


def _as_rows(t: Translator, x: Value, axes: int) -> Value:
    """Joins the last axes into one."""
    return t.reshape(x, [*x.shape[: x.rank - axes], product(x.shape[x.rank - axes :])])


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
    return t.node("norm", x, weight, bias, fn="layer", axis=x.rank - len(shape), epsilon=epsilon)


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
    result = t.node("norm", x, weight, fn="rms", axis=x.rank - len(shape), epsilon=epsilon)
    return t.cast(result, t.dtype)


def _vectors(t: Translator, *values: Value | None) -> list[Value | None]:
    """Eager only counts the elements of a norm's numbers for each channel."""
    return [v if v is None or v.rank == 1 else t.reshape(v, [product(v.shape)]) for v in values]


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
    result = t.node(
        "group_norm",
        x,
        *_vectors(t, weight, bias),
        groups=groups,
        epsilon=epsilon,
        channels_first=True,
    )
    return t.cast(result, t.dtype)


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
    rows = t.reshape(x, [x.shape[0], groups, x.shape[1] // groups * product(x.shape[2:])])
    return [result, *_statistics(t, rows, epsilon)]


def _with_statistics(
    t: Translator,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    epsilon: float,
) -> Value:
    return t.node(
        "batch_norm",
        x,
        *_vectors(t, mean, variance, weight, bias),
        epsilon=epsilon,
        channels_first=True,
    )


def _with_batch_statistics(
    t: Translator, x: Value, weight: Value | None, bias: Value | None, epsilon: float
) -> list[Value]:
    """This is an instance norm of the whole batch as one image."""
    order = [1, 0, *range(2, x.rank)]
    channels = t.permute(x, order)
    image = t.reshape(channels, [1, x.shape[1], product(channels.shape[1:])])
    normal = _group_norm(t, image, x.shape[1], weight, bias, epsilon)
    result = t.permute(t.reshape(normal, channels.shape), order)
    return [result, *_statistics(t, image, epsilon)] if len(t.results) > 1 else [result]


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
