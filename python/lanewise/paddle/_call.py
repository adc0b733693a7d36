"""What a translation sees of one operator: its operands and its checked attributes."""

import reprlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import Graph, Value
from lanewise._library import MAX_RANK, Error
from lanewise.paddle._program import Operator, dtype_named
from lanewise.paddle._protobuf import dtype_numbered

# An array is known before the model runs: a parameter, or a shape that is being worked out.
Operand: TypeAlias = Value | NDArray[Any]
T = TypeVar("T")
_OPEN_TYPES = (None, -1, "Undefined(ALL_DTYPE)")


class BadOperator(Error):
    """A fault that no other input shapes would cure."""


def dims_of(operand: Operand) -> list[int]:
    return [int(dim) for dim in operand.shape]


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

    def optional(self, position: int) -> Value | None:
        return self.value(position) if self.has(position) else None

    def reshaped(self, x: Operand, shape: Sequence[int]) -> Operand:
        return self.graph.reshape(x, shape) if isinstance(x, Value) else x.reshape(shape)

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
        self,
        names: str,
        default: list[int] | None = None,
        position: int | None = None,
        most: int = MAX_RANK,
    ) -> list[int]:
        found = self._list(names, default, position, "a list of integers", _is_integer)
        if len(found) > most:
            raise self.refuse(names, f"must have at most {most} entries")
        return found

    def reals(
        self, names: str, default: list[float] | None = None, position: int | None = None
    ) -> list[float]:
        return self._list(names, default, position, "a list of numbers", _is_real)

    def dtype(self, names: str) -> np.dtype[Any] | None:
        """None if it is left open."""
        if self.operator.attributes.get(self._present(names) or "") in _OPEN_TYPES:
            return None
        return self.given_dtype(names)

    def given_dtype(self, names: str) -> np.dtype[Any]:
        given = self.operator.attributes.get(self._present(names) or "")
        try:
            return dtype_numbered(given) if isinstance(given, int) else dtype_named(given)
        except ValueError:
            problem = "must be a real type of 8 to 64 bits, and not bfloat16"
            raise self.refuse(names, problem) from None

    def listed_values(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """A tensor that is written out in attributes. Older files have a list for each type."""
        lists = (
            "values",
            *(f"{kind}_values" for kind in ("fp32", "fp64", "int32", "int64", "bool")),
        )
        values = self.reals(next(filter(self.operator.attributes.get, lists), "values"), [])
        with np.errstate(over="ignore", invalid="ignore"):
            return np.array(values).astype(dtype).reshape(self.integers("shape"))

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

    def _list(
        self, names: str, default: Any, position: int | None, kind: str, fits: Callable[[Any], bool]
    ) -> list[Any]:
        def all_fit(found: object) -> bool:
            return all(map(fits, found)) if isinstance(found, list) else fits(found)

        found = self._get(names, default, position, kind, all_fit)
        return found if isinstance(found, list) else [found]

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


# It returns its first output, or a tuple of its outputs in order. An output may be a list.
Translation: TypeAlias = Callable[[Call], Any]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, translation))
        return translation

    return register
