"""Expands an operator that has no translation into others, with torch's decompositions."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lanewise._aten import autocast
from lanewise._aten.registry import Unsupported
from lanewise._compat import (
    FunctionalTensorMode,
    ShapeEnvGuardError,
    decomposition_table,
    detect_fake_mode,
    disable_current_modes,
    dispatch_functionalize,
    enable_python_dispatcher,
    is_composite,
    own_unbacked_symbols,
    pytree,
    schema_of,
    trace_with_constants,
)


def _decomposition(operator: Any) -> Callable[..., Any] | None:
    if is_composite(operator):
        return operator.decompose  # type: ignore[no-any-return]
    return decomposition_table.get(operator)


def decompose(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: object
) -> fx.GraphModule:
    """A functional graph of the call, with a placeholder for each tensor among its arguments."""
    function = _decomposition(operator)
    if function is None or schema_of(operator).is_mutable:
        raise Unsupported("Lanewise has no such operator")
    leaves, structure = pytree.tree_flatten((args, kwargs))
    # The tracer tells tensors apart by identity, and one may be passed twice.
    tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt | torch.SymFloat)]

    def call(*traced: Any) -> Any:
        remaining = iter(traced)
        filled = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        positional, named = pytree.tree_unflatten(filled, structure)
        if dtype := autocast.operand_type(operator, positional, result):
            positional, named = autocast.cast((positional, named), dtype)
        results = function(*positional, **named)
        # The tracer would record a named tuple's constructor as an operator.
        return tuple(results) if isinstance(results, tuple) else results

    mode = detect_fake_mode([*tensors, *pytree.tree_leaves(result)])
    trace = trace_with_constants(dispatch_functionalize(call, FunctionalTensorMode()))
    with contextlib.ExitStack() as stack:
        # torch.compile makes a graph's first call under a mode, which would sit above the tracer's.
        stack.enter_context(disable_current_modes())
        for context in (enable_python_dispatcher(), torch.no_grad(), mode):
            stack.enter_context(context or contextlib.nullcontext())
        lowered = autocast.lowered_type(tensors, result) if is_composite(operator) else None
        stack.enter_context(torch.autocast("cpu", lowered, bool(lowered), cache_enabled=False))
        if mode and mode.shape_env:
            # A guard would make the expansion right for some sizes only.
            stack.enter_context(mode.shape_env.error_on_new_guards())
            stack.enter_context(own_unbacked_symbols(mode.shape_env))
        try:
            return trace(*tensors, *sizes)
        except ShapeEnvGuardError as error:
            raise Unsupported(
                "Lanewise has no such operator, and torch's expansion of it depends on a size",
                "export it with a fixed shape",
            ) from error
        except Exception as error:  # a decomposition may refuse in any way
            detail = str(error).partition("\n")[0]
            reason = f"Lanewise has no such operator, nor could torch expand it: {detail}"
            raise Unsupported(reason) from error
