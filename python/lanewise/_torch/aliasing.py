"""Which nodes of an FX graph share memory in eager PyTorch."""

import torch
from torch import fx

from lanewise._aten.nodes import example
from lanewise._compat import pytree, schema_of, storage_id


def storage_of(node: fx.Node) -> int | None:
    tensor = example(node)
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return None
    return storage_id(tensor)


def views_up_to(node: fx.Node) -> list[fx.Node]:
    """The chain of views that ends at the node, back to whatever made their storage."""
    storage, views = storage_of(node), []
    while node.all_input_nodes and any(
        isinstance(part, torch.Tensor)
        and part.layout == torch.strided
        and storage_id(part) == storage
        for part in pytree.tree_leaves(example(node.all_input_nodes[0]))
    ):
        views.append(node)
        node = node.all_input_nodes[0]
    return views


def overlapping_writes(module: fx.GraphModule) -> list[fx.Node]:
    """Some placeholders that are different views of one storage, which the graph writes to."""
    written = (
        storage_of(node)
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
        if (schema := schema_of(node.target)) and schema.is_mutable
    )
    placeholders = module.graph.find_nodes(op="placeholder")
    for storage in dict.fromkeys(filter(None, written)):
        views = {id(example(n)): n for n in placeholders if storage_of(n) == storage}
        if len(views) > 1:
            return list(views.values())
    return []


def aliasing_views(graph: fx.Graph) -> set[fx.Node]:
    """The views by which a result shares memory with an input or another result, as it must."""
    results = graph.output_node().all_input_nodes
    visible = [storage_of(node) for node in (*graph.find_nodes(op="placeholder"), *results)]
    views = set()
    for node in results:
        storage = storage_of(node)
        if storage is not None and visible.count(storage) > 1:
            views.update(views_up_to(node))
    return views
