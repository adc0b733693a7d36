"""Arguments on which to time a model."""

import ctypes
import zipfile
import zlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import NUMPY_TYPES, DType
from lanewise._library import Error, Status, Tensor
from lanewise._runtime import Input, Model, describe

Array = NDArray[Any]

_UNBOUNDED = 1 << 24  # a larger bound than this says nothing about real inputs
_FP8_NEAR_ONE = 0x3C


class Arguments:
    """Inputs and outputs for repeated calls."""

    def __init__(self, model: Model, arrays: Sequence[Array]) -> None:
        wanted = model.inputs()
        if len(arrays) != len(wanted):
            raise Error(f"the model takes {len(wanted)} inputs, not {len(arrays)}")
        self._model = model
        self._arrays = [_convert(a, want.dtype) for a, want in zip(arrays, wanted, strict=True)]
        self._inputs = (Tensor * len(arrays))()
        for tensor, array, want in zip(self._inputs, self._arrays, wanted, strict=True):
            describe(tensor, want.dtype, array.shape)
        self._outputs = model.known_outputs(self._inputs)
        outputs = list(self._outputs or ())
        self._arrays += [_convert(np.zeros(t.dims[: t.rank]), DType(t.dtype)) for t in outputs]
        for tensor, array in zip([*self._inputs, *outputs], self._arrays, strict=True):
            tensor.data = ctypes.c_void_p(array.ctypes.data)

    def run(self) -> None:
        if self._outputs is None:
            self._model.run_allocating(self._inputs, _room)
        else:
            self._model.run(self._inputs, self._outputs)

    def describe(self) -> list[str]:
        return [f"{DType(t.dtype).name.lower()}{t.dims[: t.rank]}" for t in self._inputs]


def _room(index: int, output: Tensor) -> Array:
    array = np.empty(output.dims[: output.rank], np.int64)  # no type is wider
    output.data = array.ctypes.data
    return array


def _convert(array: Array, dtype: DType) -> Array:
    if dtype == DType.BF16:  # NumPy has no such type, and a timing needs no rounding
        return np.array(array.astype(np.float32).view(np.uint32) >> 16, np.uint16, order="C")
    if dtype.is_fp8:
        return np.full(array.shape, _FP8_NEAR_ONE, np.uint8)
    return np.array(array, NUMPY_TYPES[dtype], order="C")


def from_file(path: Path) -> list[Array]:
    """The arrays of a .npz, or the one of a .npy."""
    try:
        found = np.load(path)
        return [found] if isinstance(found, np.ndarray) else list(found.values())
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Error(f"{path} is not a whole .npz or .npy file", Status.DAMAGED) from error


def from_examples(examples: Sequence[Any], wanted: Sequence[Input]) -> list[Array]:
    def convert(example: Any, want: Input) -> Array:
        if isinstance(example, int):
            return np.zeros((0, example)) if want.largest else np.array(example)
        tensor = example.detach()
        if tensor.is_complex():
            return np.stack([tensor.real.resolve_neg(), tensor.imag.resolve_neg()], -1)
        return np.asarray(tensor.double() if tensor.is_floating_point() else tensor)

    return [convert(example, want) for example, want in zip(examples, wanted, strict=True)]


def made_up(model: Model, shapes: Sequence[Sequence[int]]) -> Arguments:
    """Random floats, in the given shapes and then the largest allowed."""
    wanted = model.inputs()
    if len(shapes) > len(wanted):
        raise Error(f"the model takes {len(wanted)} inputs, not {len(shapes)}")
    dims = [*shapes, *map(_usual_shape, wanted[len(shapes) :])]
    random = np.random.default_rng(0)

    def fill(ones: Container[int]) -> Arguments:
        arrays = [
            random.standard_normal(shape) if want.dtype.is_float else np.full(shape, int(i in ones))
            for i, (shape, want) in enumerate(zip(dims, wanted, strict=True))
        ]
        arguments = Arguments(model, arrays)
        arguments.run()
        return arguments

    def if_valid(ones: Container[int]) -> Arguments | None:
        try:
            return fill(ones)
        except Error as error:
            if error._status != Status.BAD_DATA:
                raise
        return None

    # Ones keep a mask open and a divisor valid, and zeros are the safest indices. Only the inputs
    # that need zeros get them, since a mask of zeros is all padding, which is skipped.
    integers = [i for i, want in enumerate(wanted) if not want.dtype.is_float]
    if arguments := if_valid(integers):
        return arguments
    ones: list[int] = []
    for i in integers:
        if if_valid([*ones, i]):
            ones.append(i)
    return fill(ones)


def _usual_shape(want: Input) -> list[int]:
    bounds = zip(want.smallest, want.largest, strict=True)
    return [high if high <= _UNBOUNDED else max(low, 1) for low, high in bounds]
