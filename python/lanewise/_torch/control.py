"""Translates torch's control flow. Each body becomes a graph of its own."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import fx

from lanewise._aten import Dim, DType, Unsupported, Value
from lanewise._aten.nodes import example
from lanewise._aten.registry import operator_name
from lanewise._aten.short_slices import as_traced
from lanewise._aten.symbols import Symbolic, bounds, expression_of, is_data
from lanewise._compat import pytree
from lanewise._torch.functionalize import attribute_of, functional_body
from lanewise._torch.program import drop_unused

if TYPE_CHECKING:
    from lanewise._torch.region import RegionTranslator

_NUMBER_TYPES: dict[type, DType] = {
    float: DType.F64,
    torch.SymFloat: DType.F64,
    bool: DType.BOOL,
    torch.SymBool: DType.BOOL,
}


def _graph_of(body: fx.Node) -> fx.Graph:
    if (graph := functional_body(attribute_of(body))) is None:
        raise Unsupported("its body writes to an operand", "have it return the new tensor instead")
    drop_unused(graph)
    return graph


def _formals(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def _results(graph: fx.Graph) -> list[Any]:
    return list(pytree.tree_leaves(graph.output_node().args[0]))


def _traced(argument: Any) -> Any:
    return example(argument) if isinstance(argument, fx.Node) else argument


def _tensor(t: RegionTranslator, operand: Any, traced: object) -> Value:
    """A number becomes a tensor of rank 0, and so does None."""
    if isinstance(traced, torch.Tensor):
        return operand  # type: ignore[no-any-return]
    dtype = _NUMBER_TYPES.get(type(traced), DType.I64)
    return t.tensor(0 if operand is None else operand, dtype)


def _given(t: RegionTranslator, argument: Any) -> Value:
    operand = as_traced(t, argument) if isinstance(argument, fx.Node) else argument
    return _tensor(t, operand, _traced(argument))


def _condition(t: RegionTranslator, operand: Any) -> Value:
    return t.reshape(t.tensor(operand, DType.BOOL), [])


def _carrier(t: RegionTranslator, size: Dim) -> Value:
    """An empty tensor, by which a body learns a size."""
    return t.broadcast(t.tensor(0, DType.I64), [0, size])


@contextlib.contextmanager
def _scope(t: RegionTranslator) -> Iterator[None]:
    """One of torch's symbols stands for another number each time that its graph is inlined."""
    symbols, name, current = t.symbols, t.name, t.current
    t.symbols = copy.copy(symbols)
    t.symbols.sizes, t.symbols.data = dict(symbols.sizes), dict(symbols.data)
    try:
        yield
    finally:
        t.symbols, t.name, t.current = symbols, name, current


def _inline(t: RegionTranslator, graph: fx.Graph, operands: Sequence[Any]) -> list[Value]:
    with _scope(t):
        for formal, operand in zip(_formals(graph), operands, strict=True):
            t.values[formal] = operand
            if isinstance(traced := example(formal), Symbolic) and isinstance(operand, Value):
                t.symbols.data[traced.node.expr] = operand
            else:
                t.symbols.match(traced, operand)
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(attribute := attribute_of(node), torch.Tensor):
                t.values[node] = t.constant(attribute)
        results = _results(graph)
        t.inline(graph, [result for result in results if isinstance(result, fx.Node)])
        return [_given(t, result) for result in results]


def _numbers(traced: object) -> Sequence[Any]:
    found = traced.shape if isinstance(traced, torch.Tensor) else [traced]
    return [number for number in found if isinstance(number, Symbolic)]


