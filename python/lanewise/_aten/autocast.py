"""Restores the casts that are missing from a program that was exported under autocast.

Export records each operator above autocast: with its operands as they were, and its result in
autocast's type. Nothing else in the program says that autocast was on.
"""

from collections.abc import Iterable
from typing import Any

import torch

from lanewise._compat import has_kernel, is_composite, pytree

REMEDY = (
    "if the program was exported under torch.autocast, export it outside, and convert the model "
    "with .to(torch.bfloat16) instead"
)

_HALVES = (torch.bfloat16, torch.float16)
_CAST = (torch.float32, *_HALVES)


def _types(examples: Iterable[Any]) -> list[torch.dtype]:
    tensors = (leaf for leaf in pytree.tree_leaves(examples) if isinstance(leaf, torch.Tensor))
    return [tensor.dtype for tensor in tensors if tensor.dtype in _CAST]


def operand_type(operator: Any, operands: Any, results: Any) -> torch.dtype | None:
    """The type to which autocast must have cast the operator's float operands, if it did."""
    wanted = _types(results)[:1]
    if operator is torch.ops.aten.scaled_dot_product_attention.default:
        operands = operands[:3]  # a mask may be fp32 anyway
    given = set(_types(operands))
    if operator.namespace != "aten" or not wanted or given <= set(wanted):
        return None
    known = has_kernel(operator.name(), "AutocastCPU")
    # A composite, such as pad, may be one operator that autocast runs in fp32.
    widens = wanted[0] == torch.float32 and torch.float32 not in given and is_composite(operator)
    return wanted[0] if known or widens else None


def cast(operands: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.dtype in _CAST else x, operands
    )


def lowered_type(operands: Any, results: Any) -> torch.dtype | None:
    """The 16-bit type of a result that was made from fp32, as by autocast within a composite."""
    halves = [dtype for dtype in _types(results) if dtype in _HALVES]
    return halves[0] if halves and torch.float32 in _types(operands) else None
