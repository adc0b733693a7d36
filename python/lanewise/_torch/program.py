"""An ExportedProgram as a functional graph, with its weights and what it writes to."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from lanewise._aten.nodes import (
    READS,
    asserts_numbers,
    asserts_tensor,
    example,
    is_arithmetic,
    is_assertion,
    reads_layout,
)
from lanewise._aten.registry import operator_name
from lanewise._aten.symbols import is_data
from lanewise._compat import schema_of, storage_id
from lanewise._library import Error, Status
from lanewise._torch import functionalize as functional
from lanewise._torch.aliasing import overlapping_writes


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter, buffer or constant."""

    name: str
    tensor: torch.Tensor
    is_buffer: bool = False
    file: str | None = None  # the data file that the user wants it in

    @property
    def identity(self) -> str:
        """Equal for the weights of any programs that are one tensor."""
        tensor = self.tensor
        return f"{storage_id(tensor)}+{tensor.storage_offset()}{list(tensor.shape)}"


def _specs_of(exported: ExportedProgram, graph: fx.Graph) -> dict[fx.Node, InputSpec]:
    placeholders = graph.find_nodes(op="placeholder")
    return dict(zip(placeholders, exported.graph_signature.input_specs, strict=True))


def _weights_of(exported: ExportedProgram, graph: fx.Graph) -> dict[fx.Node, Weight]:
    """By placeholder of `graph`, which is the program's own or a copy."""
    tensors = {**exported.constants, **exported.state_dict}
    return {
        node: Weight(
            spec.target,
            tensor,
            spec.kind == InputKind.BUFFER,
            node.meta.get("custom", {}).get("delegate_constant_tag"),
        )
        for node, spec in _specs_of(exported, graph).items()
        if spec.target and isinstance(tensor := tensors.get(spec.target), torch.Tensor)
    }


class Program:
    """A view of a functional program. `from_aten` takes any program, and works on a copy."""

    def __init__(self, exported: ExportedProgram, graph: fx.Graph) -> None:
        self.exported = exported
        self.graph = graph
        self.specs = _specs_of(exported, graph)
        self.weights = _weights_of(exported, graph)
        self.inputs = [n for n, spec in self.specs.items() if spec.kind == InputKind.USER_INPUT]
        self.outputs: list[Any] = []
        self.writes: dict[fx.Node, fx.Node] = {}  # a placeholder's content after the call
        targets = {spec.target or spec.arg.name: node for node, spec in self.specs.items()}
        results: Any = graph.output_node().args[0]
        for result, spec in zip(results, exported.graph_signature.output_specs, strict=True):
            if spec.kind in _WRITES:
                self.writes[targets[str(spec.target)]] = result
            else:
                self.outputs.append(result)

    @classmethod
    def from_aten(cls, exported: ExportedProgram) -> "Program":
        program = cls(exported, functional.copy_of(exported.graph_module))
        if not program._functionalize():
            try:
                exported = exported.run_decompositions({})
            except Exception:
                _refuse_written_constants(exported)
                _refuse_overlapping_writes(exported)
                raise
            program = cls(exported, functional.copy_of(exported.graph_module))
        program._prune()
        return program

    def constants(self, host_buffers: Collection[str] = ()) -> dict[fx.Node, Weight]:
        """The weights that a region may take a copy of."""
        return {
            node: weight
            for node, weight in self.weights.items()
            if node not in self.writes and weight.name not in host_buffers
        }

    def _functionalize(self) -> bool:
        tensors = {node: weight.tensor for node, weight in self.weights.items()}
        changes = functional.functionalize(self.graph, tensors)
        if changes is None:
            return False
        for node, (outer, attribute) in changes.inner_tensors.items():
            whole = self.weights[outer]
            tensor = getattr(whole.tensor, attribute)
            self.weights[node] = Weight(f"{whole.name}_{attribute}", tensor, file=whole.file)
        results: Any = self.graph.output_node().args[0]
        self.outputs = list(results[len(self.writes) :])
        self.writes = dict(zip(self.writes, results, strict=False)) | changes.writes
        return True

    def _prune(self) -> None:
        """Drops dead nodes, and makes each returned or written weight a node."""
        output = self.graph.output_node()

        def computed(result: Any) -> Any:
            if not isinstance(result, fx.Node) or result not in self.weights:
                return result
            return copy_of(result)

        def copy_of(source: fx.Node) -> fx.Node:
            with self.graph.inserting_before(output):
                node = self.graph.call_function(torch.ops.aten.clone.default, (source,))
            node.meta["val"] = source.meta["val"]
            return node

        self.outputs = [computed(result) for result in self.outputs]
        self.writes = {
            target: copy_of(value) if value.op == "placeholder" else value
            for target, value in self.writes.items()
        }
        output.args = ((*self.writes.values(), *self.outputs),)
        for node in list(filter(is_assertion, self.graph.nodes)):
            if not asserts_tensor(node) and not (asserts_numbers(node) and _isolate(node)):
                self.graph.erase_node(node)
        drop_unused(self.graph)


