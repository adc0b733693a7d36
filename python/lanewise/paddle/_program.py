"""A Paddle program, in one form for both file formats."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Variable:
    """An input or a parameter. A dimension that is not fixed is -1."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    """Operands are in the order of the .json format, and None where they are left out."""

    type: str  # as the file has it
    kind: str  # its name in the .json format
    inputs: list[str | list[str] | None]
    outputs: list[str | None]
    attributes: dict[str, Any]


@dataclass
class Program:
    inputs: dict[str, Variable] = field(default_factory=dict)  # by the names that operators use
    parameters: dict[str, Variable] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def read_names(self) -> set[str]:
        operands = (operand for operator in self.operators for operand in operator.inputs)
        groups = (item if isinstance(item, list) else [item] for item in operands if item)
        return set(self.outputs).union(*groups)


def dtype_named(name: object) -> np.dtype[Any]:
    known = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
    if name not in known:
        raise ValueError(f"the data type {name} is not one that this front end reads")
    return np.dtype(str(name))
