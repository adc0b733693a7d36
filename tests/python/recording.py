"""Runs in Lanewise the operators that eager PyTorch dispatched for one call.

Exporting takes a hundred times as long, which checks with thousands of samples cannot afford.
"""

import operator
import os

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lanewise._aten import pairs, registry
from lanewise._aten.nodes import FROM_TORCH, example
from lanewise._runtime import Model
from lanewise._torch.call import Call, held_types
from lanewise._torch.program import Weight
from lanewise._torch.region import Region, RegionTranslator

FULL = os.environ.get("CHECK") == "full"
DTYPES = [dtype for dtype in FROM_TORCH if dtype != torch.float8_e8m0fnu]
ENGINES = ["xnnpack,simd,fallback", "xnnpack,fallback", "fallback"]


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_translated(node):
    name = registry.operator_name(node.target)
    is_complex = pairs.any_complex(
        (fx.node.map_arg((node.args, node.kwargs), example), example(node))
    )
    return node.target is operator.getitem or (
        "." in name and bool(registry.find(name, is_complex))
    )


class Recording(TorchDispatchMode):
    """Tensors among the arguments are the graph's inputs; any others that it meets are constants.

    With `whole_composites`, operators such as linear stay whole, as in an exported program.
    """

    def __init__(self, function, args, kwargs=None, whole_composites=True):
        super().__init__()
        self._graph = fx.Graph()
        self._nodes = {}
        self._weights = {}
        self._mutates = False
        self._inputs = list({id(x): x for x in tensors_of((args, kwargs))}.values())
        inputs = [self._note(self._graph.placeholder("x"), x) for x in self._inputs]
        with torch.inference_mode(whole_composites), torch.no_grad(), self:
            self.results = tensors_of(function(*args, **kwargs or {}))
        outputs = [self._node_of(x) for x in self.results]
        self._region = Region(self._calls_for(outputs), inputs, outputs, self._weights)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self._mutates |= function._schema.is_mutable
        if tensors_of(result):
            traced = pytree.tree_map_only(torch.Tensor, self._node_of, (args, kwargs or {}))
            self._note(self._graph.call_function(function, *traced), result)
        return result

    @property
    def is_usable(self):
        tensors = [*self._inputs, *self.results]
        plain = all(x.dtype in DTYPES and x.layout == torch.strided for x in tensors)
        return plain and not self._mutates and bool(self._region.nodes)

    @property
    def is_direct(self):
        """Whether no operator needs torch's expansion."""
        return all(map(is_translated, self._region.nodes))

    def translate(self):
        if not self.is_direct:
            fake = FakeTensorMode(allow_non_fake_inputs=True).from_tensor
            for node in self._graph.nodes:
                node.meta["val"] = pytree.tree_map_only(torch.Tensor, fake, node.meta["val"])
        return RegionTranslator().build(self._region)

    def run(self, graph, threads=1, **options):
        model = Model(graph, {"threads": threads, **options})
        held = held_types(self._inputs), held_types(self.results)
        return Call(model, [None] * len(self.results), held=held)(self._inputs)

    def __str__(self):
        return "\n".join(node.format_node() for node in self._region.nodes)

    def _note(self, node, value):
        node.meta["val"] = value  # which also keeps its id from being used again
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self._note(self._graph.call_function(operator.getitem, (node, index)), part)
        return node

    def _node_of(self, tensor):
        if id(tensor) not in self._nodes:
            node = self._note(self._graph.placeholder("constant"), tensor)
            self._weights[node] = Weight(node.name, tensor)
        return self._nodes[id(tensor)]

    def _calls_for(self, outputs):
        live = set(outputs)
        for node in reversed(self._graph.nodes):
            if node in live:
                live.update(node.all_input_nodes)
        return [node for node in self._graph.nodes if node in live and node.op == "call_function"]
