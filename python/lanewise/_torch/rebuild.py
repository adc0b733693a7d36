"""Makes a host's graph in which each region is one call."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from lanewise._torch.plan import Plan
from lanewise._torch.region import Region

# Adds a region's call to the graph, given its inputs there. The call gives a list of tensors.
AddCall = Callable[[fx.Graph, Region, list[fx.Node]], fx.Node]


def rebuild(
    placeholders: Iterable[fx.Node],
    found: Plan,
    regions: Iterable[Region],
    add_call: AddCall,
    results: Any,
) -> tuple[fx.Graph, dict[fx.Node, fx.Node]]:
    """Gives the new graph, and each old node's twin in it. `regions` follow the plan's groups."""
    graph = fx.Graph()
    twins = {node: graph.node_copy(node) for node in placeholders}

    def twin(node: fx.Node) -> fx.Node:
        if node.op == "get_attr" and node not in twins:
            twins[node] = graph.node_copy(node)
        return twins[node]

    remaining = iter(regions)
    for stage, nodes in found.stages.items():
        if stage % 2:
            for node in nodes:
                twins[node] = graph.node_copy(node, twin)
                if node.target in (
                    torch.ops.aten.view.default,
                    torch.ops.aten._unsafe_view.default,
                ):
                    twins[node].target = torch.ops.aten.reshape.default  # strides may have changed
            continue
        region = next(remaining)
        call = add_call(graph, region, [twin(node) for node in region.inputs])
        for index, node in enumerate(region.outputs):
            twins[node] = graph.create_node(
                "call_function", operator.getitem, (call, index), name=node.name
            )
            if "val" in call.meta:
                twins[node].meta["val"] = call.meta["val"][index]
    graph.output(fx.node.map_arg(results, twin))
    return graph, twins
