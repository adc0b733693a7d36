"""Whether ExecuTorch can run the operators that Lanewise leaves to it."""

import dataclasses
from collections.abc import Container, Iterable
from typing import Any

import torch
from executorch.exir.dialects.edge.op.api import to_variant
from executorch.runtime import Runtime
from torchgen.model import SchemaKind

from lanewise._compat import edge_decompositions, is_composite, schema_of
from lanewise._inspect.method import Leftover
from lanewise._library import Error, Status

_NO_KERNEL = (
    "ExecuTorch has no kernel for it either, so the program loads only if you link one or "
    "another backend takes it"
)


def _operator(leftover: Leftover) -> Any:
    """None for control flow, which is no kernel's."""
    if "." not in leftover.op:
        return None
    namespace, name, overload = (*leftover.op.split("."), "default")[:3]
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)


def _lacks_kernel(op: Any) -> bool:
    """In this process, where the user may have loaded more of them."""
    if op is None:
        return False
    try:
        variants = [op, to_variant(op, SchemaKind.out)]
    except RuntimeError:
        variants = [op]
    names = {f"{s.name}.{s.overload_name}".removesuffix(".") for s in map(schema_of, variants)}
    return names.isdisjoint(Runtime.get().operator_registry.operator_names)


def with_warnings(leftovers: Iterable[Leftover]) -> list[Leftover]:
    """Of an edge graph. Those that have no kernel say so."""
    return [
        dataclasses.replace(left, remedy=_NO_KERNEL) if _lacks_kernel(_operator(left)) else left
        for left in leftovers
    ]


def surviving(leftovers: list[Leftover]) -> list[Leftover]:
    """Of an ATen graph, those that are outside Core ATen and that ExecuTorch will not rewrite."""
    rewritten = edge_decompositions() if leftovers else {}
    return [
        left
        for left in leftovers
        if (op := _operator(left))
        and not (op in rewritten or is_composite(op) or op.is_view or schema_of(op).is_mutable)
        and torch.Tag.core not in op.tags
        and op is not torch.ops.aten.empty_like.default
    ]


def require_kernels(leftovers: Iterable[Leftover], vouched_for: Container[Any]) -> None:
    """A custom operator's kernel is taken to be in the user's application."""
    stranded = {
        left.op: f"{left.op} ({left.name}): {left.reason}"
        for left in leftovers
        if left.op.startswith("aten.")
        and (op := _operator(left)) not in vouched_for
        and _lacks_kernel(op)
    }
    if stranded:
        raise Error(
            "Neither Lanewise nor ExecuTorch can run these operators:\n  "
            + "\n  ".join(stranded.values())
            + "\nMove them out of the model. If your application links kernels for them, list them "
            "in EdgeCompileConfig(_core_aten_ops_exception_list=[...]).",
            Status.UNSUPPORTED,
        )
