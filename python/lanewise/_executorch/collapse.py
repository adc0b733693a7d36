"""Replaces each region of an ATen program by one opaque node, before ExecuTorch's passes.

Those passes round float64 scalars, split whole operators, add guards on dynamic sizes, and take
most of lowering's time. The region keeps the nodes as they were exported, and their weights.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)

from lanewise._aten.nodes import FROM_TORCH, example, is_channels_last
from lanewise._compat import detect_fake_mode
from lanewise._executorch.bounds import Bounds
from lanewise._executorch.operator import add_call
from lanewise._inspect.method import Leftover
from lanewise._torch.assumptions import Assumptions, symbols_told_by
from lanewise._torch.plan import plan, regions_of
from lanewise._torch.program import Program, Weight
from lanewise._torch.rebuild import rebuild
from lanewise._torch.region import Region

# Metadata on the buffers that a method leaves to the host: identity, name, and whether it writes.
HOST_BUFFERS = "lanewise_host_buffers"
ASSUMPTIONS = "lanewise_assumptions"  # metadata on a node of each delegate
ANCHOR = "lanewise_anchor"  # starts the name of a buffer that must stay with the host

_WRITE_KINDS = {
    InputKind.BUFFER: OutputKind.BUFFER_MUTATION,
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}


def collapse(
    exported: ExportedProgram,
    assumptions: Assumptions,
    host_buffers: Collection[str],
    wanted: Callable[[fx.Node], bool],
) -> tuple[ExportedProgram, list[Leftover]]:
    program = Program.from_aten(exported)
    found = plan(
        program.graph, program.constants(host_buffers), wanted=wanted, drops_assertions=True
    )
    regions = regions_of(program, found, host_buffers)
    _show_sizes(program, regions, assumptions)
    for region in regions:
        if not region.outputs:
            _anchor(program, region)
    owned = {node for region in regions for node in region.updates}
    writes = {node: content for node, content in program.writes.items() if node not in owned}
    used = {node for region in regions for node in region.inputs} | set(writes)
    for stage, nodes in found.stages.items():
        used.update(source for node in nodes if stage % 2 for source in node.all_input_nodes)
    placeholders = [
        node
        for node in program.graph.find_nodes(op="placeholder")
        if node in used or node not in program.weights
    ]
    channels_last = any(
        node.kwargs.get("memory_format") == torch.channels_last
        or (node.op == "placeholder" and is_channels_last(example(node)))
        for node in program.graph.nodes
    )
    call = functools.partial(add_call, channels_last=channels_last, bounds=Bounds(program.graph))
    results = (*writes.values(), *program.outputs)
    graph, twins = rebuild(placeholders, found, regions, call, results)
    for node in placeholders:
        if (weight := program.weights.get(node)) and weight.is_buffer:
            note = [weight.identity, weight.name, node in writes]
            twins[node].meta["custom"] = {**node.meta.get("custom", {}), HOST_BUFFERS: note}
    inputs = {node: twins[node] for node in placeholders}
    return _exported(program, graph, inputs, list(writes)), found.leftovers


def _show_sizes(program: Program, regions: list[Region], assumptions: Assumptions) -> None:
    """Gives the first region the inputs that it needs to check what no region otherwise could."""
    unseen = assumptions.unseen_by(region.inputs for region in regions)
    needed = set().union(*(condition.free_symbols for condition in unseen))
    for node in program.inputs if regions else ():
        is_plain = getattr(example(node), "dtype", torch.int64) in FROM_TORCH
        if is_plain and needed & symbols_told_by(node) and node not in regions[0].inputs:
            regions[0].inputs.append(node)


def _anchor(program: Program, region: Region) -> None:
    """Has a region with no result also write a buffer, or it would be dropped as dead."""
    graph, tensor = program.graph, torch.zeros(1)
    with graph.inserting_before():
        buffer = graph.placeholder(ANCHOR)
    with graph.inserting_before(graph.output_node()):
        content = graph.call_function(torch.ops.aten.clone.default, (buffer,))
    mode: Any = detect_fake_mode(list(map(example, graph.nodes)))
    buffer.meta["val"] = content.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
    name = buffer.name
    program.specs[buffer] = InputSpec(InputKind.BUFFER, TensorArgument(buffer.name), name, True)
    program.weights[buffer] = Weight(name, tensor, is_buffer=True)
    program.writes[buffer] = content
    region.nodes.append(content)
    region.inputs.append(buffer)
    region.outputs.append(content)


def _exported(
    program: Program, graph: fx.Graph, twins: dict[fx.Node, fx.Node], written: list[fx.Node]
) -> ExportedProgram:
    old = program.exported
    inputs = {node: _input_spec(program, node, twin) for node, twin in twins.items()}
    state: dict[str, Any] = {}
    constants = {k: v for k, v in old.constants.items() if not isinstance(v, torch.Tensor)}
    for node, spec in inputs.items():
        if weight := program.weights.get(node):
            persists = spec.kind == InputKind.PARAMETER or spec.persistent
            (state if persists else constants)[weight.name] = weight.tensor
    results: Any = graph.output_node().args[0]
    outputs = [
        OutputSpec(
            _WRITE_KINDS[inputs[node].kind],
            TensorArgument(result.name),
            inputs[node].target or twins[node].name,
        )
        for node, result in zip(written, results, strict=False)
    ]
    returned = old.graph_signature.output_specs[
        len(old.graph_signature.output_specs) - len(program.outputs) :
    ]
    outputs += map(_renamed, returned, results[len(written) :])
    return ExportedProgram(
        root=old.graph_module,
        graph=graph,
        graph_signature=ExportGraphSignature(list(inputs.values()), outputs),
        state_dict=state,
        range_constraints=old.range_constraints,
        module_call_graph=copy.deepcopy(old.module_call_graph[:1]),
        example_inputs=old.example_inputs,
        constants=constants,
        verifiers=old.verifiers,
    )


def _input_spec(program: Program, node: fx.Node, twin: fx.Node) -> InputSpec:
    if node in program.specs:
        return _renamed(program.specs[node], twin)  # type: ignore[no-any-return]
    name = program.weights[node].name  # of a subclass's inner tensor
    return InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(twin.name), name)


def _renamed(spec: Any, node: object) -> Any:
    if not isinstance(node, fx.Node) or isinstance(spec.arg, ConstantArgument):
        return spec
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=node.name))
