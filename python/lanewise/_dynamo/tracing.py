"""Has torch.compile hand over the operators that torch.export does, and not their parts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from lanewise._aten.registry import TRANSLATIONS
from lanewise._compat import (
    AutoDispatchBelowAutograd,
    ConstantVariable,
    DispatchKey,
    FunctoolsPartialVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    builders_by_id,
    callback_handler,
    composite_decomposition,
    detect_is_causal_mask,
    dynamo_config,
    enter_dual_level,
    innermost_backend,
    is_preservable_composite,
    is_traceable_wrapper_subclass,
    override_composites,
    preserve_composite,
    pytree,
)
from lanewise._dynamo import experts_loop, history, recurrent

# Their schemas do not say that one may return its input, and that the other may write.
_IMPURE = {"aten.type_as", "aten.instance_norm"}
_REPLACED = (detect_is_causal_mask, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@contextlib.contextmanager
def whole_operators(graph: fx.Graph) -> Iterator[None]:
    """Keeps tracing from expanding the composite operators that have a translation."""
    # No tensor shows that it has a forward derivative.
    is_dual = bool(graph.find_nodes(op="call_function", target=enter_dual_level))
    kept = [op for op in _translated_composites() if not (is_dual and op.namespace == "aten")]
    expansions = {op: composite_decomposition(op) for op in kept}
    with override_composites(dict.fromkeys(expansions, preserve_composite)):
        for op, expand in expansions.items():
            if op.namespace == "aten":
                op.py_kernels[DispatchKey.AutogradCPU] = functools.partial(_trace, op, expand)
        yield


def _translated_composites() -> Iterator[Any]:
    for full_name in TRANSLATIONS.keys() - _IMPURE:
        namespace, name, *overload = full_name.split(".")
        packet = getattr(getattr(torch.ops, namespace), name, None)  # torchao may not be in use
        op = getattr(packet, overload[0] if overload else "default", None)
        if op is not None and is_preservable_composite(op):
            yield op


def _trace(op: Any, expand: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Derivatives, autocast and tensor subclasses may be defined only on an operator's parts."""
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    if (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        # Autocast is off by now if it knows the operator itself. It leaves resizing alone.
        or (torch.is_autocast_enabled("cpu") and "upsample" not in op.name())
        or any(map(is_traceable_wrapper_subclass, tensors))
    ):
        return expand(*args, **kwargs)
    with AutoDispatchBelowAutograd():
        return op(*args, **kwargs)


def _stated_causality(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    """It is only a hint, and the mask is applied without it."""
    return is_causal is True


def _stand_in(builder: object, function: Any) -> object:
    if function is detect_is_causal_mask:
        return UserFunctionVariable(_stated_causality)
    op = TorchInGraphFunctionVariable(function)
    name = ConstantVariable.create(function.__name__)
    return FunctoolsPartialVariable(UserFunctionVariable(recurrent.traced), [name, op], {})


class TorchLayers:
    """Keeps Dynamo from giving up on torch's own layers, while it traces for `backend` alone.

    It would not enter nn.LSTM and its kin, and would stop where a Transformer reads its mask.
    """

    def __init__(self, backend: object) -> None:
        self._backend = backend
        self._patches = contextlib.ExitStack()

    def install(self) -> None:
        if self._start not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._start)
            callback_handler.register_end_callback(self._end)

    def _start(self, _: object) -> None:
        context = history.running_context()
        wrapper = context and innermost_backend(context.callback)
        if getattr(wrapper, "compiler_fn", None) is not self._backend:
            return
        self._patches.callback(experts_loop.annotate_failure)
        self._patches.enter_context(dynamo_config.patch(allow_rnn=True))
        builders: dict[int, Any] = builders_by_id()
        for function in _REPLACED:
            builders[id(function)] = _stand_in
            self._patches.callback(builders.pop, id(function))

    def _end(self, _: object) -> None:
        self._patches.close()
