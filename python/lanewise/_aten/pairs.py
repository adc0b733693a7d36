"""How complex tensors are held: as real ones with a last axis of two, as view_as_real gives them.

A translation that takes complex numbers sees each as its two parts. The library drops the joining
and splitting in between wherever it can.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from lanewise._compat import pytree
from lanewise._graph import Dim, Value

if TYPE_CHECKING:
    from lanewise._aten.translator import Translator


@dataclass(frozen=True)
class Complex:
    re: Value
    im: Value

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.re.shape


class _Joined(Value):
    def __init__(self, pairs: Value, parts: Complex) -> None:
        super().__init__(pairs.id, pairs.dtype, pairs.shape)
        self.parts = parts


def is_complex(example: object) -> bool:
    """Of one of torch's tensors or numbers."""
    return example.is_complex() if torch.is_tensor(example) else isinstance(example, complex)


def any_complex(examples: object) -> bool:
    return any(map(is_complex, pytree.tree_leaves(examples)))


def split(t: Translator, pairs: Value) -> Complex:
    if isinstance(pairs, _Joined):
        return pairs.parts
    parts = (t.slice(pairs, pairs.rank - 1, index, 1) for index in range(2))
    return Complex(*(t.reshape(part, pairs.shape[:-1]) for part in parts))


def joined(t: Translator, z: Complex) -> Value:
    columns = (t.reshape(part, [*z.shape, 1]) for part in (z.re, z.im))
    return _Joined(t.node("concat", *columns, axis=len(z.shape)), z)


def as_parts(t: Translator, argument: Any, example: Any) -> Any:
    if isinstance(argument, list):
        return [as_parts(t, *both) for both in zip(argument, example, strict=True)]
    return split(t, argument) if isinstance(argument, Value) and is_complex(example) else argument


def as_pairs(t: Translator, result: Any) -> Any:
    if isinstance(result, Sequence):
        return [as_pairs(t, part) for part in result]
    return joined(t, result) if isinstance(result, Complex) else result
