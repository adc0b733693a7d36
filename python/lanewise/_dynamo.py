"""The torch.compile backend."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _special_op_to_preserve_cia
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    SubclassGetAttrAOTInput,
)
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.utils import _pytree as pytree

from lanewise._aten.nodes import example, is_assertion
from lanewise._runtime import Model, Options, check_options
from lanewise._torch.aliasing import aliasing_views
from lanewise._torch.call import Call, order_of, with_torchs_threads
from lanewise._torch.plan import plan, warn
from lanewise._torch.program import Weight
from lanewise._torch.rebuild import rebuild
from lanewise._torch.region import Region, RegionTranslator
from lanewise._torch.watch import Watch, hides_writes

# A weight that changes before this many calls in a row becomes an ordinary input.
_RESTLESS = 3
_CHECK_METADATA = torch.ops.aten._assert_tensor_metadata.default


def backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    options = options or {}
    check_options(options)
    if _needs_gradients(module):
        warnings.warn(
            "This call needs gradients, so it runs in PyTorch rather than in Lanewise. "
            "For inference, call the model under torch.no_grad().",
            stacklevel=2,
        )
        return module.forward
    compiler = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        inference_compiler=lambda graph, _: _Graph(graph, options),
    )
    with _override_composite_implicit_decomp(
        dict.fromkeys(_quantizers(), _special_op_to_preserve_cia)
    ):
        return compiler(module, inputs)


def _quantizers() -> list[Any]:
    """torchao's operators, if it is in use. Tracing would expand them into float arithmetic."""
    names = ("choose_qparams_affine", "quantize_affine", "dequantize_affine")
    library = torch.ops.torchao
    return [getattr(library, name).default for name in names if hasattr(library, name)]


def _needs_gradients(module: fx.GraphModule) -> bool:
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    tracked = [r for r in pytree.tree_leaves(results) if isinstance(r, torch.Tensor)]
    return any(tensor.grad_fn is not None for tensor in tracked)


@dataclass
class _Packed:
    """A graph's code for one set of weights."""

    run: Callable[..., Any]
    watch: Watch
    changes: int  # how many calls in a row have found the weights changed


class _Graph:
    """Dynamo passes weights as inputs, and uses one graph for all modules of one kind."""

    _boxed_call = True

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self._module = module
        self._options = options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._weights = _weight_positions(self._placeholders)
        self._packed: dict[tuple[int, ...], _Packed] = {}
        self._lock = threading.Lock()
        for node in module.graph.find_nodes(op="call_function", target=_CHECK_METADATA):
            module.graph.erase_node(node)
        self._host = aliasing_views(module.graph) | set(filter(is_assertion, module.graph.nodes))
        self._warned = False

    def __call__(self, arguments: list[Any]) -> Any:
        with self._lock:
            run = self._find(arguments).run
        return run(*arguments)

    def _find(self, arguments: list[Any]) -> _Packed:
        weights = [arguments[position] for position in self._weights]
        key = tuple([weight.data_ptr() for weight in weights])
        packed, changes = self._packed.get(key), 0
        if packed:
            if not (changed := packed.watch.changed(weights)):
                packed.changes = 0
                return packed
            changes = packed.changes + 1
            if changes >= _RESTLESS:
                return self._stop_packing([self._weights[i] for i in changed], arguments)
        else:
            if unwatchable := [p for p in self._weights if self._may_be_cache(p, arguments[p])]:
                return self._stop_packing(unwatchable, arguments)
            forget = functools.partial(_forget, weakref.ref(self), key)
            for weight in weights:
                weakref.finalize(weight.untyped_storage(), forget).atexit = False
        self._packed[key] = _Packed(self._compile(arguments), Watch(weights), changes)
        return self._packed[key]

    def _may_be_cache(self, position: int, tensor: torch.Tensor) -> bool:
        """Whether it is a buffer that other code could write without being noticed."""
        source = self._placeholders[position].meta.get("desc")
        fixed = isinstance(tensor, torch.nn.Parameter) or isinstance(
            source, SubclassGetAttrAOTInput
        )
        return not fixed and hides_writes(tensor)

    def _stop_packing(self, positions: list[int], arguments: list[Any]) -> _Packed:
        self._weights = [position for position in self._weights if position not in positions]
        self._packed.clear()
        return self._find(arguments)

    def _compile(self, arguments: list[Any]) -> Callable[..., Any]:
        graph = self._module.graph
        tensors = {self._placeholders[position]: arguments[position] for position in self._weights}
        attributes = {}
        for node in graph.find_nodes(op="get_attr"):
            tensors[node] = attributes[node.target] = attrgetter(node.target)(self._module)
        weights = {n: Weight(n.name, t) for n, t in tensors.items() if isinstance(t, torch.Tensor)}
        found = plan(graph, weights, wanted=lambda node: node not in self._host)
        if not self._warned:
            self._warned = True
            warn(found.leftovers)
        regions = [Region.around(group, weights) for group in found.groups()]
        results = graph.output_node().args[0]
        options = with_torchs_threads(self._options)

        def add_call(graph: fx.Graph, region: Region, inputs: list[fx.Node]) -> fx.Node:
            name = f"lanewise_{len(attributes)}"
            attributes[name] = _RegionModule(region, options)
            return graph.call_module(name, tuple(inputs))

        rebuilt, _ = rebuild(self._placeholders, found, regions, add_call, results)
        return fx.GraphModule(attributes, rebuilt).forward


class _RegionModule(torch.nn.Module):
    """A module, because FX keeps for ever the functions that its graphs call."""

    def __init__(self, region: Region, options: Options) -> None:
        super().__init__()
        model = Model(RegionTranslator().build(region), options)
        self._call = Call(model, [order_of(example(node)) for node in region.outputs])

    def forward(self, *arguments: Any) -> list[torch.Tensor]:
        return self._call(arguments)


def _forget(owner: "weakref.ref[_Graph]", key: tuple[int, ...]) -> None:
    """A weight is gone, and another may come to have its address."""
    if graph := owner():
        graph._packed.pop(key, None)


def _weight_positions(placeholders: Sequence[fx.Node]) -> list[int]:
    """The inputs that are a module's parameters and buffers, of fixed shape, and only read."""
    context = TracingContext.try_get()
    if not context or not (metadata := context.fw_metadata):
        return []
    static = [p for p in metadata.static_input_indices if not _is_written(placeholders[p])]
    examples = {position: example(placeholders[position]) for position in static}
    return [
        position
        for position, value in examples.items()
        if isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout == torch.strided
        and all(isinstance(dim, int) for dim in value.shape)
    ]


def _is_written(placeholder: fx.Node) -> bool:
    """The graph returns the new contents of each input that it mutates."""
    source = placeholder.meta.get("desc")
    results = placeholder.graph.output_node().meta.get("desc", ())
    return any(isinstance(r, InputMutationAOTOutput) and r.mutated_input == source for r in results)
