"""A Paddle program, in one form for both file formats."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanewise._library import MAX_RANK, MAX_SIZE


@dataclass(frozen=True)
class Variable:
    """An input or a parameter. A dimension that is not fixed is -1."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int, ...]

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isprintable()):
            raise ValueError(f"the name {reprlib.repr(self.name)} is not text")
        if len(self.dims) > MAX_RANK or not all(
            type(dim) is int and abs(dim) <= MAX_SIZE for dim in self.dims
        ):
            raise ValueError(
                f"{self.name} has the shape {reprlib.repr(list(self.dims))}, "
                f"which is not up to {MAX_RANK} sizes"
            )


@dataclass(frozen=True)
class Operator:
    """Operands are in the order of the .json format, and None where they are left out."""

    type: str  # as the file has it
    kind: str  # its name in the .json format
    inputs: list[str | list[str] | None]
    outputs: list[str | list[str] | None]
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


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Turns what a walk over an unexpected structure raises into a ValueError that says where."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{place} lacks {error}") from error
    except (IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{place} has a field of the wrong type or length") from error
    except RecursionError as error:
        raise ValueError(f"{place} is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"in {place}, {error}") from error


def in_order(columns: list[tuple[object, str]], what: str) -> list[str]:
    """The names of the inputs or outputs, each of which gives its own position."""
    names = {column: name for column, name in columns if isinstance(column, int)}
    if len(names) != len(columns):
        raise ValueError(f"its {what} do not each have a col of their own")
    return [names[column] for column in sorted(names)]


def dtype_named(name: object) -> np.dtype[Any]:
    known = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
    if name not in known:
        raise ValueError(f"the data type {name} is not one that this front end reads")
    return np.dtype(str(name))
