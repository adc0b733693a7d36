"""Reads a .pdiparams file: tensors without names, in the sorted order of the program's."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.paddle._program import Variable
from lanewise.paddle._protobuf import dtype_numbered, parse

_HEADER = struct.Struct("<IQIi")  # a version, sequence levels, a version, the description's length


def _read_tensor(data: bytes, start: int, expected: Variable) -> tuple[NDArray[Any], int]:
    cut_short = ValueError(f"it ends within the parameter {expected.name}")
    if start + _HEADER.size > len(data):
        raise cut_short
    *zeros, length = _HEADER.unpack_from(data, start)
    if any(zeros) or length < 0:
        raise ValueError(f"the parameter {expected.name} does not start as a dense tensor does")
    start += _HEADER.size + length
    if start > len(data):
        raise cut_short
    description = parse("Tensor", data[start - length : start])
    dtype, dims = dtype_numbered(description.dtype), tuple(description.dims)
    # Paddle's quantizers change a weight's type, and the rank of a lone scale, only in this file.
    count = math.prod(dims)
    if min(dims, default=0) < 0 or (dims != expected.dims and count != math.prod(expected.dims)):
        raise ValueError(
            f"the parameter {expected.name} has the shape {list(dims)}, "
            f"but the model expects {list(expected.dims)}"
        )
    end = start + count * dtype.itemsize
    if end > len(data):
        raise cut_short
    # The copy is aligned.
    return np.frombuffer(data, dtype, count, start).reshape(expected.dims).copy(), end


def read_parameters(data: bytes, variables: dict[str, Variable]) -> dict[str, NDArray[Any]]:
    by_name, position = {}, 0
    for name, variable in sorted({v.name: v for v in variables.values()}.items()):
        by_name[name], position = _read_tensor(data, position, variable)
    if position != len(data):
        raise ValueError(f"{len(data) - position} bytes follow the model's last parameter")
    return {key: by_name[variable.name] for key, variable in variables.items()}
