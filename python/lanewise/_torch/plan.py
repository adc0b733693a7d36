"""Asks the library which nodes it takes, and gathers them into as few regions as can be."""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from lanewise._aten import Number, Unsupported
from lanewise._aten.nodes import asserts_tensor, example, is_arithmetic, is_assertion, source_name
from lanewise._aten.registry import operator_name
from lanewise._aten.symbols import Symbolic
from lanewise._inspect.method import Leftover
from lanewise._text import counted
from lanewise._torch.aliasing import views_up_to
from lanewise._torch.program import Program, Weight, drop_unused
from lanewise._torch.region import Refusal, Region, RegionTranslator, collapsed_region

_LISTED = 8  # kinds of leftover in a warning


@dataclass
class Plan:
    # The graph can run stage by stage. Even stages are regions, and odd ones are the host's.
    stages: dict[int, list[fx.Node]]
    leftovers: list[Leftover]

    def groups(self) -> list[list[fx.Node]]:
        return [nodes for stage, nodes in self.stages.items() if stage % 2 == 0]


def plan(
    graph: fx.Graph,
    weights: Mapping[fx.Node, Weight],
    *,
    integer_results: bool = False,
    wanted: Callable[[fx.Node], bool] = lambda node: True,
    drops_assertions: bool = False,
) -> Plan:
    """With `integer_results`, a region may hand the host integers as well as tensors.

    With `drops_assertions`, the graph loses the assertions that alone would need the host.
    """
    refusals = probe(graph, weights, RegionTranslator())
    if drops_assertions and _drop_costly_assertions(graph, refusals):
        refusals = probe(graph, weights, RegionTranslator())
    calls = [node for node in graph.nodes if node.op == "call_function"]
    host = {node for node in calls if node in refusals or not wanted(node)}
    while True:
        _spread(calls, host)
        found = Plan(_stages(calls, host), [])
        if idle := [group for group in found.groups() if all(map(_is_bookkeeping, group))]:
            host.update(*idle)
            continue
        if numbers := _shared_numbers(found, integer_results):
            host.update(numbers)
            continue
        try:
            # The probe saw all sizes at once. A region sees only those of its own inputs.
            for group in found.groups() if host else ():
                if not all(collapsed_region(node) or _is_item(node) for node in group):
                    RegionTranslator().build(Region.around(group, weights))
        except Refusal as refusal:
            refusals[refusal.node] = refusal.cause
            host.add(refusal.node)
            continue
        found.leftovers = [
            Leftover(source_name(node), operator_name(node.target), cause.reason, cause.remedy)
            for node in calls
            if (cause := refusals.get(node))
            and not _is_bookkeeping(node)
            and not _is_delegate(node)
        ]
        return found


def _drop_costly_assertions(graph: fx.Graph, refusals: Mapping[fx.Node, Unsupported]) -> bool:
    """Drops, with a warning, those that need an operator which only a host has, for themselves.

    It returns whether there were any.
    """
    avoidable = refusals.keys() - _behind([graph.output_node()])
    dropped = False
    for node in list(filter(is_assertion, graph.nodes)) if avoidable else ():
        if causes := sorted(_behind([node]) & avoidable):
            warnings.warn(
                f"Lanewise cannot check the assertion {source_name(node)}, and leaves it out: it "
                f"needs {operator_name(causes[0].target)}, and {refusals[causes[0]].reason}",
                stacklevel=2,
            )
            graph.erase_node(node)
            dropped = True
    if dropped:
        drop_unused(graph)
    return dropped


def _behind(waiting: list[fx.Node]) -> set[fx.Node]:
    found = set(waiting)
    while waiting:
        sources = set(waiting.pop().all_input_nodes) - found
        found |= sources
        waiting += sources
    return found


def regions_of(program: Program, found: Plan, host_buffers: Collection[str] = ()) -> list[Region]:
    """A region owns a mutable buffer if it alone reads and writes it."""
    constants, regions = program.constants(host_buffers), []
    for group in found.groups():
        inside = set(group)
        updates = {
            node: content
            for node, content in program.writes.items()
            if node in program.weights
            and program.weights[node].name not in host_buffers
            and inside.issuperset([content, *node.users])
        }
        weights = constants | {node: program.weights[node] for node in updates}
        regions.append(Region.around(group, weights, updates))
    return regions


