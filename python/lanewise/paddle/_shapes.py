"""Operators that rearrange tensors. On shapes, which are known beforehand, they work in NumPy."""

import math

import numpy as np

from lanewise._graph import FROM_NUMPY, Value
from lanewise._library import MAX_RANK
from lanewise.paddle._call import Call, Operand, dims_of, translates

_MOST_INPUTS = 64  # of a node


@translates("assign")
def _assign(call: Call) -> object:
    return call.operand(0)


@translates("combine")
def _combine(call: Call) -> object:
    return [call.operand(position) for position in range(len(call.operands))]


@translates("builtin.split")
def _unpack(call: Call) -> tuple[Operand, ...]:
    return tuple(call.operand_list(0))


@translates("builtin.slice")
def _pick(call: Call) -> Operand:
    operands = call.operand_list(0)
    return operands[call.axis("index", call.integer("index"), len(operands))]


@translates("cast")
def _cast(call: Call) -> Value:
    return call.graph.cast(call.value(0), FROM_NUMPY[call.given_dtype("out_dtype|dtype")])


@translates("reshape")
def _reshape(call: Call) -> Operand:
    x, shape = call.operand(0), call.integers("shape", None, 1)
    dims = dims_of(x)
    if shape.count(-1) > 1 or min(shape, default=0) < -1 or 0 in shape[len(dims) :]:
        raise call.refuse("shape", "may have one -1, and a 0 only where the input has an axis")
    shape = [dim or dims[axis] for axis, dim in enumerate(shape)]
    known = -math.prod(shape)
    return call.reshaped(x, [math.prod(dims) // max(known, 1) if d < 0 else d for d in shape])


@translates("flatten")
def _flatten(call: Call) -> Operand:
    dims = dims_of(call.operand(0)) or [1]
    start = call.axis("start_axis", call.integer("start_axis", 1), len(dims))
    end = call.axis("stop_axis", call.integer("stop_axis", 1), len(dims)) + 1
    if end <= start:
        raise call.refuse("stop_axis", "must not come before start_axis")
    return call.reshaped(call.operand(0), [*dims[:start], math.prod(dims[start:end]), *dims[end:]])


@translates("flatten2")
def _as_matrix(call: Call) -> Operand:
    dims = dims_of(call.operand(0))
    cut = call.axis("axis", call.integer("axis", 1), len(dims) + 1)
    return call.reshaped(call.operand(0), [math.prod(dims[:cut]), math.prod(dims[cut:])])


@translates("squeeze")
def _squeeze(call: Call) -> Operand:
    dims = dims_of(call.operand(0))
    given = [call.axis("axes|axis", axis, len(dims)) for axis in call.integers("axes|axis", [], 1)]
    kept = [dim for axis, dim in enumerate(dims) if dim != 1 or (given and axis not in given)]
    return call.reshaped(call.operand(0), kept)


@translates("unsqueeze")
def _unsqueeze(call: Call) -> Operand:
    dims = dims_of(call.operand(0))
    for axis in call.integers("axes|axis", None, 1):
        dims.insert(call.axis("axes|axis", axis, len(dims) + 1), 1)
    return call.reshaped(call.operand(0), dims)


@translates("transpose")
def _transpose(call: Call) -> Value:
    x = call.value(0)
    order = [call.axis("perm|axis", axis, x.rank) for axis in call.integers("perm|axis")]
    if sorted(order) != list(range(x.rank)):
        raise call.refuse("perm|axis", f"must name each of {x.rank} axes once")
    return call.graph.permute(x, order)


@translates("expand", "expand_as")
def _expand(call: Call) -> Value:
    x = call.value(0)
    if call.operator.kind == "expand_as" and call.has(1):
        shape = dims_of(call.operand(1))
    else:
        shape = call.integers("shape|target_shape", None, 1)
    dims = [1] * (len(shape) - x.rank) + dims_of(x)
    return call.graph.broadcast(x, [d if n == -1 else n for d, n in zip(dims, shape, strict=True)])


@translates("tile")
def _tile(call: Call) -> Value:
    g, x, times = call.graph, call.value(0), call.integers("repeat_times|expand_times", None, 1)
    x = g.reshape(x, [1] * (len(times) - x.rank) + dims_of(x))
    for axis, count in enumerate(times, x.rank - len(times)):
        outer, (length, *inner) = dims_of(x)[:axis], dims_of(x)[axis:]
        copies = g.broadcast(
            g.reshape(x, [*outer, 1, length, *inner]), [*outer, count, length, *inner]
        )
        x = g.reshape(copies, [*outer, count * length, *inner])
    return x


def _joined(call: Call, parts: list[Operand], axis: int) -> Operand:
    axis = call.axis("axis", axis, len(parts[0].shape))
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and sum(array.size for array in arrays) <= MAX_RANK:
        return np.concatenate(arrays, axis)
    values = [call.as_value(part) for part in parts]
    while len(values) > _MOST_INPUTS:
        values[:_MOST_INPUTS] = [call.graph.node("concat", *values[:_MOST_INPUTS], axis=axis)]
    return call.graph.node("concat", *values, axis=axis)


@translates("concat")
def _concat(call: Call) -> Operand:
    return _joined(call, call.operand_list(0), call.integer("axis", 0, 1))


@translates("stack")
def _stack(call: Call) -> Operand:
    parts = call.operand_list(0)
    dims = dims_of(parts[0])
    if any(dims_of(part) != dims for part in parts):
        raise ValueError("its inputs differ in shape")
    axis = call.axis("axis", call.integer("axis", 0), len(dims) + 1)
    dims.insert(axis, 1)
    return _joined(call, [call.reshaped(part, dims) for part in parts], axis)
