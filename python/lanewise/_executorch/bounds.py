"""Upper bounds for sizes from data, by which ExecuTorch plans a delegate's results."""

import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import fx

from lanewise._aten.nodes import READS, example, source_name
from lanewise._aten.registry import operator_name
from lanewise._aten.symbols import expression_of, is_data
from lanewise._compat import ValueRanges, bound_sympy, int_oo, pytree
from lanewise._library import Error, Status

_LARGEST = 2**31 - 1  # of ExecuTorch's sizes; torch writes "no bound" as a larger number
# The argument that has at least as many elements as the operator selects.
_SELECT_FROM = {
    **dict.fromkeys(("aten.nonzero", "aten.nonzero_numpy", "aten.argwhere", "aten.where"), 0),
    **dict.fromkeys(("aten._unique", "aten._unique2", "aten.unique_dim"), 0),
    "aten.unique_consecutive": 0,
    "aten.index.Tensor": 1,
    "torchvision.nms": 1,
}
_SUMS = ("aten.sum", "aten.sum.dim_IntList")


class Bounds:
    """Torch knows some bounds, and others follow from the operator that finds the size."""

    def __init__(self, graph: fx.Graph) -> None:
        self._derived: dict[sympy.Symbol, int] = {}
        self._origins: dict[sympy.Symbol, fx.Node] = {}
        for node in graph.nodes:
            for size in filter(is_data, _sizes_in(example(node))):
                symbol = expression_of(size)
                if symbol.is_Symbol and symbol not in self._origins:
                    self._origins[symbol] = node
                    if (most := self._most_selected(node)) is not None:
                        self._derived[symbol] = most

    def require(self, size: torch.SymInt, result: fx.Node) -> int:
        """The bound of one of the result's sizes, or an error that says how to give it one."""
        if (most := self._find(size)) is not None:
            return most
        origins = [
            f"{source_name(node)} ({operator_name(node.target)})"
            for symbol, node in self._origins.items()
            if symbol in expression_of(size).free_symbols
        ]
        raise Error(
            f"{source_name(result)} has a size that {' and '.join(origins) or 'the model'} takes "
            "from data, and ExecuTorch needs an upper bound to plan its memory. State one in the "
            "model, as in torch._check(n <= 1000) or torch._check(y.shape[0] <= 1000).",
            Status.UNSUPPORTED,
        )

    def tell_torch(self, size: torch.SymInt) -> None:
        environment: Any = size.node.shape_env
        for symbol in expression_of(size).free_symbols & self._derived.keys():
            least = int(max(environment.bound_sympy(symbol).lower, 0))
            environment.constrain_symbol_range(symbol, least, max(least, self._derived[symbol]))

    def _find(self, size: int | torch.SymInt) -> int | None:
        if isinstance(size, int):
            return size
        environment: Any = size.node.shape_env
        ranges = {}
        for symbol in expression_of(size).free_symbols:
            known = environment.bound_sympy(symbol)
            most = min(known.upper, self._derived.get(symbol, int_oo))
            if most > _LARGEST and symbol in environment.backed_var_to_val:
                most = environment.backed_var_to_val[symbol]  # ExecuTorch plans for the example
            ranges[symbol] = ValueRanges(min(known.lower, most), most)
        most = bound_sympy(expression_of(size), ranges).upper
        return max(int(most), 0) if most <= _LARGEST else None

    def _elements(self, dims: Iterable[int | torch.SymInt]) -> int | None:
        found = [self._find(dim) for dim in dims]
        known = [most for most in found if most is not None]
        return math.prod(known) if len(known) == len(found) else None

    def _most_selected(self, node: fx.Node) -> int | None:
        name = operator_name(node.target)
        arguments: Any = fx.node.map_arg(node.args, example)
        if name in ("aten.slice.Tensor", "aten.slice_copy.Tensor"):
            return self._find(arguments[0].shape[arguments[1] if len(arguments) > 1 else 0])
        if name == "aten.masked_select":
            return self._elements(torch.broadcast_shapes(*(x.shape for x in arguments)))
        if name == "aten.bincount" and len(arguments) > 2:
            # As a rule, minlength is the number of classes. A call with more is an error.
            is_stated = self._find(example(node).shape[0]) is not None
            return None if is_stated else self._find(arguments[2]) or None
        if name in _SELECT_FROM:
            sources = filter(torch.is_tensor, pytree.tree_leaves(arguments[_SELECT_FROM[name]]))
            counts = [self._elements(source.shape) for source in sources]
            return None if None in counts else max(filter(None, counts), default=0)
        if name in READS and operator_name((total := node.all_input_nodes[0]).target) in _SUMS:
            terms = example(total.args[0])
            return self._elements(terms.shape) if terms.dtype == torch.bool else None
        return None


def _sizes_in(value: object) -> list[Any]:
    return [
        size
        for leaf in pytree.tree_leaves(value)
        for size in (
            leaf.shape if isinstance(leaf, torch.Tensor) and not leaf.is_nested else [leaf]
        )
        if isinstance(size, torch.SymInt)
    ]


def bound_results(graph: fx.Graph, results: Iterable[fx.Node]) -> None:
    """Tells torch the bounds that it lacks for these results of an edge graph."""
    bounds = Bounds(graph)
    for result in results:
        if isinstance(example(result), torch.Tensor):
            for size in filter(is_data, example(result).shape):
                bounds.require(size, result)
                bounds.tell_torch(size)