def warn(leftovers: list[Leftover]) -> None:
    if not leftovers:
        return
    kinds = list({(left.op, left.reason): left for left in reversed(leftovers)}.values())[::-1]
    lines = [f"  {leftover}" for leftover in kinds[:_LISTED]]
    count = counted(len(leftovers), "operator")
    warnings.warn(
        "\n".join([f"Lanewise leaves {count} to the host (see lanewise.explain):", *lines]),
        stacklevel=2,
    )


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _is_delegate(node: fx.Node) -> bool:
    return operator_name(node.target) == "executorch_call_delegate"


def _is_bookkeeping(node: fx.Node) -> bool:
    return (
        _is_item(node) or is_arithmetic(node) or (is_assertion(node) and not asserts_tensor(node))
    )


def probe(
    graph: fx.Graph, weights: Mapping[fx.Node, Weight], translator: RegionTranslator
) -> dict[fx.Node, Unsupported]:
    """Translates all that it can. What the host would compute becomes an input."""
    refusals: dict[fx.Node, Unsupported] = {}

    def declared(name: str, value: object) -> object:
        if isinstance(value, list | tuple):
            return [declared(name, item) for item in value]
        try:
            return translator.declare(name, value)
        except Unsupported as cause:
            return cause

    for node in graph.nodes:
        try:
            if node in weights:
                translator.values[node] = translator.constant(weights[node].tensor)
                continue
            if node.op == "call_function" and not collapsed_region(node):
                translator.translate(node)
                continue
        except Unsupported as cause:
            if node.op == "call_function":
                refusals[node.all_input_nodes[0] if _is_item(node) else node] = cause
        translator.values[node] = declared(node.name, example(node))
    return {node: cause for node, cause in refusals.items() if not collapsed_region(node)}


def _shared_numbers(found: Plan, integer_results: bool) -> list[fx.Node]:
    """The numbers that a region would have to hand out, and cannot."""
    return [
        node
        for group in map(set, found.groups())
        for node in group
        if isinstance(example(node), Symbolic | Number)
        and not (integer_results and isinstance(example(node), torch.SymInt))
        and not group.issuperset(node.users)
    ]


def _spread(calls: list[fx.Node], host: set[fx.Node]) -> None:
    """Adds to `host` the nodes that cannot be parted from it."""
    count = -1
    while count != len(host):
        count = len(host)
        for node in calls:
            sources = node.all_input_nodes
            if _is_item(node) and node in host:
                host.add(sources[0])
            elif _is_bookkeeping(node) and any(source in host for source in sources):
                host.add(node)
            elif node in host and "as_strided" in operator_name(node.target):
                host.update(views_up_to(sources[0]))  # it addresses their whole storage
        # The host computes the sizes that it uses, which spares a region from handing them out.
        for node in reversed(calls):
            if is_arithmetic(node) and any(user in host for user in node.users):
                host.add(node)


def _stages(calls: list[fx.Node], host: set[fx.Node]) -> dict[int, list[fx.Node]]:
    stage: dict[fx.Node, int] = {}
    last_effect = 0
    for node in calls:
        earliest = max((stage.get(source, 0) for source in node.all_input_nodes), default=0)
        ordered = node in host and node.is_impure() and not is_assertion(node)
        earliest = max(earliest, last_effect) if ordered else earliest
        stage[node] = earliest + (earliest + (node in host)) % 2
        last_effect = stage[node] if ordered else last_effect
    # Work moves next to its users, so that a weight is dequantized where it is multiplied.
    for node in reversed(calls):
        users = [stage[user] for user in node.users if user in stage and not is_assertion(user)]
        if node not in host and users:
            stage[node] = min(users) // 2 * 2
    stages = defaultdict(list)
    for node in calls:
        if _is_item(node) or is_assertion(node):
            stage[node] = max((stage.get(s, 0) for s in node.all_input_nodes), default=0)
            stage[node] += (stage[node] + (node in host)) % 2
        stages[stage[node]].append(node)
    return dict(sorted(stages.items()))
