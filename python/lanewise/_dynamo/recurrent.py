"""lanewise::recurrent, which stands for a recurrent layer over a length that varies.

Torch finds the shapes of its own by stepping through the sequence, and so would fix the length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.symbolic_shapes import has_static_value

from lanewise._compat import graph_break

_library = torch.library.Library("lanewise", "FRAGMENT")
_library.define(
    "recurrent(str name, Tensor x, Tensor[] initial, Tensor[] parameters, bool biased, int layers, "
    "bool bidirectional) -> Tensor[]"
)


def _run(
    name: str,
    x: Tensor,
    initial: list[Tensor],
    parameters: list[Tensor],
    biased: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    state = initial if name == "lstm" else initial[0]
    function = getattr(torch, name)
    results = function(x, state, parameters, biased, layers, 0.0, False, bidirectional, False)
    return [result.contiguous() for result in results]


def _infer(name: str, x: Tensor, initial: list[Tensor], *rest: Any) -> list[Tensor]:
    width = initial[0].shape[-1] * (1 + rest[-1])
    return [x.new_empty(*x.shape[:2], width), *(x.new_empty(state.shape) for state in initial)]


_library.impl("recurrent", _run, "CompositeExplicitAutograd")
torch.library.register_fake("lanewise::recurrent", _infer, lib=_library)


def _is_differentiated(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None


def traced(name: str, op: Any, x: Tensor, *args: Any) -> Any:
    """What Dynamo traces in place of `op`, which is the function of that name in torch."""
    if x.dim() == 2:
        graph_break("a PackedSequence runs in PyTorch")
        return op(x, *args)
    state, parameters, biased, layers, dropout, training, bidirectional, batch_first = args
    if has_static_value(x.shape[1 if batch_first else 0]):
        return op(x, *args)
    initial = list(state) if name == "lstm" else [state]
    is_plain = not torch.is_autocast_enabled("cpu") and not (training and dropout and layers > 1)
    if not is_plain or any(_is_differentiated(t) for t in (x, *initial, *parameters)):
        graph_break("with autocast, dropout or derivatives, a varying length runs in PyTorch")
        return op(x, *args)
    x = x.transpose(0, 1) if batch_first else x
    y, *states = torch.ops.lanewise.recurrent(
        name, x, initial, list(parameters), biased, layers, bidirectional
    )
    return y.transpose(0, 1) if batch_first else y, *states
