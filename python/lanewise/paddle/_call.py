"""What a translation sees of one operator: its operands and its checked attributes."""

import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import Graph, Value
from lanewise._library import MAX_RANK, Error
from lanewise.paddle._program import Operator

# An array is known before the model runs: a parameter, or a shape that is being worked out.
Operand: TypeAlias = Value | NDArray[Any]
T = TypeVar("T")


class BadOperator(Error):
    """A fault that no other input shapes would cure."""


@dataclass
class Call:
    """Attribute names may list alternatives, as in "perm|axis", for the two file formats."""

    graph: Graph
    operator: Operator
    operands: list[Operand | list[Operand] | None]
    is_wanted: Callable[[int], bool]  # whether anything reads that output

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def operand(self, position: int) -> Operand:
        found = self._given(position)
        if isinstance(found, list):
            raise BadOperator(f"its input {position} is a list, but must be a tensor")
        return found

    def operand_list(self, position: int) -> list[Operand]:
        found = self._given(position)
        if not isinstance(found, list) or not found:
            raise BadOperator(f"its input {position} must be a list of tensors")
        return found

    def as_value(self, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.graph.array(operand)

    def value(self, position: int) -> Value:
        return self.as_value(self.operand(position))

    def refuse(self, names: str, problem: str) -> BadOperator:
        name = self._present(names)
        if name is None:
            return BadOperator(f"its attribute {names.split('|')[0]} {problem}")
        given = reprlib.repr(self.operator.attributes[name])
        return BadOperator(f"its attribute {name} is {given}, but {problem}")

    def flag(self, names: str, default: bool) -> bool:
        return bool(self._get(names, default, None, "true or false", lambda v: v in (0, 1)))

    def integer(self, names: str, default: int | None = None, position: int | None = None) -> int:
        return int(self._get(names, default, position, "an integer", _is_integer))

    def real(self, names: str, default: float | None = None, position: int | None = None) -> float:
        return float(self._get(names, default, position, "a number", _is_real))

    def integers(
        self, names: str, default: list[int] | None = None, position: int | None = None
    ) -> list[int]:
        def fits(found: object) -> bool:
            return _is_integer(found) or (isinstance(found, list) and all(map(_is_integer, found)))

        found = self._get(names, default, position, "a list of integers", fits)
        if isinstance(found, list) and len(found) > MAX_RANK:
            raise self.refuse(names, f"must have at most {MAX_RANK} entries")
        return found if isinstance(found, list) else [found]

    def choice(self, names: str, default: T, choices: Collection[T]) -> T:
        expected = f"one of {', '.join(map(str, choices))}"
        found: T = self._get(names, default, None, expected, lambda v: v in list(choices))
        return found

    def axis(self, names: str, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise self.refuse(names, f"must name one of {rank} axes")
        return axis % rank

    def _given(self, position: int) -> Operand | list[Operand]:
        found = self.operands[position] if position < len(self.operands) else None
        if found is None:
            raise BadOperator(f"its input {position} is missing")
        return found

    def _present(self, names: str) -> str | None:
        return next((name for name in names.split("|") if name in self.operator.attributes), None)

    def _get(
        self, names: str, default: Any, position: int | None, kind: str, fits: Callable[[Any], bool]
    ) -> Any:
        """An attribute may instead be the input at `position`, if that is known beforehand."""
        if position is not None and self.has(position):
            operand = self._given(position)
            parts = operand if isinstance(operand, list) else [operand]
            arrays = [part for part in parts if isinstance(part, np.ndarray)]
            if len(arrays) < len(parts):
                raise self.refuse(names, "must not depend on the input's data")
            items = [item for array in arrays for item in array.ravel().tolist()]
            found = items[0] if len(items) == 1 else items
        else:
            name = self._present(names)
            found = default if name is None else self.operator.attributes[name]
        if found is None:
            raise self.refuse(names, "is missing")
        if not fits(found):
            raise self.refuse(names, f"must be {kind}")
        return found


def _is_integer(value: object) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _is_real(value: object) -> bool:
    return isinstance(value, float | bool) or _is_integer(value)


# It returns its first output, or a tuple of its outputs in order.
Translation: TypeAlias = Callable[[Call], Any]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, translation))
        return translation

    return register
