"""Finds the shapes that torch traced wrongly because it takes every size to be at least 2.

It gives x[-2:] two rows, although an x of one row gives one. Such a slice gets a symbol for its
true length, and the shapes after it are inferred again from that. Where they cannot be, the slice
keeps its traced length, and a guard refuses the sizes that would cut it short.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lanewise._aten import registry
from lanewise._aten.nodes import example, held_shape
from lanewise._aten.symbols import expression_of, is_data
from lanewise._compat import (
    FakeTensorMode,
    aten_original,
    enable_python_dispatcher,
    int_oo,
    pytree,
    schema_of,
)
from lanewise._graph import Dim

if TYPE_CHECKING:
    from lanewise._aten.translator import Translator

Shapes: TypeAlias = list[list[sympy.Expr]]  # of a node's results

_SLICES = ("aten.slice.Tensor", "aten.slice_copy.Tensor")
_DIVISIONS = ("aten.div.Tensor", "aten.div.Scalar")
_PRODUCTS = ("aten.mul.Tensor", "aten.mul.Scalar")


def true_shapes(
    nodes: Sequence[fx.Node],
    may_be_small: Callable[[sympy.Symbol], bool],
    results: Collection[fx.Node],
    results_are_planned: bool,
) -> dict[fx.Node, Shapes]:
    """For the nodes whose traced shapes may be wrong. A host plans memory for fixed dimensions."""
    cuts: dict[fx.Node, sympy.Symbol] = {}
    lengths: dict[object, sympy.Symbol] = {}
    for node in nodes:
        if key := _candidate(node, may_be_small):
            cuts[node] = lengths.setdefault(key, sympy.Dummy(integer=True))
    while True:
        shapes, kept = _propagate(nodes, cuts)
        for node in shapes.keys() & set(results):
            for traced, dim in zip(_traced(node), shapes[node][0], strict=False):
                # Patterns, such as logits for the last position, need a length of one to be fixed.
                if traced == 1 or (results_are_planned and traced.is_Integer):
                    kept |= dim.free_symbols
        if kept.isdisjoint(cuts.values()):
            return shapes
        cuts = {node: cut for node, cut in cuts.items() if cut not in kept}


def result_shape(t: Translator, result: int) -> Sequence[Any]:
    """Of the operator being translated: the true shape if it is known, or else torch's."""
    shapes = t.true_shapes.get(t.current) if t.current else None
    return shapes[result] if shapes else t.results[result].shape


def claim_length(t: Translator, axis: int, length: Dim) -> None:
    """Gives an axis's true length in the result, which torch may not know at small sizes."""
    dim = expression_of(result_shape(t, 0)[axis])
    if is_data(t.results[0].shape[axis]):  # which may be a new symbol, for this very length
        t.symbols.adopt(t.results[0].shape[axis], length, too_small(t, f"has the length {dim}"))
        return
    if not isinstance(dim, sympy.Dummy):
        t.symbols.dim(dim)
    t.symbols.equate(dim, length, too_small(t, f"has the length {t.results[0].shape[axis]}"))


def as_traced(t: Translator, node: fx.Node) -> Any:
    """The node's value in the shape that torch gave it, which an expansion relies on."""
    value = t.operand(node)
    if node not in t.true_shapes:
        return value
    traced = list(map(t.symbols.dim, held_shape(example(node))))
    for ours, theirs in zip(value.shape, traced, strict=True):
        t.require("eq", ours, theirs, too_small(t, "reads no slice that is cut short"))
    return t.reshape(value, traced)


def too_small(t: Translator, assumption: str) -> str:
    """The error for a call in which what torch traced for this operator is not so."""
    return (
        f"export assumed that '{t.name[-200:]}' {assumption}, which is not so at these "
        "sizes. Pass larger inputs, or export again for these shapes as fixed ones"
    )


def _traced(node: fx.Node) -> list[sympy.Expr]:
    return list(map(expression_of, example(node).shape))


def _axis(node: fx.Node) -> int:
    axis: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return int(axis % example(node).dim())


def _candidate(node: fx.Node, may_be_small: Callable[[sympy.Symbol], bool]) -> object:
    """Equal for slices that are cut short alike, and None for any node that never is."""
    if registry.operator_name(node.target) not in _SLICES:
        return None
    source, *limits = map(example, node.all_input_nodes)
    length, traced = source.shape[_axis(node)], example(node).shape[_axis(node)]
    if any(map(is_data, (*limits, length, traced))):
        return None
    key = expression_of(length), expression_of(traced)
    symbols = set().union(*(expression_of(size).free_symbols for size in (length, *limits)))
    return key if key[0] != key[1] and any(map(may_be_small, symbols)) else None


def _cuts_in(shapes: Shapes) -> set[sympy.Symbol]:
    return {cut for shape in shapes for dim in shape for cut in dim.atoms(sympy.Dummy)}


