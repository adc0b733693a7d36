"""Operators that rearrange tensors. On shapes, which are known beforehand, they work in NumPy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise._graph import FROM_NUMPY, Value
from lanewise._library import MAX_RANK
from lanewise.paddle._call import Call, Operand, translates
from lanewise.paddle._program import dtype_named
from lanewise.paddle._protobuf import dtype_numbered


def _dims(operand: Operand) -> list[int]:
    return [int(dim) for dim in operand.shape]


def _reshaped(call: Call, x: Operand, shape: Sequence[int]) -> Operand:
    return call.graph.reshape(x, shape) if isinstance(x, Value) else x.reshape(shape)


def _dtype(call: Call, name: str) -> np.dtype[Any]:
    given = call.operator.attributes.get(name)
    try:
        return dtype_numbered(given) if isinstance(given, int) else dtype_named(given)
    except ValueError:
        raise call.refuse(name, "must be a real type of 8 to 64 bits, and not bfloat16") from None


@translates("assign")
def _assign(call: Call) -> object:
    return call.operand(0)


@translates("combine")
def _combine(call: Call) -> object:
    return [call.operand(position) for position in range(len(call.operands))]


@translates("full")
def _full(call: Call) -> Operand:
    shape, dtype = call.integers("shape"), _dtype(call, "dtype")
    if min(shape, default=0) < 0:
        raise call.refuse("shape", "must have no negative size")
    text = call.operator.attributes.get("str_value")
    value = float(text) if text and isinstance(text, str) else call.real("value")
    if 0 < math.prod(shape) <= MAX_RANK:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.full(shape, value, dtype)
    return call.graph.broadcast(call.graph.tensor(value, FROM_NUMPY[dtype]), shape)


@translates("full_int_array")
def _full_int_array(call: Call) -> Operand:
    return np.array(call.integers("value"), np.int64)


@translates("shape", "shape64")
def _shape(call: Call) -> Operand:
    return np.array(_dims(call.operand(0)), np.int32 if call.operator.kind == "shape" else np.int64)


@translates("cast")
def _cast(call: Call) -> Operand:
    x = call.operand(0)
    dtype = _dtype(call, "out_dtype" if "out_dtype" in call.operator.attributes else "dtype")
    if isinstance(x, np.ndarray) and x.dtype.kind == dtype.kind == "i":
        return x.astype(dtype)
    return call.graph.cast(call.value(0), FROM_NUMPY[dtype])


@translates("reshape")
def _reshape(call: Call) -> Operand:
    x, shape = call.operand(0), call.integers("shape", None, 1)
    dims = _dims(x)
    if shape.count(-1) > 1 or min(shape, default=0) < -1 or 0 in shape[len(dims) :]:
        raise call.refuse("shape", "may have one -1, and a 0 only where the input has an axis")
    shape = [dim or dims[axis] for axis, dim in enumerate(shape)]
    known = -math.prod(shape)
    return _reshaped(call, x, [math.prod(dims) // max(known, 1) if d < 0 else d for d in shape])


@translates("flatten")
def _flatten(call: Call) -> Operand:
    dims = _dims(call.operand(0)) or [1]
    start = call.axis("start_axis", call.integer("start_axis", 1), len(dims))
    end = call.axis("stop_axis", call.integer("stop_axis", 1), len(dims)) + 1
    if end <= start:
        raise call.refuse("stop_axis", "must not come before start_axis")
    return _reshaped(
        call, call.operand(0), [*dims[:start], math.prod(dims[start:end]), *dims[end:]]
    )


@translates("squeeze")
def _squeeze(call: Call) -> Operand:
    dims = _dims(call.operand(0))
    given = [call.axis("axes|axis", axis, len(dims)) for axis in call.integers("axes|axis", [], 1)]
    kept = [dim for axis, dim in enumerate(dims) if dim != 1 or (given and axis not in given)]
    return _reshaped(call, call.operand(0), kept)


@translates("unsqueeze")
def _unsqueeze(call: Call) -> Operand:
    dims = _dims(call.operand(0))
    for axis in call.integers("axes|axis", None, 1):
        dims.insert(call.axis("axes|axis", axis, len(dims) + 1), 1)
    return _reshaped(call, call.operand(0), dims)


@translates("transpose")
def _transpose(call: Call) -> Value:
    x = call.value(0)
    order = [call.axis("perm|axis", axis, x.rank) for axis in call.integers("perm|axis")]
    if sorted(order) != list(range(x.rank)):
        raise call.refuse("perm|axis", f"must name each of {x.rank} axes once")
    return call.graph.permute(x, order)


@translates("slice")
def _slice(call: Call) -> Operand:
    x = call.operand(0)
    axes = [call.axis("axes", axis, len(x.shape)) for axis in call.integers("axes")]
    starts, ends = call.integers("starts", None, 1), call.integers("ends", None, 2)
    if not len(axes) == len(starts) == len(ends):
        raise call.refuse("axes", "must be as many as the starts and the ends")
    for axis, start, end in zip(axes, starts, ends, strict=True):
        kept = range(int(x.shape[axis]))[start:end]
        if isinstance(x, Value):
            x = call.graph.slice(x, axis, kept.start, len(kept))
        else:
            x = x[(slice(None),) * axis + (slice(start, end),)]
    dropped = call.integers("decrease_axis", [])
    return _reshaped(call, x, [dim for axis, dim in enumerate(_dims(x)) if axis not in dropped])


def _joined(call: Call, parts: list[Operand], axis: int) -> Operand:
    axis = call.axis("axis", axis, len(parts[0].shape))
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and sum(array.size for array in arrays) <= MAX_RANK:
        return np.concatenate(arrays, axis)
    return call.graph.node("concat", *map(call.as_value, parts), axis=axis)


@translates("concat")
def _concat(call: Call) -> Operand:
    return _joined(call, call.operand_list(0), call.integer("axis", 0, 1))


@translates("stack")
def _stack(call: Call) -> Operand:
    parts = call.operand_list(0)
    dims = _dims(parts[0])
    if any(_dims(part) != dims for part in parts):
        raise ValueError("its inputs differ in shape")
    axis = call.axis("axis", call.integer("axis", 0), len(dims) + 1)
    dims.insert(axis, 1)
    return _joined(call, [_reshaped(call, part, dims) for part in parts], axis)
