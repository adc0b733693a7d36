"""lanewise::region, the opaque operator that stands for a region while ExecuTorch lowers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from lanewise._aten.nodes import TORCH_TYPES, example, is_channels_last
from lanewise._aten.symbols import expression_of, is_data
from lanewise._compat import allow_edge_dtypes, detect_fake_mode
from lanewise._executorch.bounds import Bounds
from lanewise._torch.functionalize import attribute_of, is_body
from lanewise._torch.region import COLLAPSED, Region

_keys = itertools.count()
_library = torch.library.Library("lanewise", "FRAGMENT")


@dataclass(eq=False)
class CollapsedRegion(Region):
    formats: list[torch.memory_format] = field(default_factory=list)  # of its outputs
    bounds: dict[sympy.Expr, int] = field(default_factory=dict)  # of their sizes from data
    is_stored: bool = False
    eager_state: dict[fx.Node, torch.Tensor] = field(default_factory=dict)


class _Key(str):
    """In a node's metadata, it keeps the region alive as long as any copy of the graph."""

    region: Region

    def __deepcopy__(self, memo: object) -> "_Key":
        return self


def add_call(
    graph: fx.Graph, region: Region, arguments: list[fx.Node], channels_last: bool, bounds: Bounds
) -> fx.Node:
    """Outputs are row-major, but with `channels_last` those that eager makes so are too."""
    is_tensor = [isinstance(example(node), torch.Tensor) for node in region.inputs]
    order = sorted(range(len(arguments)), key=lambda index: not is_tensor[index])
    formats = [
        torch.channels_last
        if channels_last and is_channels_last(example(node))
        else torch.contiguous_format
        for node in region.outputs
    ]
    key = _Key(f"region{next(_keys)}")
    fields: dict[str, Any] = vars(region) | {"inputs": [region.inputs[index] for index in order]}
    key.region = COLLAPSED[str(key)] = collapsed = CollapsedRegion(**fields, formats=formats)
    for node in region.outputs:
        for size in filter(is_data, example(node).shape):
            collapsed.bounds[expression_of(size)] = bounds.require(size, node)
    ordered, count = [arguments[index] for index in order], sum(is_tensor)
    call = graph.call_function(
        _operator(_result_count(collapsed)), (ordered[:count], ordered[count:], str(key))
    )
    call.meta["custom"] = {"lanewise_region": key}
    with example(region.outputs[0]).fake_mode:
        shapes = [example(node).shape for node in region.outputs]
        call.meta["val"] = _padded(_empty_outputs, _result_count(collapsed))(collapsed, shapes)
    return call


def _empty_outputs(region: CollapsedRegion, shapes: Sequence[Any]) -> list[torch.Tensor]:
    return [
        torch.empty(shape, dtype=example(node).dtype, memory_format=memory_format)
        for node, shape, memory_format in zip(region.outputs, shapes, region.formats, strict=True)
    ]


def _interpret(
    region: CollapsedRegion, arguments: Sequence[Any], state: dict[fx.Node, torch.Tensor]
) -> list[torch.Tensor]:
    values: dict[fx.Node, Any] = {node: weight.tensor for node, weight in region.weights.items()}
    values |= state | dict(zip(region.inputs, arguments, strict=True))
    for node in region.nodes:
        values |= {body: attribute_of(body) for body in filter(is_body, node.all_input_nodes)}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    state.update({node: values[content].clone() for node, content in region.updates.items()})
    return [
        values[node].detach().clone(memory_format=memory_format)
        for node, memory_format in zip(region.outputs, region.formats, strict=True)
    ]


def _find(key: str) -> CollapsedRegion:
    region = COLLAPSED[key]
    assert isinstance(region, CollapsedRegion)
    return region


def _run(tensors: list[torch.Tensor], sizes: list[int], key: str) -> list[torch.Tensor]:
    """Lets a lowered program be called in Python, as with any other backend."""
    region = _find(key)
    return _interpret(region, [*tensors, *sizes], region.eager_state)


def _dims(values: Sequence[Any]) -> list[Any]:
    return [d for v in values for d in (v.shape if isinstance(v, torch.Tensor) else [v])]


def _identity(dim: Any) -> object:
    return dim if isinstance(dim, int) else (dim.node.expr, id(dim.node.shape_env))


def _infer(tensors: list[torch.Tensor], sizes: list[int], key: str) -> list[torch.Tensor]:
    """Answers from the export's own record, since tracing again is slow and may add guards."""
    region, arguments = _find(key), [*tensors, *sizes]
    pairs = list(zip(_dims(list(map(example, region.inputs))), _dims(arguments), strict=True))
    results = traced = list(map(example, region.outputs))
    if any(_identity(old) != _identity(new) for old, new in pairs if not is_data(old)):
        environment = getattr(detect_fake_mode(arguments), "shape_env", None)
        with (
            environment.ignore_fresh_unbacked_symbols() if environment else contextlib.nullcontext()
        ):
            results = _interpret(region, arguments, {})
    # Sizes from data get new names in each trace.
    renamed = {expression_of(old): new for old, new in pairs if is_data(old)}
    inner = {expression_of(dim) for result in traced for dim in result.shape[1:]}

    def size(old: Any, new: Any) -> Any:
        if not is_data(old):
            return new
        if (name := expression_of(old)) not in renamed:
            # ExecuTorch cannot sort strides that may be zero. Until the region is stored, a least
            # size of one would become an assertion in it. Torch wants a range with room for two.
            least, most = int(region.is_stored and name in inner), max(region.bounds[name], 2)
            renamed[name] = torch.library.get_ctx().new_dynamic_size(min=least, max=most)
        return renamed[name]

    shapes = [list(map(size, a.shape, b.shape)) for a, b in zip(traced, results, strict=True)]
    return _empty_outputs(region, shapes)


def _result_count(region: Region) -> int:
    return max(len(region.outputs), 2)  # fewer would not be a tuple


def _padded(function: Callable[..., list[torch.Tensor]], count: int) -> Callable[..., Any]:
    def padded(*arguments: Any) -> tuple[torch.Tensor, ...]:
        results = function(*arguments)
        return (*results, *(torch.empty(0) for _ in range(count - len(results))))

    return padded


@functools.cache
def _operator(count: int) -> Any:
    """An overload for each count, since ExecuTorch fixes the dynamic sizes of a returned list."""
    name, results = f"region.results{count}", ", ".join(["Tensor"] * count)
    _library.define(f"{name}(Tensor[] tensors, SymInt[] sizes, str key) -> ({results})")
    _library.impl(name, _padded(_run, count), "CompositeExplicitAutograd")
    torch.library.register_fake(f"lanewise::{name}", _padded(_infer, count), lib=_library)
    operator = getattr(torch.ops.lanewise.region, f"results{count}")
    allow_edge_dtypes(operator, TORCH_TYPES.values())  # ExecuTorch's runtime takes fp8 too
    return operator
