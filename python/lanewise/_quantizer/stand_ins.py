"""Runs a model whose matrices are replaced by stand-ins, which hold no data.

A product with one, or a lookup in one, goes to a `Layers`. So nothing here knows how a model is
built, and only the layer at hand need be in memory.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from lanewise._compat import pytree
from lanewise._quantizer.recipes import Matrix

Read: TypeAlias = Callable[[str], Tensor]
Progress: TypeAlias = Callable[[str, int, int], None]

_DESCRIPTIONS = {"shape", "dtype", "device", "ndim", "requires_grad", "size", "dim", "numel"}


def read_stacked(read: Read, matrix: Matrix) -> Tensor:
    weight = read(matrix.names[0])
    if not all(end.isfinite() for end in weight.aminmax()):
        raise ValueError(f"{matrix.names[0]} cannot be quantized: it holds NaN or infinity")
    return matrix.stacked(weight)


class Layers(Protocol):
    def multiply(self, matrix: Matrix, expert: int, x: Tensor) -> Tensor:
        """The layer's result, without a bias."""

    def look_up(self, matrix: Matrix, tokens: Tensor) -> Tensor: ...


class _StandIn(Tensor):
    """For a parameter, one expert of it, or the transpose of either."""

    owner: "StandInModel"
    matrix: Matrix
    expert: int | None
    transposed: bool  # the last axis is the outputs
    blank: Tensor

    @staticmethod
    def of(
        owner: "StandInModel", matrix: Matrix, expert: int | None, transposed: bool
    ) -> "_StandIn":
        blank = torch.empty(()).expand(matrix.shape if expert is None else matrix.shape[1:])
        blank = blank if transposed == matrix.transposed else blank.mT
        self = blank.as_subclass(_StandIn)
        self.owner, self.matrix, self.expert = owner, matrix, expert
        self.transposed, self.blank = transposed, blank
        return self

    def loaded(self) -> Tensor:
        weight = self.owner.read(self.matrix.names[0]).detach()
        weight = weight if self.expert is None else weight[self.expert]
        return (weight if self.transposed == self.matrix.transposed else weight.mT).float()

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = self.owner.layers.multiply(self.matrix, self.expert or 0, x)
        return y if bias is None else y + bias

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        match name, args:
            case _, [_StandIn() as w, *rest] if name in _DESCRIPTIONS:
                return func(w.blank, *rest, **kwargs or {})
            case "T" | "t" | "mT", [_StandIn() as w] if w.blank.ndim == 2:
                return cls.of(w.owner, w.matrix, w.expert, not w.transposed)
            case "__getitem__", [_StandIn() as w, i] if w.blank.ndim == 3 and _is_index(i):
                return cls.of(w.owner, w.matrix, int(i), w.transposed)
            case "linear", [x, _StandIn(transposed=False) as w, *bias] if not kwargs:
                return w.apply(x, *bias)
            case "matmul" | "__matmul__", [x, _StandIn(transposed=True) as w] if w.blank.ndim == 2:
                return w.apply(x)
            case "addmm", [bias, x, _StandIn(transposed=True) as w] if not kwargs:
                return w.apply(x, bias)
            case _, [tokens, _StandIn(transposed=False) as w, *_] if func is functional.embedding:
                return w.owner.layers.look_up(w.matrix, tokens)
        args, kwargs = pytree.tree_map_only(cls, cls.loaded, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_index(index: object) -> bool:
    return isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)


class StandInModel:
    """A copy of a transformers model in float32. It holds only what is not quantized."""

    layers: Layers

    def __init__(self, model: Any, matrices: Sequence[Matrix], read: Read) -> None:
        self.read = read
        quantized = {matrix.names[0]: matrix for matrix in matrices}
        copies = {id(b): b.float() for b in model.buffers() if b.is_floating_point()}
        for name, parameter in model.named_parameters():
            if matrix := quantized.get(name):
                copies[id(parameter)] = _StandIn.of(self, matrix, None, matrix.transposed)
            else:
                copies[id(parameter)] = read(name).detach().float()
        self.model = copy.deepcopy(model, copies).eval()
        self.model.set_experts_implementation("eager")  # which takes one expert at a time

    @contextmanager
    def using(self, layers: Layers) -> Iterator[Any]:
        """Gives the model."""
        self.layers = layers
        try:
            yield self.model
        finally:
            del self.layers
