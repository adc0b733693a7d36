"""A graph's code for one set of constants: Lanewise's models, and the host's operators between."""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from lanewise._aten.nodes import example
from lanewise._inspect.method import Delegate, Method
from lanewise._runtime import Model, Options
from lanewise._torch.call import Call, held_types, order_of, with_torchs_threads
from lanewise._torch.plan import plan
from lanewise._torch.program import Weight
from lanewise._torch.rebuild import rebuild
from lanewise._torch.region import Region, RegionTranslator

_arguments = contextvars.ContextVar[dict[object, list[Any]] | None]("arguments", default=None)


@contextlib.contextmanager
def keeping_arguments() -> Iterator[None]:
    """Until it ends, a region's last arguments are its delegate's examples."""
    token = _arguments.set({})
    try:
        yield
    finally:
        _arguments.reset(token)


class Build:
    """It keeps no weight alive. `steady` are the inputs that seldom move, such as biases."""

    def __init__(
        self,
        module: fx.GraphModule,
        name: str,
        constants: Mapping[fx.Node, torch.Tensor],
        steady: Collection[fx.Node],
        host: Collection[fx.Node],
        options: Options,
    ) -> None:
        graph, tensors, attributes = module.graph, dict(constants), {}
        for node in graph.find_nodes(op="get_attr"):
            tensors[node] = attributes[node.target] = attrgetter(node.target)(module)
        weights = {n: Weight(n.name, t) for n, t in tensors.items() if isinstance(t, torch.Tensor)}
        found = plan(graph, weights, wanted=lambda node: node not in host)
        regions = [Region.around(group, weights) for group in found.groups()]
        for region in regions:
            region.inputs.sort(key=steady.__contains__)
        self.leftovers = found.leftovers
        self._name = name
        self._regions: list[_RegionModule] = []

        def add_call(graph: fx.Graph, region: Region, inputs: list[fx.Node]) -> fx.Node:
            target = f"lanewise_{len(attributes)}"
            attributes[target] = _RegionModule(region, steady, with_torchs_threads(options))
            self._regions.append(attributes[target])
            return graph.call_module(target, tuple(inputs))

        placeholders, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
        rebuilt, _ = rebuild(placeholders, found, regions, add_call, results)
        code = fx.GraphModule(attributes, rebuilt)
        vars(code).update(code.named_children())  # spares each call nn.Module's slow look-up
        self.run: Callable[..., Any] = code.forward

    def method(self) -> Method:
        note = "" if self._regions else "None of it ran in Lanewise."
        return Method(self._name, [r.delegate() for r in self._regions], self.leftovers, note)


class _RegionModule(torch.nn.Module):
    """A module, because FX keeps for ever the functions that its graphs call."""

    def __init__(self, region: Region, steady: Collection[fx.Node], options: Options) -> None:
        super().__init__()
        model = Model(RegionTranslator().build(region), options)
        held = [held_types(list(map(example, nodes))) for nodes in (region.inputs, region.outputs)]
        self._call = Call(model, [order_of(example(node)) for node in region.outputs], held=held)
        self._varying = sum(node not in steady for node in region.inputs)
        self._options = options
        self._region = dataclasses.replace(region, weights={})
        self._weights = {node: _weakly(weight.tensor) for node, weight in region.weights.items()}

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        """Not `forward`, which would cost time, and run the user's global hooks."""
        if (kept := _arguments.get()) is not None:
            kept[self] = list(arguments)
        return self._call(arguments[: self._varying], arguments[self._varying :])

    def delegate(self) -> Delegate:
        weights = {node: Weight(node.name, tensor()) for node, tensor in self._weights.items()}
        graph = RegionTranslator().build(dataclasses.replace(self._region, weights=weights))
        examples = (_arguments.get() or {}).get(self)
        return Delegate(graph, self._options, examples, self._call.shapes())


def _weakly(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Refers to the storage, since torch cannot swap a tensor that has weak references."""
    storage, dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return lambda: torch.empty(0, dtype=dtype, device="cpu").set_(storage(), *place)  # type: ignore[arg-type]
