"""Reductions, running sums and ranking."""

import math

from lanewise._graph import FROM_NUMPY, DType, Value
from lanewise.paddle._call import Call, dims_of, translates
from lanewise.paddle._elementwise import scaled

_AXES = "axis|dim|dims"


def _reduced(call: Call, fn: str, x: Value, given: list[int]) -> Value:
    """Over all axes if none is given."""
    axes = sorted({call.axis(_AXES, axis, max(x.rank, 1)) for axis in given} or range(x.rank))
    y = call.graph.node("reduce", x, fn=fn, axes=axes) if x.rank else x
    kept = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    return y if call.flag("keepdim|keep_dim|keepdims", False) else call.graph.reshape(y, kept)


def _axes(call: Call) -> list[int]:
    whole = call.flag("reduce_all|flatten|asvector", False)
    return [] if whole else call.integers(_AXES, [], 1)


@translates("mean", "max", "min", "prod", "any", "all")
def _reduce(call: Call) -> Value:
    fn = {"any": "max", "all": "min"}.get(call.operator.kind, call.operator.kind)
    return _reduced(call, fn, call.value(0), _axes(call))


@translates("sum")
def _sum(call: Call) -> Value:
    x, given = call.value(0), call.dtype("out_dtype|dtype")
    usual = DType.I64 if x.dtype in (DType.BOOL, DType.I32) else x.dtype
    x = call.graph.cast(x, usual if given is None else FROM_NUMPY[given])
    return _reduced(call, "sum", x, _axes(call))


@translates("argmax", "argmin")
def _position(call: Call) -> Value:
    y, dtype = _reduced(call, call.operator.kind, call.value(0), _axes(call)), call.dtype("dtype")
    return y if dtype is None else call.graph.cast(y, FROM_NUMPY[dtype])


@translates("p_norm")
def _vector_norm(call: Call) -> Value:
    g, x = call.graph, call.value(0)
    order = call.choice("porder", 2, (1, 2, math.inf))
    if order == 2:
        return g.unary("sqrt", _reduced(call, "sum", g.unary("square", x), _axes(call)))
    return _reduced(call, "sum" if order == 1 else "max", g.unary("abs", x), _axes(call))


@translates("norm")
def _normalize(call: Call) -> Value:
    g, x = call.graph, call.value(0)
    axis = call.axis("axis", call.integer("axis", 1), x.rank)
    squares = g.node("reduce", g.unary("square", x), fn="sum", axes=[axis])
    return g.binary(
        "div", x, g.unary("sqrt", scaled(call, squares, 1, call.real("epsilon", 1e-10)))
    )


@translates("cumsum")
def _running_sum(call: Call) -> Value:
    for name in ("exclusive", "reverse"):
        call.choice(name, False, [False])
    x = call.value(0)
    if call.flag("flatten", False):
        x = call.graph.reshape(x, [math.prod(dims_of(x))])
    axis = call.axis("axis", call.integer("axis", -1, 1), x.rank)
    return call.graph.node("scan", x, fn="sum", axis=axis)


@translates("topk")
def _top(call: Call) -> tuple[Value, ...]:
    x, count = call.value(0), call.integer("k", 1, 1)
    axis, largest = call.axis("axis", call.integer("axis", -1), x.rank), call.flag("largest", True)
    return tuple(call.graph.nodes("sort", 2, x, axis=axis, count=count, descending=largest))
