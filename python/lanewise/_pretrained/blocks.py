"""Lets one trace serve all the blocks of a model that are alike.

The first block of each kind is traced between two markers. Each later one leaves only a marker,
which `expand` replaces by a copy of the first's nodes, with its own inputs and weights.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from lanewise._compat import pytree, write_count
from lanewise._torch.program import Program, drop_unused

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class NotAlike(Exception):
    """A block did something that a copy of its nodes would not repeat."""


@torch.library.custom_op("lanewise::block", mutates_args=())
def _marker(inputs: list[Tensor], like: list[Tensor], first: str, block: str) -> list[Tensor]:
    raise NotImplementedError("this operator is only traced")


@_marker.register_fake
def _(inputs: list[Tensor], like: list[Tensor], first: str, block: str) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in like]


class _UnreadableIndex:
    """Stands for `layer_idx`, which a block may hand to the cache but not look at."""

    def _refuse(self, *_: object) -> NoReturn:
        raise NotAlike

    __index__ = __bool__ = __float__ = __hash__ = __eq__ = __ne__ = __format__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __floordiv__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __rtruediv__ = _refuse


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and isinstance(child, GradientCheckpointingLayer):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]


def _fingerprint(value: object) -> Hashable:
    if isinstance(value, nn.Module) and not _tensors(value):
        return _structure(value)
    if isinstance(value, dict):
        return _fingerprint(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_fingerprint, value))
    return repr(value) if isinstance(value, _PLAIN) else id(value)


def _structure(block: nn.Module) -> Hashable:
    settings: list[Hashable] = [
        (name, type(module), key, _fingerprint(value))
        for name, module in block.named_modules()
        for key, value in [("", None), *vars(module).items()]
        if key not in _MODULE_FIELDS and not isinstance(value, _UnreadableIndex)
    ]
    settings += [(name, tensor.shape, tensor.dtype) for name, tensor in _tensors(block)]
    return tuple(settings)


def _signature(arguments: object) -> Hashable | None:
    """None if an argument could carry anything from one block to the next unseen."""
    leaves, spec = pytree.tree_flatten(arguments)
    if not all(isinstance(leaf, (*_PLAIN, Tensor, torch.SymInt, Cache)) for leaf in leaves):
        return None
    words = [
        f"{leaf.dtype}{leaf.shape}" if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves
    ]
    return (str(spec), *words)


def _only_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _with_tensors(tree: object, tensors: list[Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), tree)


@contextlib.contextmanager
def traced_once(model: nn.Module) -> Iterator[None]:
    """For one trace of `model`, which may raise NotAlike."""
    firsts: dict[Hashable, tuple[str, Any]] = {}
    owners = Counter(id(tensor) for _, tensor in _tensors(model))

    def call(name: str, kind: Hashable, run: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        if (signature := _signature((args, kw))) is None:
            return run(*args, **kw)
        inputs = _only_tensors((args, kw))
        if (kind, signature) in firsts:
            first, result = firsts[kind, signature]
            return _with_tensors(result, _marker(inputs, _only_tensors(result), first, name))
        inputs = _marker(inputs, inputs, name, "begin")
        args, kw = _with_tensors((args, kw), inputs)
        result = run(*args, **kw)
        if any(map(write_count, inputs)) or _signature((args, kw)) != signature:
            raise NotAlike
        if _signature(result) is None or any(first == name for first, _ in firsts.values()):
            raise NotAlike
        outputs = _only_tensors(result)
        result = _with_tensors(result, _marker(outputs, outputs, name, "end"))
        firsts[kind, signature] = name, result
        return result

    with contextlib.ExitStack() as undo:
        for name, block in _blocks(model):
            if any(owners[id(tensor)] > 1 for _, tensor in _tensors(block)):
                continue  # the trace may know a shared weight by another name
            for module in block.modules():
                if isinstance(index := vars(module).get("layer_idx"), int):
                    vars(module)["layer_idx"] = _UnreadableIndex()
                    undo.callback(setattr, module, "layer_idx", index)
            block.forward = functools.partial(call, name, _structure(block), block.forward)
            undo.callback(delattr, block, "forward")
        yield


def expand(program: Program) -> None:
    """Takes the markers out of a program whose root is the model of `traced_once`."""
    graph = program.graph
    markers: list[Any] = graph.find_nodes(
        op="call_function", target=torch.ops.lanewise.block.default
    )
    bounds = {tuple(marker.args[2:]): marker for marker in markers}
    weights = {weight.name: node for node, weight in program.weights.items()}
    for marker in markers:
        inputs, _, first, block = marker.args
        if block in ("begin", "end"):
            continue
        begin, end = bounds[first, "begin"], bounds[first, "end"]
        copies = {item: inputs[item.args[1]] for item in begin.users}
        for name, node in weights.items():
            if name.startswith(f"{first}.") and (twin := block + name[len(first) :]) in weights:
                copies[node] = weights[twin]
        if copies.keys() & program.writes.keys():
            raise NotAlike
        _copy_nodes(begin, end, marker, copies)
        _bypass(marker, [copies.get(output, output) for output in end.args[0]])
    for marker in markers:
        if marker.args and marker.args[3] in ("begin", "end"):
            _bypass(marker, marker.args[0])
    results: Any = graph.output_node().args[0]
    program.outputs = list(results[len(program.writes) :])
    drop_unused(graph)


def _copy_nodes(begin: fx.Node, end: fx.Node, marker: Any, copies: dict[fx.Node, fx.Node]) -> None:
    first, block = marker.args[2:]
    node = begin.next
    with marker.graph.inserting_before(marker):
        while node is not end:
            if node.meta.get("unbacked_bindings"):  # each block would need symbols of its own
                raise NotAlike
            if node not in copies:
                copy = copies[node] = marker.graph.node_copy(node, lambda n: copies.get(n, n))
                copy.meta["nn_module_stack"] = {
                    key: (path.replace(first, block, 1), kind)
                    for key, (path, kind) in node.meta.get("nn_module_stack", {}).items()
                }
            node = node.next


def _bypass(marker: fx.Node, results: list[fx.Node]) -> None:
    for item in list(marker.users):
        assert item.target is operator.getitem and isinstance(item.args[1], int)
        item.replace_all_uses_with(results[item.args[1]])
        marker.graph.erase_node(item)
    marker.graph.erase_node(marker)
