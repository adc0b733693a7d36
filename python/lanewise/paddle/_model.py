"""Loads a program, and builds a graph of it for each set of input shapes."""

import os
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import FROM_NUMPY, Graph, Value
from lanewise._library import Error, Status
from lanewise._runtime import Model, Options
from lanewise.paddle import _layers, _quantization, _shapes  # noqa: F401 (they register themselves)
from lanewise.paddle._call import TRANSLATIONS, BadOperator, Call
from lanewise.paddle._json import read_json
from lanewise.paddle._parameters import read_parameters
from lanewise.paddle._pdmodel import read_pdmodel
from lanewise.paddle._program import Operator, Program

T = TypeVar("T")
Shapes = tuple[tuple[int, ...], ...]

_READERS = {".json": read_json, ".pdmodel": read_pdmodel}
# What walking over a structure that is not as expected can raise.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_KEPT_MODELS = 8


def _read(path: Path, reader: Callable[[bytes], T]) -> T:
    try:
        return reader(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", Status.IO) from error
    except _MALFORMED as error:
        detail = error if isinstance(error, ValueError) else f"its structure is wrong ({error!r})"
        raise Error(f"{path} is damaged, or not Paddle's: {detail}", Status.DAMAGED) from error


class _Translator:
    """Parameters in `carried` are inputs of the graph, after the model's own, and outputs too."""

    def __init__(
        self, program: Program, parameters: dict[str, Any], carried: Collection[str]
    ) -> None:
        self.graph = Graph()
        self.program, self.carried = program, carried
        self.values = dict(parameters)
        self.wanted = program.read_names()

    def translate(self, shapes: Shapes) -> Graph:
        for (key, variable), shape in zip(self.program.inputs.items(), shapes, strict=True):
            self.values[key] = self.graph.input(variable.name, FROM_NUMPY[variable.dtype], shape)
        for key in self.carried:
            array = self.values[key]
            self.values[key] = self.graph.input(key, FROM_NUMPY[array.dtype], array.shape)
        for index, operator in enumerate(self.program.operators):
            self.graph.name = f"{operator.type}_{index}"
            try:
                self._add(operator)
            except (Error, *_MALFORMED) as error:
                kind = BadOperator if isinstance(error, BadOperator) else Error
                status = error._status if isinstance(error, Error) else Status.INVALID
                raise kind(f"operator {index}, {operator.type}: {error}", status) from error
        for key in [*self.program.outputs, *self.carried]:
            result = self._find(key)
            if isinstance(result, list):
                raise BadOperator(f"the output {key} is not a tensor")
            self.graph.output(result if isinstance(result, Value) else self.graph.array(result))
        return self.graph

    def _find(self, key: str | list[str] | None) -> Any:
        if isinstance(key, list):
            return [self._find(item) for item in key]
        if key is not None and key not in self.values:
            raise BadOperator(f"nothing computes {key}")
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


class PaddleModel:
    def __init__(self, path: str | os.PathLike[str], options: Options) -> None:
        path = Path(path)
        if path.suffix not in _READERS:
            raise Error(f"{path} is not a Paddle model, whose name ends in .json or .pdmodel")
        self._program = program = _read(path, _READERS[path.suffix])
        if not program.outputs:
            raise Error(
                f"{path} is damaged, or not for inference: it has no output", Status.DAMAGED
            )
        unknown = sorted({op.type for op in program.operators if op.kind not in TRANSLATIONS})
        if unknown:
            message = f"{path} has operators that Lanewise lacks: {', '.join(unknown)}"
            raise Error(f"{message}; docs/paddle.md lists those that it has", Status.UNSUPPORTED)
        self._parameters: dict[str, NDArray[Any]] = {}
        if program.parameters:
            self._parameters = _read(
                path.with_suffix(".pdiparams"),
                lambda data: read_parameters(data, program.parameters),
            )
        self._options = options
        self._models: dict[Shapes, tuple[Model, list[str]]] = {}
        self._lock = threading.Lock()
        self._check()

    def __call__(self, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
        inputs = [np.asarray(array) for array in arrays]
        self._check_inputs(inputs)
        with self._lock:
            model, carried = self._model_for(tuple(array.shape for array in inputs))
            results = model(*inputs, *(self._parameters[key] for key in carried))
            count = len(self._program.outputs)
            for key, result in zip(carried, results[count:], strict=True):
                self._parameters[key] = result.reshape(self._parameters[key].shape)
        return results[:count]

    def _check(self) -> None:
        """Reports bad operators and options now. A size that is not fixed gets a trial value."""
        declared = [variable.dims for variable in self._program.inputs.values()]
        trial = tuple(
            tuple(dim if dim >= 0 else 64 if axis else 1 for axis, dim in enumerate(dims))
            for dims in declared
        )
        if list(trial) == declared:
            self._model_for(trial)
            return
        Model(Graph(), self._options)
        try:
            _Translator(self._program, self._parameters, []).translate(trial)
        except BadOperator:
            raise
        except Error:
            pass  # the model may not take those sizes

    def _check_inputs(self, arrays: Sequence[NDArray[Any]]) -> None:
        variables = list(self._program.inputs.values())
        if len(arrays) != len(variables):
            names = ", ".join(variable.name for variable in variables)
            raise Error(f"the model takes {len(variables)} inputs ({names}), not {len(arrays)}")
        for variable, array in zip(variables, arrays, strict=True):
            dims = zip(variable.dims, array.shape, strict=False)
            fits = array.ndim == len(variable.dims) and all(a < 0 or a == b for a, b in dims)
            if array.dtype != variable.dtype or not fits:
                raise Error(
                    f"the input {variable.name} must be {variable.dtype}{list(variable.dims)}, "
                    f"not {array.dtype}{list(array.shape)}"
                )

    def _model_for(self, shapes: Shapes) -> tuple[Model, list[str]]:
        found = self._models.pop(shapes, None) or self._build(shapes)
        self._models[shapes] = found
        if len(self._models) > _KEPT_MODELS:
            del self._models[next(iter(self._models))]  # the one that has waited longest
        return found

    def _build(self, shapes: Shapes) -> tuple[Model, list[str]]:
        translator = _Translator(self._program, self._parameters, [])
        graph = translator.translate(shapes)
        # An observer that is still learning writes to parameters, for the next call to read.
        carried = [
            key for key, old in self._parameters.items() if translator.values[key] is not old
        ]
        if carried:
            graph = _Translator(self._program, self._parameters, carried).translate(shapes)
        return Model(graph, self._options), carried