class _Body:
    """A body's graph with its inputs declared, and what the graph around it passes for them.

    `own` are torch's examples of the inputs that change from one run to the next, which come
    first. A captured constant becomes one of the body's, so that it can be packed.
    """

    def __init__(self, outer: RegionTranslator, own: Sequence[Any], captured: Sequence[Any]):
        self.outer = outer
        self.graph = inner = outer.spawn()
        self.passed: list[Value] = []  # after the caller's own
        shared = [*(x for x in own if isinstance(x, torch.Tensor)), *map(_traced, captured)]
        sizes, data = self._declare_symbols(shared)
        self.own = [self._declare("carried", traced) for traced in own]
        tensors = [self._capture(argument) for argument in captured]
        dims = {dim for x in (*self.own, *tensors) if x is not None for dim in x.shape}
        for symbol, size in sizes.items():
            if size not in dims:
                self._pass(str(symbol), _carrier(outer, outer.symbols.dim(symbol)), [0, size])
        for symbol in data:
            inner.symbols.data[symbol] = self._pass(str(symbol), outer.symbols.data[symbol], [])
        self.captured = [
            inner.operand(_traced(argument)) if tensor is None else tensor
            for argument, tensor in zip(captured, tensors, strict=True)
        ]

    def take_size(self, size: Dim) -> Dim:
        symbol = self.graph.symbol()
        self._pass("size", _carrier(self.outer, size), [0, symbol])
        return symbol

    def give(self, results: Sequence[Value]) -> RegionTranslator:
        for result in results or [self.graph.tensor(0, DType.I64)]:
            self.graph.output(result)
        return self.graph

    def _declare_symbols(
        self, examples: Sequence[Any]
    ) -> tuple[dict[sympy.Symbol, Dim], list[sympy.Symbol]]:
        """Gives those that are sizes in the body, and those that are numbers read from data."""
        numbers = [number.node for traced in examples for number in _numbers(traced)]
        environments = {s: n.shape_env for n in numbers for s in n.expr.free_symbols}
        sizes, data, known = {}, [], self.outer.symbols
        for symbol in sorted(environments, key=str):
            is_size = known.find(symbol) is not None
            number: Any = is_size and environments[symbol].create_symintnode(symbol, hint=None)
            if symbol in known.data and not (is_size and bounds(number)[0] >= 0):
                data.append(symbol)
            elif is_size:
                sizes[symbol] = self.graph.symbols.declare(number)
        return sizes, data

    def _declare(self, name: str, traced: object) -> Value:
        if isinstance(traced, torch.Tensor):
            return self.graph.declare(name, traced)  # type: ignore[no-any-return]
        return self.graph.input(name, _NUMBER_TYPES.get(type(traced), DType.I64), [])

    def _pass(self, name: str, value: Value, shape: Sequence[Dim]) -> Value:
        self.passed.append(value)
        return self.graph.input(name, value.dtype, shape)

    def _capture(self, argument: Any) -> Value | None:
        if not isinstance(_traced(argument), torch.Tensor):
            return None
        value = _given(self.outer, argument)
        if (constant := self.graph.constant_like(value, self.outer)) is not None:
            return constant
        self.passed.append(value)
        return self._declare(argument.name, example(argument))


def _open_dims(t: RegionTranslator, branches: Sequence[fx.Graph]) -> list[tuple[int, int]]:
    """The results and axes whose size is not known until a branch has run."""
    pairs = zip(*([_traced(result) for result in _results(b)] for b in branches), strict=True)
    return [
        (index, axis)
        for index, (a, b) in enumerate(pairs)
        if isinstance(a, torch.Tensor)
        for axis, (x, y) in enumerate(zip(a.shape, b.shape, strict=True))
        if expression_of(x) != expression_of(y) or t.symbols.find(expression_of(x)) is None
    ]


