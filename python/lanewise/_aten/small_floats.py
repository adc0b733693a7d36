"""Products of 8-bit floats, and weights whose small floats share a scale in blocks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from lanewise._aten.nodes import example
from lanewise._aten.operands import apply
from lanewise._aten.registry import Unsupported, operator_name, translates
from lanewise._aten.translator import Translator
from lanewise._compat import disable_current_modes, is_fake
from lanewise._graph import DType, Value

_CODE_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SPREADING = ("repeat", "expand")
# Of the operators that decode a weight's codes, and its scales.
_MOST_CODE_NODES, _MOST_SCALE_NODES = 80, 20


@translates("aten._scaled_mm")
def _scaled_mm(
    t: Translator,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    bias: Value | None,
    result_scale: Value | None,
    *_: object,
) -> Value:
    if result_scale is not None:
        raise Unsupported("it scales its result", "divide the result afterwards")
    a, b = (apply(t, "mul", t.cast(x, DType.F32), s) for x, s in ((a, a_scale), (b, b_scale)))
    result = t.node("matmul", a, b)
    return t.cast(result if bias is None else apply(t, "add", result, bias), t.dtype)


def _evaluate(t: Translator, nodes: list[fx.Node]) -> torch.Tensor | None:
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        if node.op == "call_function":
            continue
        value = t.values.get(node)
        values[node] = t.data(value) if isinstance(value, Value) else None
    if any(tensor is None or is_fake(tensor) for tensor in values.values()):
        return None
    for node in nodes:
        if node not in values:
            function: Callable[..., Any] = node.target  # type: ignore[assignment]
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = function(*args, **kwargs)
        for source in node.all_input_nodes:
            if max(source.users) is node:
                del values[source]
    return values[nodes[-1]]  # type: ignore[no-any-return]


def _computation(last: object, limit: int) -> list[fx.Node]:
    """The nodes that lead to `last` from one placeholder, in order; or none if there are many."""
    found: set[fx.Node] = set()
    waiting = [last] if isinstance(last, fx.Node) else []
    while waiting:
        found.add(node := waiting.pop())
        waiting += (source for source in node.all_input_nodes if source not in found)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if len(found) > limit or is_random or not isinstance(example(node), torch.Tensor):
            return []
    return sorted(found) if sum(node.op != "call_function" for node in found) == 1 else []


def _run_length(scales: torch.Tensor, axis: int) -> int:
    """How many neighbours along the axis always share a scale."""
    lines = scales.movedim(axis, 0).reshape(scales.shape[axis], -1)
    starts = (lines[1:] != lines[:-1]).any(1).nonzero().flatten() + 1
    return math.gcd(*starts.tolist())


def block_scaled_weight(t: Translator) -> Value | None:
    """A `dequantize`, if the current product is of a weight's decoded codes and its scales.

    torchao writes that out, in up to fifty operators on whole tensors. So torch evaluates each side
    here, whatever its operators are. Codes become fp8, which holds FP6 and FP4 exactly, and the
    library then stores them in the narrowest type that does.
    """
    product = t.current
    if product is None or operator_name(product.target) != "aten.mul.Tensor":
        return None
    scale_nodes = _computation(product.args[1], _MOST_SCALE_NODES)
    is_spread = any(word in operator_name(n.target) for n in scale_nodes for word in _SPREADING)
    if not (is_spread or any(example(n).dtype == torch.float8_e8m0fnu for n in scale_nodes)):
        return None
    code_nodes, result = _computation(product.args[0], _MOST_CODE_NODES), example(product)
    stored = [example(n).dtype for n in code_nodes if n.op != "call_function"]
    if not stored or stored[0] not in (torch.uint8, *_CODE_TYPES) or not t.dtype.is_float:
        return None
    with disable_current_modes(), torch.no_grad():
        values, scales = _evaluate(t, code_nodes), _evaluate(t, scale_nodes)
        if values is None or scales is None or values.shape != result.shape or not values.numel():
            return None
        codes = values.to(stored[0] if stored[0] in _CODE_TYPES else _CODE_TYPES[0])
        if values.dtype != result.dtype or not torch.equal(codes.to(values.dtype), values):
            return None
        scales = scales.to(result.dtype).reshape(
            *[1] * (values.dim() - scales.dim()), *scales.shape
        )
        block = [
            _run_length(scales, axis) if is_spread else int(length > 1)
            for axis, length in enumerate(scales.shape)
        ]
        scales = scales[tuple(slice(None, None, e) if e else slice(1) for e in block)]
    return t.node("dequantize", t.constant(codes), t.constant(scales), block=block, dtype=t.dtype)