_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


def _isolate(assertion: fx.Node) -> bool:
    """Gives an assertion about numbers or sizes from data its own copy of their arithmetic.

    It can then stay in a region while the host reads the same numbers. Any other assertion gives
    False: it is among the assumptions on sizes, or about strides, which Lanewise does not share.
    """
    chain, waiting = set(), [*assertion.all_input_nodes]
    while waiting:
        node = waiting.pop()
        if isinstance(example(node), torch.Tensor) or node in chain:
            continue
        if node.op == "placeholder" or (_is_size(node) and not is_data(example(node))):
            continue
        if reads_layout(node) or not (is_arithmetic(node) or operator_name(node.target) in READS):
            return False
        chain.add(node)
        waiting += node.all_input_nodes
    if not any(operator_name(node.target) in READS or _is_size(node) for node in chain):
        return False
    copies: dict[fx.Node, fx.Node] = {}
    with assertion.graph.inserting_before(assertion):
        for node in sorted(chain):
            copies[node] = assertion.graph.node_copy(node, lambda n: copies.get(n, n))
            copies[node].meta.pop("unbacked_bindings", None)
    assertion.args = fx.node.map_arg(assertion.args, lambda n: copies.get(n, n))
    return True


def _is_size(node: fx.Node) -> bool:
    return operator_name(node.target).startswith("aten.sym_")


def drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users:
            reads_scalar = bool(node.meta.get("unbacked_bindings"))
            if (
                node.op == "get_attr"
                or reads_scalar
                or not (node.is_impure() or is_assertion(node))
            ):
                graph.erase_node(node)


def _refuse_written_constants(exported: ExportedProgram) -> None:
    """Torch cannot trace these again, and does not say why."""
    constants = exported.graph_signature.inputs_to_lifted_tensor_constants
    for node in exported.graph.nodes:
        schema = schema_of(node.target)
        if not (schema and node.args and schema.arguments[0].is_write):
            continue
        written = None if torch.Tag.inplace_view in node.target.tags else node.args[0]
        if isinstance(written, fx.Node) and written.name in constants:
            raise Error(
                f"{node.name} writes to {constants[written.name]}, which was exported as a "
                "constant. Register it as a buffer, or export with strict=True.",
                Status.UNSUPPORTED,
            )


def _refuse_overlapping_writes(exported: ExportedProgram) -> None:
    """Nor these."""
    if views := overlapping_writes(exported.graph_module):
        specs = _specs_of(exported, exported.graph)
        names = " and ".join(specs[node].target or node.name for node in views)
        raise Error(
            f"{names} share memory, and the program writes to it. Give each its own memory with "
            "clone(), or keep one tensor and slice it in forward.",
            Status.UNSUPPORTED,
        )