def _cond(t: RegionTranslator, predicate: Any, yes: fx.Node, no: fx.Node, operands: Any) -> Any:
    condition, branches = _condition(t, t.operand(predicate)), [_graph_of(yes), _graph_of(no)]

    def choose(count: int, finish: Callable[[_Body, list[Value]], list[Value]]) -> list[Value]:
        bodies = [_Body(t, [], operands) for _ in branches]
        graphs = [
            body.give(finish(body, _inline(body.graph, branch, body.captured)))
            for body, branch in zip(bodies, branches, strict=True)
        ]
        return t.control("if", graphs, max(count, 1), condition, *bodies[0].passed)[:count]

    # Such sizes come from a first pass, from which the library prunes all that they do not need.
    def measure(body: _Body, results: list[Value]) -> list[Value]:
        return [body.graph.tensor(results[i].shape[axis], DType.I64) for i, axis in open_dims]

    def fit(body: _Body, results: list[Value]) -> list[Value]:
        shapes = [list(result.shape) for result in results]
        for (index, axis), size in zip(open_dims, sizes, strict=True):
            shapes[index][axis] = body.take_size(size)
        return list(map(body.graph.reshape, results, shapes))

    open_dims = _open_dims(t, branches)
    sizes = list(map(t.data_size, choose(len(open_dims), measure))) if open_dims else []
    return choose(len(_results(branches[0])), fit)


def _while(t: RegionTranslator, test: fx.Node, step: fx.Node, carried: Any, captured: Any) -> Any:
    tested, stepped = _graph_of(test), _graph_of(step)
    initial = [_given(t, argument) for argument in carried]
    around = [_given(t, a) if torch.is_tensor(_traced(a)) else t.operand(a) for a in captured]
    (first,) = _inline(t, tested, [*initial, *around])
    own = [example(formal) for formal in _formals(stepped)[: len(carried)]]
    body = _Body(t, [True, *own], captured)
    results = _inline(body.graph, stepped, [*body.own[1:], *body.captured])
    (again,) = _inline(body.graph, tested, [*results, *body.captured])
    graph = body.give([_condition(body.graph, again), *results])
    operands = _condition(t, first), *initial, *body.passed
    return t.control("while", [graph], 1 + len(results), *operands)[1:]


def _for(
    t: RegionTranslator,
    step: fx.Node,
    initial: Sequence[Value],
    sliced: Sequence[Value],
    captured: Any,
    repeats: int = 1,
) -> list[Value]:
    """The body returns its results `repeats` times over."""
    stepped = _graph_of(step)
    own = [example(formal) for formal in _formals(stepped)[: len(initial) + len(sliced)]]
    body = _Body(t, own, captured)
    results = _inline(body.graph, stepped, [*body.own, *body.captured]) * repeats
    operands = *initial, *sliced, *body.passed
    counts = {"carried": len(initial), "sliced": len(sliced)}
    return t.control("for", [body.give(results)], len(results), *operands, **counts)


def _scan(t: RegionTranslator, step: fx.Node, initial: Any, xs: Any, captured: Any) -> Any:
    return _for(t, step, [_given(t, x) for x in initial], [_given(t, x) for x in xs], captured)


def _map(t: RegionTranslator, step: fx.Node, xs: Any, captured: Any) -> Any:
    return _scan(t, step, [], xs, captured)


def _associative_scan(t: RegionTranslator, step: fx.Node, xs: Any, captured: Any) -> Any:
    """From left to right."""
    wholes = [_given(t, x) for x in xs]
    heads = [t.slice(x, 0, 0, 1) for x in wholes]
    rests = [t.slice(x, 0, 1, x.shape[0] - 1) for x in wholes]
    initial = [t.reshape(head, head.shape[1:]) for head in heads]
    stacks = _for(t, step, initial, rests, captured, repeats=2)[len(xs) :]
    return [t.node("concat", *parts, axis=0) for parts in zip(heads, stacks, strict=True)]


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
}


def translate(t: RegionTranslator, node: fx.Node) -> list[Any]:
    results = _TRANSLATIONS[operator_name(node.target)](t, *node.args)
    traced = example(node)
    for number, value in zip(traced, results, strict=True):
        if is_data(number):
            t.symbols.data[number.node.expr] = value
    return [None if x is None else value for x, value in zip(traced, results, strict=True)]
