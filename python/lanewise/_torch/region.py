"""A set of FX nodes that becomes one Lanewise graph."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from lanewise._aten import DType, Translator, Unsupported, Value
from lanewise._aten.nodes import (
    check_tensor,
    example,
    held_shape,
    is_channels_last,
    is_control_flow,
)
from lanewise._aten.registry import operator_name
from lanewise._aten.short_slices import true_shapes
from lanewise._aten.symbols import Symbolic, Symbols, bounds, is_data
from lanewise._torch import control
from lanewise._torch.assumptions import Assumptions
from lanewise._torch.functionalize import is_body
from lanewise._torch.program import Weight

# The operator that stands for a whole region in a host's graph. Its last argument is a key here.
REGION_OPERATOR = "lanewise.region."
COLLAPSED: "weakref.WeakValueDictionary[str, Region]" = weakref.WeakValueDictionary()

_NUMBER_TYPES = {torch.SymFloat: DType.F64, torch.SymBool: DType.BOOL}


@dataclass(eq=False)
class Region:
    nodes: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    weights: dict[fx.Node, Weight]
    updates: dict[fx.Node, fx.Node] = field(default_factory=dict)  # of the weights that are state

    @classmethod
    def around(
        cls,
        nodes: list[fx.Node],
        weights: Mapping[fx.Node, Weight],
        updates: Mapping[fx.Node, fx.Node] | None = None,
    ) -> "Region":
        """Finds what goes in and out. The graph's output lists each of `updates` once."""
        inside, updates = set(nodes), dict(updates or {})
        used = dict.fromkeys(i for node in nodes for i in node.all_input_nodes if i not in inside)

        def is_needed(node: fx.Node, user: fx.Node) -> bool:
            if user.op != "output":
                return user not in inside
            results: Any = user.args[0]
            return sum(r is node for r in results) > sum(u is node for u in updates.values())

        return cls(
            nodes,
            [node for node in used if node not in weights and not is_body(node)],
            [node for node in nodes if any(is_needed(node, user) for user in node.users)],
            {node: weights[node] for node in (*used, *updates) if node in weights},
            updates,
        )

    def nested(self) -> list["Region"]:
        """This region, and those that its nodes stand for."""
        return [self, *filter(None, map(collapsed_region, self.nodes))]


def collapsed_region(node: fx.Node) -> Region | None:
    if node.op != "call_function" or not operator_name(node.target).startswith(REGION_OPERATOR):
        return None
    return COLLAPSED[str(node.args[-1])]


class Refusal(Exception):
    """A region cannot be translated, because of `node`."""

    def __init__(self, node: fx.Node, cause: Unsupported) -> None:
        super().__init__(f"{node.name} ({operator_name(node.target)}): {cause}")
        self.node = node
        self.cause = cause


