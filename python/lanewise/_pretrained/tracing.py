"""Traces a function of a model without its weights, and makes graphs of the trace."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from lanewise._aten import Translator, Value
from lanewise._aten.nodes import example, is_arithmetic, is_assertion, source_name
from lanewise._aten.symbols import expression_of
from lanewise._compat import check
from lanewise._graph import Graph
from lanewise._library import Error, Status
from lanewise._pretrained import attention, blocks
from lanewise._torch.assumptions import Assumptions, assumptions_of
from lanewise._torch.program import Program, Weight
from lanewise._torch.region import Refusal, Region, RegionTranslator

# Gives a weight's value in a graph. It takes the tensor that stood for the weight in the trace.
Binder = Callable[[Translator, Tensor], Value]


@dataclass(frozen=True)
class Example:
    """An input, and how each of its axes may vary. Axes of one name are equal."""

    tensor: Tensor
    axes: Sequence[str | None]
    largest: Mapping[str, int] | None = None

    def dims(self) -> dict[int, Any]:
        bounds, auto = self.largest or {}, torch.export.Dim.AUTO
        return {
            axis: torch.export.Dim.DYNAMIC(max=bounds[name]) if name in bounds else auto
            for axis, name in enumerate(self.axes)
            if name
        }


class _Root(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any], inputs: Mapping[str, Example]):
        super().__init__()
        self.model = model
        self._call = call
        self._axes = {name: given.axes for name, given in inputs.items()}

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        sizes: dict[str, int] = {}
        for name, tensor in inputs.items():
            for axis, size in zip(self._axes[name], tensor.shape, strict=False):
                if axis:
                    check(sizes.setdefault(axis, size) == size)
        return self._call(**inputs)


@dataclass(frozen=True)
class Trace:
    program: Program
    assumptions: Assumptions
    inputs: dict[str, fx.Node]

    def whole(self) -> Region:
        calls = [node for node in self.program.graph.nodes if node.op == "call_function"]
        return self._region(calls, list(self.inputs.values()), self.program.outputs)

    def split(self, name: str) -> tuple[Region, Region]:
        """The work that needs no input but `name`, and the rest, which takes its results last."""
        source, fixed = self.inputs[name], set(self.program.constants())
        known = set().union(*(expression_of(n).free_symbols for n in example(source).shape))
        early = {source}
        calls = self.whole().nodes
        for node in calls:
            if is_arithmetic(node):
                size = example(node)
                if not isinstance(size, torch.SymInt) or size.node.expr.free_symbols <= known:
                    fixed.add(node)
            elif not is_assertion(node) and all(
                n in fixed or n in early for n in node.all_input_nodes
            ):
                (fixed if early.isdisjoint(node.all_input_nodes) else early).add(node)
        handed = [
            node
            for node in calls
            if node in early and any(u not in early and not is_arithmetic(u) for u in node.users)
        ]
        others = [node for node in self.inputs.values() if node is not source]
        needed = _behind(handed, fixed | early)
        return (
            self._region([node for node in calls if node in needed], [source], handed),
            self._region(
                [n for n in calls if n not in early], others + handed, self.program.outputs
            ),
        )

    def _region(
        self, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
    ) -> Region:
        if self.program.writes:
            raise Error("it changes its own buffers or inputs as it runs", Status.UNSUPPORTED)
        return Region(nodes, inputs, outputs, Region.around(nodes, self.program.weights).weights)

    def build(self, region: Region, bind: Binder) -> Graph:
        try:
            return _Builder(self.assumptions, bind).build(region)
        except Refusal as refusal:
            cause = f"{source_name(refusal.node)} is {refusal.node.target}: {refusal.cause.reason}"
            raise Error(cause, Status.UNSUPPORTED) from None


def _behind(results: Iterable[fx.Node], among: set[fx.Node]) -> set[fx.Node]:
    found, waiting = set(results), list(results)
    while waiting:
        sources = {n for n in waiting.pop().all_input_nodes if n in among and not is_arithmetic(n)}
        waiting += sources - found
        found |= sources
    return found


class _Builder(RegionTranslator):
    def __init__(self, assumptions: Assumptions, bind: Binder) -> None:
        super().__init__(assumptions=assumptions, hosted=False)
        self._bind = bind
        self._bound: dict[str, Value] = {}

    def _weight(self, weight: Weight, written: bool) -> Value:
        if weight.identity not in self._bound:
            self._bound[weight.identity] = self._bind(self, weight.tensor)
        return self._bound[weight.identity]

    def _dispatch(self, node: fx.Node) -> Any:
        if node.target in attention.OPERATORS:
            return attention.translate(self, node)
        return super()._dispatch(node)


def trace(
    model: nn.Module,
    call: Callable[..., Any],
    inputs: Mapping[str, Example],
    *,
    each_block: bool = False,
) -> Trace:
    """`call` takes the inputs by name, and returns a list of tensors. No weight is read."""
    root = _Root(model, call, inputs)

    def attempt(blocks_traced: contextlib.AbstractContextManager[None]) -> Trace:
        with blocks_traced, torch.no_grad():
            exported = torch.export.export(
                root,
                ({name: given.tensor for name, given in inputs.items()},),
                dynamic_shapes=({name: given.dims() for name, given in inputs.items()},),
                strict=False,
            )
        assumptions = assumptions_of(exported)
        program = Program.from_aten(exported)
        blocks.expand(program)
        return Trace(program, assumptions, dict(zip(inputs, program.inputs, strict=True)))

    if not each_block:
        with contextlib.suppress(blocks.NotAlike):
            return attempt(blocks.traced_once(root))
    return attempt(contextlib.nullcontext())
