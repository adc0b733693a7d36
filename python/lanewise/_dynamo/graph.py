"""Runs one of Dynamo's graphs, and builds it again when the weights that it packed change."""

import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lanewise import _locks
from lanewise._aten.nodes import example
from lanewise._compat import InputMutationAOTOutput, SubclassGetAttrAOTInput, TracingContext
from lanewise._dynamo import history, packing
from lanewise._dynamo.build import Build
from lanewise._runtime import Options
from lanewise._torch.aliasing import aliasing_views
from lanewise._torch.plan import warn
from lanewise._torch.watch import Watch, hides_writes

# Parameters are read in place after this many builds in a row that did not repay their cost.
_RESTLESS = 3
_CHECK_METADATA = torch.ops.aten._assert_tensor_metadata.default

_Key = tuple[int, ...]  # the addresses of the packed weights
_Kind = tuple[torch.dtype, str]  # with a shape


@dataclass
class _Use:
    """What a build was made of, and how it has fared."""

    key: _Key
    identities: list[int]  # of the tensors
    storages: "list[weakref.ref[torch.UntypedStorage]]"
    watch: Watch
    wasted: int  # builds in a row before this one
    calls: int = 0

    def moved(self, key: _Key, weights: Sequence[torch.Tensor]) -> bool:
        """Whether one of its tensors has other memory now. Nothing counts writes to the old."""
        return any(
            id(weight) == self.identities[i] and key[i] != self.key[i]
            for i, weight in enumerate(weights)
        )

    def replaced(self, key: _Key, sizes: Sequence[int]) -> list[int]:
        """Which weights `key` replaces: none if it is another module's, beside this one.

        Two modules may share some weights, but less than half of `sizes`.
        """
        gone = [storage() is None for storage in self.storages]
        found = [i for i, address in enumerate(key) if gone[i] or address != self.key[i]]
        is_another = len(found) == len(key) or 2 * sum(sizes[i] for i in found) > sum(sizes)
        return [] if is_another and not any(gone) else found


class CompiledGraph:
    """Dynamo passes weights as inputs, and uses one graph for all modules of one kind."""

    _boxed_call = True

    def __init__(self, module: fx.GraphModule, name: str, options: Options, packs: bool) -> None:
        self._module = module
        self._name = name
        self._options = options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        for node in module.graph.find_nodes(op="call_function", target=_CHECK_METADATA):
            module.graph.erase_node(node)
        self._host = aliasing_views(module.graph)
        self._weights = _weight_positions(self._placeholders) if packs else []
        self._restless: set[int] = set()
        self._packed: list[int] | None = None  # chosen in the first call
        self._builds: dict[_Key, tuple[Build, _Use]] = {}
        self._latest: _Use | None = None
        self._lock = _locks.lock()
        self._callers = history.Callers(self)
        self._warned = False

    def __call__(self, arguments: list[Any]) -> Any:
        with self._lock:
            build = self._find(arguments)
        self._callers.note(build)
        return build.run(*arguments)

    def _find(self, arguments: list[Any]) -> Build:
        if self._packed is None:
            self._packed = self._choose(arguments)
        weights = list(map(arguments.__getitem__, self._packed))
        key = tuple(map(torch.Tensor.data_ptr, weights))
        use, changed = self._latest, []
        if found := self._builds.get(key):
            build, use = found
            if not (weights and (changed := use.watch.changed(weights))):
                use.calls += 1
                return build
        elif left := [old for _, old in list(self._builds.values()) if old.moved(key, weights)]:
            for use in left:
                self._builds.pop(use.key, None)
                changed = [i for i, address in enumerate(key) if address != use.key[i]]
        elif use:
            sizes = [
                0 if self._may_be_state(position, arguments[position]) else weight.nbytes
                for position, weight in zip(self._packed, weights, strict=True)
            ]
            changed = use.replaced(key, sizes)

        wasted = 0
        if use and changed:
            positions = [self._packed[index] for index in changed]
            # A build costs more than two calls that pack every weight as they go.
            unpacked = use.calls * sum(weights[index].nbytes for index in changed)
            wasted = use.wasted + 1 if unpacked <= 2 * sum(w.nbytes for w in weights) else 0
            if wasted >= _RESTLESS or all(self._may_be_state(p, arguments[p]) for p in positions):
                self._builds, self._latest, self._packed = {}, None, None
                self._restless.update(positions)
                return self._find(arguments)

        forget = functools.partial(_forget, weakref.ref(self), key)
        storages = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        use = _Use(key, list(map(id, weights)), storages, Watch(weights), wasted, calls=1)
        build = self._build(self._packed, arguments)
        self._builds[key], self._latest = (build, use), use
        return build

    def _choose(self, arguments: list[Any]) -> list[int]:
        states = _possible_states(self._module.graph, self._parameters(arguments))
        nodes = {
            self._placeholders[p]: p
            for p in self._weights
            if p not in self._restless and not self._is_state(p, arguments[p], states)
        }
        if not nodes:
            return []
        buffers = [node for node, p in nodes.items() if self._is_buffer(p, arguments[p])]
        chosen = packing.choose(self._module.graph, nodes, buffers, self._options)
        return sorted(nodes[node] for node in chosen)

    def _is_buffer(self, position: int, tensor: torch.Tensor) -> bool:
        source = self._placeholders[position].meta.get("desc")
        return not (
            isinstance(tensor, torch.nn.Parameter) or isinstance(source, SubclassGetAttrAOTInput)
        )

    def _parameters(self, arguments: list[Any]) -> set[fx.Node]:
        positions = (p for p in self._weights if not self._is_buffer(p, arguments[p]))
        return {self._placeholders[position] for position in positions}

    def _may_be_state(self, position: int, tensor: torch.Tensor) -> bool:
        """Buffers of bytes hold quantized weights."""
        return self._is_buffer(position, tensor) and tensor.dtype not in (torch.int8, torch.uint8)

    def _is_state(self, position: int, tensor: torch.Tensor, states: Collection[_Kind]) -> bool:
        """Whether it is a buffer that is going to change, or could do so unnoticed."""
        if not self._is_buffer(position, tensor):
            return False
        is_blank = tensor.dim() > 1 and tensor.is_floating_point() and not tensor.any()
        return hides_writes(tensor) or is_blank or _kind(tensor) in states

    def _build(self, packed: list[int], arguments: list[Any]) -> Build:
        constants = {self._placeholders[position]: arguments[position] for position in packed}
        steady = self._parameters(arguments)
        build = Build(self._module, self._name, constants, steady, self._host, self._options)
        if not self._warned:
            self._warned = True
            warn(build.leftovers)
        return build


def _forget(owner: "weakref.ref[CompiledGraph]", key: _Key, _: object) -> None:
    """A weight is gone, and another may come to have its address."""
    if graph := owner():
        graph._builds.pop(key, None)


def _kind(tensor: torch.Tensor) -> _Kind:
    return tensor.dtype, str(tensor.shape)


def _possible_states(graph: fx.Graph, parameters: set[fx.Node]) -> set[_Kind]:
    """`self.state = y` makes y a result of the graph. So does pruning, with a masked parameter."""
    return {
        _kind(result)
        for node in graph.output_node().all_input_nodes
        if isinstance(result := example(node), torch.Tensor)
        and not any(
            operand in parameters and _kind(example(operand)) == _kind(result)
            for operand in node.all_input_nodes
            if node.target is torch.ops.aten.mul.Tensor
        )
    }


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
