"""Builds the graph of a program, for one set of input shapes."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from lanewise._graph import FROM_NUMPY, DType, Graph, Value
from lanewise._library import Error, Status
from lanewise._text import printable
from lanewise.paddle import _layers, _quantization, _shapes  # noqa: F401 (they register themselves)
from lanewise.paddle._call import TRANSLATIONS, BadOperator, Call
from lanewise.paddle._program import Operator, Program

Shapes = tuple[tuple[int, ...], ...]


def unknown_operators(program: Program) -> list[str]:
    return sorted({printable(op.type) for op in program.operators if op.kind not in TRANSLATIONS})


def _extent(value: Value) -> tuple[DType, int]:
    return value.dtype, math.prod(map(int, value.shape))


class Translator:
    """Parameters in `carried` are inputs of the graph, after the model's own, and outputs too."""

    def __init__(
        self, program: Program, parameters: dict[str, Any], carried: Collection[str]
    ) -> None:
        self.graph = Graph()
        self.program, self.carried = program, carried
        self.parameters, self.values = parameters, dict(parameters)
        self.wanted = program.read_names()

    def translate(self, shapes: Shapes) -> Graph:
        for (key, variable), shape in zip(self.program.inputs.items(), shapes, strict=True):
            self.values[key] = self.graph.input(variable.name, FROM_NUMPY[variable.dtype], shape)
        for key in self.carried:
            array = self.parameters[key]
            self.values[key] = self.graph.input(key, FROM_NUMPY[array.dtype], array.shape)
        for index, operator in enumerate(self.program.operators):
            self.graph.name = f"{operator.type}_{index}"
            try:
                self._add(operator)
            except (Error, ValueError, OverflowError) as error:
                kind = BadOperator if isinstance(error, BadOperator) else Error
                status = error._status if isinstance(error, Error) else Status.INVALID
                raise kind(f"operator {index}, {operator.type}: {error}", status) from error
        for key in [*self.program.outputs, *self.carried]:
            result = self._find(key)
            if isinstance(result, list):
                raise BadOperator(f"the output {key} is not a tensor")
            self.graph.output(result if isinstance(result, Value) else self.graph.array(result))
        return self.graph

    def written(self) -> list[str]:
        """An observer that is still learning writes to parameters, for the next call to read."""
        keys = [key for key, old in self.parameters.items() if self.values[key] is not old]
        for key in keys:
            old, new = self.graph.array(self.parameters[key]), self.values[key]
            new = self.graph.array(new) if isinstance(new, np.ndarray) else new
            if not isinstance(new, Value) or _extent(new) != _extent(old):
                name = self.program.parameters[key].name
                raise BadOperator(f"the parameter {name} is {old}, but is overwritten with {new}")
        return keys

    def _find(self, key: str | list[str] | None) -> Any:
        if isinstance(key, list):
            return [self._find(item) for item in key]
        if key is not None and key not in self.values:
            raise BadOperator(f"nothing computes {printable(str(key))}")
        return None if key is None else self.values[key]

    def _add(self, operator: Operator) -> None:
        def is_wanted(output: int) -> bool:
            return not self.wanted.isdisjoint(operator.outputs[output : output + 1])

        call = Call(self.graph, operator, [self._find(key) for key in operator.inputs], is_wanted)
        result = TRANSLATIONS[operator.kind](call)
        results = result if isinstance(result, tuple) else (result,)
        for key, value in zip(operator.outputs, results, strict=False):
            if key is not None and value is not None:
                self.values[key] = value
