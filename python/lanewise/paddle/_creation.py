"""Operators that make tensors from attributes and shapes."""

import math
from typing import Any

import numpy as np

from lanewise._graph import FROM_NUMPY, NUMPY_TYPES, DType, Value
from lanewise._library import MAX_RANK
from lanewise.paddle._call import Call, Operand, dims_of, translates


def _filled(call: Call, shape: list[int], dtype: np.dtype[Any], position: int | None) -> Operand:
    """The value is an attribute, or the input at `position`."""
    if min(shape, default=0) < 0:
        raise call.refuse("shape", "must have no negative size")
    g = call.graph
    if position is not None and call.has(position):
        value = g.cast(g.reshape(call.value(position), []), FROM_NUMPY[dtype])
        return g.broadcast(value, shape)
    text = call.operator.attributes.get("str_value")
    number = float(text) if text and isinstance(text, str) else call.real("value", 0)
    if math.prod(shape) <= MAX_RANK and 0 not in shape:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.full(shape, number, dtype)
    return g.broadcast(g.tensor(number, FROM_NUMPY[dtype]), shape)


@translates("full", "full_with_tensor")
def _full(call: Call) -> Operand:
    return _filled(call, call.integers("shape", None, 1), call.given_dtype("dtype"), 0)


@translates("full_like")
def _full_like(call: Call) -> Operand:
    x, dtype = call.value(0), call.dtype("dtype")
    return _filled(call, dims_of(x), NUMPY_TYPES[x.dtype] if dtype is None else dtype, 1)


@translates("full_batch_size_like")
def _full_like_batch(call: Call) -> Operand:
    shape, dims = [*call.integers("shape")], dims_of(call.operand(0))
    source = call.axis("input_dim_idx", call.integer("input_dim_idx", 0), len(dims))
    shape[call.axis("output_dim_idx", call.integer("output_dim_idx", 0), len(shape))] = dims[source]
    return _filled(call, shape, call.given_dtype("dtype"), None)


@translates("full_int_array")
def _full_int_array(call: Call) -> Operand:
    return np.array(call.integers("value"), np.int64)


@translates("assign_value")
def _listed(call: Call) -> Operand:
    return call.listed_values(call.given_dtype("dtype"))


@translates("shape", "shape64")
def _shape(call: Call) -> Operand:
    dtype = np.int32 if call.operator.kind == "shape" else np.int64
    return np.array(dims_of(call.operand(0)), dtype)


@translates("numel")
def _element_count(call: Call) -> Operand:
    return np.array(math.prod(dims_of(call.operand(0))), np.int64)


@translates("arange")
def _range(call: Call) -> Value:
    g = call.graph
    start, end, step = (call.real(name, None, i) for i, name in enumerate(("start", "end", "step")))
    if step == 0:
        raise call.refuse("step", "must not be zero")
    given = call.dtype("dtype")
    dtype = call.value(0).dtype if given is None else FROM_NUMPY[given]
    counts = g.cast(g.node("iota", size=max(math.ceil((end - start) / step), 0)), dtype)
    return g.binary("add", g.binary("mul", counts, g.tensor(step, dtype)), g.tensor(start, dtype))


@translates("one_hot")
def _one_hot(call: Call) -> Value:
    g, x, count = call.graph, call.value(0), call.integer("num_classes|depth", None, 1)
    classes = g.node("iota", size=count)
    # Indexing refuses a class that is out of range.
    checked = g.reshape(g.node("index", classes, x, axis=0), [*x.shape, 1])
    return g.cast(g.binary("eq", checked, classes), DType.F32)


@translates("tril", "triu", "tril_triu")
def _triangle(call: Call) -> Value:
    g, x = call.graph, call.value(0)
    rows, columns = dims_of(x)[-2:]
    row = g.reshape(g.node("iota", size=rows), [rows, 1])
    offset = g.binary("sub", g.node("iota", size=columns), row)
    lower = call.flag("lower", call.operator.kind == "tril")
    diagonal = g.tensor(call.integer("diagonal", 0), offset.dtype)
    return g.node(
        "where", g.binary("le" if lower else "ge", offset, diagonal), x, g.tensor(0, x.dtype)
    )