def _propagate(
    nodes: Sequence[fx.Node], cuts: dict[fx.Node, sympy.Symbol]
) -> tuple[dict[fx.Node, Shapes], set[sympy.Symbol]]:
    """Gives the shapes, and the cuts that must keep their traced length."""
    shapes: dict[fx.Node, Shapes] = {}
    kept: set[sympy.Symbol] = set()
    behind: dict[fx.Node, set[fx.Node]] = {}  # the slices that a node's values come from
    for node in nodes if cuts else ():
        sources = node.all_input_nodes
        behind[node] = {node} & cuts.keys()
        behind[node].update(*(behind.get(source, ()) for source in sources))
        behind[node] = {part for part in behind[node] if cuts[part] not in kept}
        kept.update(cuts[part] for part in behind[node] if _may_use_length(node, part, shapes))
        incoming = _cuts_in([shape for source in sources for shape in shapes.get(source, ())])
        if node not in cuts and incoming <= kept:
            continue
        if (found := _infer(node, shapes, cuts)) is None:
            kept |= incoming
        elif _cuts_in(found):
            shapes[node] = found
    return shapes, kept


def _may_use_length(node: fx.Node, part: fx.Node, shapes: dict[fx.Node, Shapes]) -> bool:
    """Whether a number in the node may be the slice's len(), which tracing made a constant."""
    length = example(part).shape[_axis(part)]
    if not isinstance(length, int) or node is part or not schema_of(node.target):
        return False
    if (name := registry.operator_name(node.target)) in (*_DIVISIONS, *_PRODUCTS):
        number = example(node.args[1]) if isinstance(node.args[1], fx.Node) else node.args[1]
        return any(
            _is_number(number, count if name in _DIVISIONS else 1 / count)
            for count in _counts(part)
        )
    formals = zip(schema_of(node.target).arguments, node.args, strict=False)
    sizes = [given for formal, given in formals if formal.name in ("size", "shape")]
    return length in pytree.tree_leaves(sizes) and not shapes.keys().isdisjoint(
        node.all_input_nodes
    )


def _counts(part: fx.Node) -> set[sympy.Expr]:
    """What a mean of the slice may divide by: its length, times any of its other dimensions."""
    others = _traced(part)
    counts = {others.pop(_axis(part))}
    for dim in others:
        counts |= {count * dim for count in counts}
    return counts - {sympy.S.Zero}


def _is_number(number: object, wanted: sympy.Expr) -> bool:
    if isinstance(number, torch.SymInt):
        return bool(number.node.expr == wanted)
    return isinstance(number, int | float) and wanted.is_number and number == float(wanted)


def _infer(
    node: fx.Node, shapes: dict[fx.Node, Shapes], cuts: dict[fx.Node, sympy.Symbol]
) -> Shapes | None:
    source: Any = node.all_input_nodes[0]
    if node.target is operator.getitem:
        return [shapes[source][node.args[1]]]  # type: ignore[index]
    if node in cuts:
        shape = list(shapes[source][0]) if source in shapes else _traced(node)
        shape[_axis(node)] = cuts[node]
        return [shape]
    name = registry.operator_name(node.target)
    if not schema_of(node.target) or not registry.find(name) or "as_strided" in name:
        return None
    found = _infer_without_assumptions(node, shapes)
    ranks = [
        result.dim() for result in pytree.tree_leaves(example(node)) if torch.is_tensor(result)
    ]
    return found if found and list(map(len, found)) == ranks else None


def _infer_without_assumptions(node: fx.Node, shapes: dict[fx.Node, Shapes]) -> Shapes | None:
    """Has torch run the operator on sizes that it knows nothing about, not even an example."""
    environment = ShapeEnv()
    unknowns: dict[sympy.Expr, torch.SymInt] = {}

    def unknown(size: sympy.Expr) -> int | torch.SymInt:
        if size.is_Integer:
            return int(size)
        if size not in unknowns:
            unknowns[size] = environment.create_unbacked_symint()
            environment.constrain_symbol_range(unknowns[size].node.expr, 0, int_oo)
        return unknowns[size]

    def stand_in(source: fx.Node) -> Any:
        value = example(source)
        if not isinstance(value, torch.Tensor):
            return unknown(value.node.expr) if isinstance(value, torch.SymInt) else value
        shape = shapes[source][0] if source in shapes else _traced(source)
        return torch.empty(list(map(unknown, shape)), dtype=value.dtype)

    target = aten_original(node.target)
    with (
        contextlib.suppress(Exception),  # an operator may refuse such sizes in any way
        FakeTensorMode(shape_env=environment),
        enable_python_dispatcher(),
        torch.no_grad(),
    ):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), stand_in)
        symbols = {number.node.expr: size for size, number in unknowns.items()}
        results = pytree.tree_leaves(target(*args, **kwargs))
        found = [list(map(expression_of, result.shape)) for result in results]
        is_known = all(dim.free_symbols <= symbols.keys() for shape in found for dim in shape)
        if is_known and not environment.deferred_runtime_asserts:
            return [[dim.xreplace(symbols) for dim in shape] for shape in found]
    return None