class RegionTranslator(Translator):
    """`state_names` names, by identity, the weights that another graph writes or reads too.

    A host expects each result to have the shape that was traced. With none, it may be shorter.
    """

    def __init__(
        self,
        state_names: Mapping[str, str] | None = None,
        assumptions: Assumptions | None = None,
        *,
        hosted: bool = True,
    ) -> None:
        super().__init__()
        self._state_names = state_names or {}
        self._assumptions = assumptions or Assumptions()
        self._hosted = hosted
        self.symbols = Symbols(self, self._assumptions.least)
        self._states: dict[str, Value] = {}

    def build(self, region: Region) -> "RegionTranslator":
        """Makes the region the whole graph, or raises Refusal."""
        # With the plain symbols first, a size such as n * m is checked against them.
        for value in map(example, region.inputs):
            for dim in (
                value.shape if isinstance(value, torch.Tensor) and not value.is_nested else ()
            ):
                if isinstance(dim, torch.SymInt) and dim.node.expr.is_Symbol:
                    self.symbols.declare(dim)
        for node in region.inputs:
            try:
                self.values[node] = self.declare(node.name, example(node))
            except Unsupported as cause:
                raise Refusal(next(n for n in region.nodes if n in node.users), cause) from cause
        known = self.symbols.sizes.keys() | self.symbols.data.keys()
        for condition, text in self._assumptions.conditions.items():
            if condition.free_symbols <= known:
                self.symbols.require(condition, text)
        for node, result in zip(region.outputs, self._emit(region), strict=True):
            dtype = _NUMBER_TYPES.get(type(example(node)), DType.I64)
            self.output(result if isinstance(result, Value) else self.tensor(result, dtype))
        return self

    def declare(self, name: str, example: Any) -> Any:
        """Adds the input for a tensor or an integer. A size is the n of an empty [0, n] tensor."""
        if isinstance(example, torch.Tensor):
            dtype, shape = check_tensor(example), held_shape(example)
            given = self.input(name, dtype, [self.symbols.declare(dim) for dim in shape])
            # This does nothing, but for refusing an odd size where the export says 2 * n.
            given = self.reshape(given, [self.symbols.dim(dim) for dim in shape])
            is_image = (
                example.dim() == len(shape) == 4
                and dtype != DType.BOOL
                and is_channels_last(example)
            )
            return self._as_channels_last(given) if is_image else given
        if isinstance(example, int):
            self.input(name, DType.I64, [])
            return example
        if not isinstance(example, torch.SymInt):
            raise Unsupported(
                f"the host can pass tensors and integers, but not a {type(example).__name__}",
                "keep the number in a tensor",
            )
        if not is_data(example) and bounds(example)[0] >= 0:
            return self.input(name, DType.I64, [0, self.symbols.declare(example)]).shape[1]
        value = self.symbols.data[example.node.expr] = self.input(name, DType.I64, [])
        return value

    def _as_channels_last(self, image: Value) -> Value:
        """Tells the library of the layout. The bitcast keeps the permutations from cancelling."""
        pixels = self.node("bitcast", self.permute(image, (0, 2, 3, 1)), dtype=image.dtype)
        return self.permute(pixels, (0, 3, 1, 2))

    def translate(self, node: fx.Node) -> None:
        if (region := collapsed_region(node)) is None:
            return super().translate(node)
        tensors, sizes = self.operand(node.args[:2])
        # The region's symbols are tied to this graph's by position, not by name.
        outer, self.symbols = self.symbols, Symbols(self, self._assumptions.least)
        for formal, argument in zip(region.inputs, (*tensors, *sizes), strict=True):
            self.values[formal] = argument
            self.symbols.match(example(formal), argument)
        self.values[node] = self._emit(region)
        self.symbols = outer
        for result, value in zip(example(node), self.values[node], strict=False):
            self.symbols.match(result, value)

    def spawn(self) -> "RegionTranslator":
        """An empty graph, for a body of control flow."""
        inner = copy.copy(self)
        Translator.__init__(inner)
        inner.symbols = Symbols(inner, self._assumptions.least)
        inner.name = self.name
        inner._hosted = True
        return inner

    def inline(self, body: fx.Graph, results: list[fx.Node]) -> None:
        """Translates a body whose placeholders have their values."""
        calls = [node for node in body.nodes if node.op == "call_function"]
        try:
            self._emit(Region(calls, [], results, {}))
        except Refusal as refusal:
            reason = f"its body has {operator_name(refusal.node.target)}: {refusal.cause.reason}"
            raise Unsupported(reason, refusal.cause.remedy) from refusal

    def _dispatch(self, node: fx.Node) -> Any:
        if is_control_flow(node):
            return self._checked(control.translate(self, node), example(node))
        return super()._dispatch(node)

    def _emit(self, region: Region) -> Sequence[Any]:
        for node, weight in region.weights.items():
            try:
                self.values[node] = self._weight(weight, node in region.updates)
            except Unsupported as cause:
                self.values[node] = cause  # for its user to raise
        results = [*region.outputs, *region.updates.values()]
        self.true_shapes |= true_shapes(
            region.nodes, self.symbols.may_be_small, results, self._hosted
        )
        for node in region.nodes:
            try:
                self.translate(node)
                if node in region.outputs and isinstance(example(node), Symbolic):
                    self.operand(node)
            except Unsupported as cause:
                raise Refusal(node, cause) from cause
        for node, content in region.updates.items():
            self.update_state(self.operand(node), self.operand(content))
        return [self.operand(node) for node in region.outputs]

    def _weight(self, weight: Weight, written: bool) -> Value:
        name = self._state_names.get(weight.identity) if self._state_names else None
        if name is None and not written:
            return self.constant(weight.tensor)
        if weight.identity not in self._states:
            initial = self.constant(weight.tensor)
            self._states[weight.identity] = self.state(name or weight.name, initial)
        return self._states[weight.identity]
