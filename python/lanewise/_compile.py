"""Runs an ExportedProgram as one Lanewise graph, with no host."""

import functools
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lanewise import _stored
from lanewise._aten.nodes import example
from lanewise._aten.symbols import Symbolic
from lanewise._compat import pytree
from lanewise._graph import Graph
from lanewise._library import Error, Status
from lanewise._runtime import Model, Option, Options
from lanewise._stored import StoredGraph
from lanewise._torch.assumptions import Assumptions, assumptions_of, warn_of_fixed_lengths
from lanewise._torch.call import Call, Order, held_types, order_of, with_torchs_threads
from lanewise._torch.guards import Guard
from lanewise._torch.plan import plan
from lanewise._torch.program import Program
from lanewise._torch.region import Refusal, Region, RegionTranslator


# Users keep pickles, which name _Interface, Guard and _unpickle: their places and fields must stay.
@dataclass(frozen=True)
class _Interface:
    """How a Python call maps to the graph's inputs and outputs."""

    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    fixed_inputs: dict[int, object]  # by position among the flattened arguments
    fixed_outputs: dict[int, object]
    numbers: list[int]  # the graph's outputs that are Python numbers
    written: list[int]  # the graph's inputs whose new contents follow the other outputs
    orders: list[Order]
    guards: list[Guard]  # only with a graph of format 1
    held: tuple[dict[int, torch.dtype], ...] = ({}, {})  # see Call


class Compiled:
    """A callable with the exported module's signature. It keeps the module's mutable buffers."""

    def __init__(self, graph: Graph | StoredGraph, interface: _Interface, options: Options) -> None:
        # A Graph borrows the module's memory, which may later change or move.
        self._graph = StoredGraph(_stored.store(graph)) if isinstance(graph, Graph) else graph
        self._interface = interface
        self._options = options
        model = Model(graph, with_torchs_threads(options))
        self._call = Call(model, interface.orders, interface.guards, interface.held, recycles=True)
        spec = interface.in_spec
        self._keywords = spec.child(1).context
        self._count = spec.num_leaves
        self._gives_leaf = interface.out_spec.is_leaf()
        self._is_flat = spec == pytree.tree_structure(((0,) * spec.num_leaves, {}))
        self._is_direct = self._is_flat and not interface.fixed_inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        interface = self._interface
        is_direct = self._is_direct and not kwargs and len(args) == self._count
        arguments = args if is_direct else self._flatten(args, kwargs)
        results: list[Any] = self._call(arguments)
        if interface.written or interface.numbers or interface.fixed_outputs:
            self._finish(arguments, results)
        return results[0] if self._gives_leaf else interface.out_spec.unflatten(results)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for lw_graph_load_file. Mutable buffers have their initial values."""
        _stored.save(self._graph, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_stored.store(self._graph), self._interface, self._options)

    def _finish(self, arguments: Any, results: list[Any]) -> None:
        interface = self._interface
        for index in reversed(interface.written):
            arguments[index].copy_(results.pop())
        for index in interface.numbers:
            results[index] = results[index].item()
        for index, value in interface.fixed_outputs.items():
            results.insert(index, value)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: Any = args
        if kwargs or not self._is_flat or len(args) != self._count:
            if set(kwargs) != set(self._keywords):
                raise TypeError(f"the keyword arguments are {self._keywords}, not {list(kwargs)}")
            ordered = {name: kwargs[name] for name in self._keywords}
            try:
                leaves = self._interface.in_spec.flatten_up_to((args, ordered))
            except ValueError as error:
                raise TypeError(f"the arguments differ from those exported: {error}") from None
        if not (fixed := self._interface.fixed_inputs):
            return leaves
        for index, value in fixed.items():
            if isinstance(leaves[index], torch.Tensor) or not _same(leaves[index], value):
                raise Error(f"argument {index} was exported as {value!r}, not {leaves[index]!r}")
        return [leaf for index, leaf in enumerate(leaves) if index not in fixed]


def _unpickle(stored: bytes, interface: _Interface, options: Options) -> Compiled:
    return Compiled(StoredGraph(stored), interface, options)


def _same(a: object, b: object) -> bool:
    return a == b or (a != a and b != b)  # NaN


def _varies(node: object) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), torch.Tensor | Symbolic)


def _fixed(nodes: list[Any]) -> dict[int, object]:
    return {
        index: example(node) if isinstance(node, fx.Node) else node
        for index, node in enumerate(nodes)
        if not _varies(node)
    }


def _translate(
    program: Program, inputs: list[fx.Node], outputs: list[fx.Node], assumptions: Assumptions
) -> Graph:
    region = Region(
        [node for node in program.graph.nodes if node.op == "call_function"],
        inputs,
        outputs,
        {n: weight for n, weight in program.weights.items() if n.users or n in program.writes},
        {node: value for node, value in program.writes.items() if node in program.weights},
    )
    return RegionTranslator(assumptions=assumptions, hosted=False).build(region)


def compile(exported: ExportedProgram, **options: Option) -> Compiled:
    """Makes a callable of a program that Lanewise can run whole. Options are as in the C API."""
    if not isinstance(exported, ExportedProgram):
        raise TypeError(
            f"expected the result of torch.export.export, not {type(exported).__name__}"
        )
    assumptions = assumptions_of(exported)
    warn_of_fixed_lengths(exported)
    program = Program.from_aten(exported)
    inputs = list(filter(_varies, program.inputs))
    results = list(filter(_varies, program.outputs))
    written = [index for index, node in enumerate(inputs) if node in program.writes]
    outputs = results + [program.writes[inputs[index]] for index in written]
    translate = functools.partial(_translate, program, inputs, outputs, assumptions)
    try:
        graph = translate()
    except Refusal:
        leftovers = plan(program.graph, program.weights, drops_assertions=True).leftovers
        try:
            graph = translate()  # the refusal may have gone with an assertion
        except Refusal as refusal:
            causes = list(map(str, leftovers)) or [str(refusal)]
            raise Error(
                "Lanewise cannot run the whole program. torch.compile and ExecuTorch can leave "
                "these to their own operators:\n  " + "\n  ".join(causes),
                Status.UNSUPPORTED,
            ) from None
    examples = [example(node) for node in outputs]
    interface = _Interface(
        exported.call_spec.in_spec,
        exported.call_spec.out_spec,
        _fixed(program.inputs),
        _fixed(program.outputs),
        [index for index, value in enumerate(examples) if isinstance(value, Symbolic)],
        written,
        [order_of(value) if isinstance(value, torch.Tensor) else None for value in examples],
        [],
        (held_types([example(node) for node in inputs]), held_types(examples)),
    )
    return Compiled(graph, interface, options)
