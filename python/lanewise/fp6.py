"""The 6-bit floats E2M3 and E3M2: conversions, and weight-only quantization for torchao.

The conversions take a NumPy array or a CPU torch tensor, and return the same kind.
"""

import math
import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import DType
from lanewise._library import call
from lanewise._runtime import shared_context

if TYPE_CHECKING:
    import torch

    from lanewise._fp6_weights import Fp6WeightOnlyConfig

__all__ = ["Fp6WeightOnlyConfig", "decode", "encode", "pack", "unpack"]

_Array = TypeVar("_Array", NDArray[Any], "torch.Tensor")
_T = TypeVar("_T")

_FORMATS = {"e2m3": DType.FP6_E2M3, "e3m2": DType.FP6_E3M2}
_BIT_ORDERS = {"little": 0, "big": 1}
_FLOATS = {"float32": DType.F32, "float16": DType.F16, "bfloat16": DType.BF16}


def encode(x: _Array, format: str) -> _Array:
    """Rounds float32, float16 or bfloat16 values to uint8 codes. Overflow saturates; NaN raises."""
    kind = _choose("format", format, _FORMATS)
    values, dtype = _as_numpy(x), _float_type(x.dtype)
    codes = np.empty(values.shape, np.uint8)
    _convert("encode", kind, dtype, values, codes, codes.size)
    return _like(x, codes)


def decode(codes: _Array, format: str, dtype: Any = "float32") -> _Array:
    """The values of uint8 codes. `dtype` is float32, float16 or bfloat16, all of them exact."""
    kind, result = _choose("format", format, _FORMATS), _float_type(dtype)
    source = _as_bytes(codes, "codes")
    values = np.empty(source.shape, np.int32 if result == DType.F32 else np.int16)
    _convert("decode", kind, result, source, values, values.size)
    if isinstance(codes, np.ndarray):
        return values.view(_name(dtype))
    return _like(codes, values).view(getattr(sys.modules["torch"], _name(dtype)))


def pack(codes: _Array, bit_order: str = "little") -> _Array:
    """Puts four codes in three bytes, in row-major order; the last byte's spare bits are zero.

    If the last axis is a multiple of four, the other axes are kept. Otherwise the result is flat.
    """
    order, source = _choose("bit order", bit_order, _BIT_ORDERS), _as_bytes(codes, "codes")
    *rows, count = source.shape if source.ndim and source.shape[-1] % 4 == 0 else (source.size,)
    data = np.empty((*rows, count - count // 4), np.uint8)
    _convert("pack", order, source, source.size, data, data.size)
    return _like(codes, data)


def unpack(data: _Array, bit_order: str = "little", count: int | None = None) -> _Array:
    """Undoes `pack`. `count` is the length of the result's last axis: by default, all that fit."""
    order, source = _choose("bit order", bit_order, _BIT_ORDERS), _as_bytes(data, "packed data")
    *rows, length = source.shape or (1,)
    count = length * 4 // 3 if count is None else count
    if count < 0 or count - count // 4 != length:
        raise ValueError(f"a packed length of {length} bytes cannot hold exactly {count} codes")
    if count % 4 and math.prod(rows) > 1:
        raise ValueError(f"packed rows need a multiple of four codes in three bytes, not {count}")
    codes = np.empty((*rows, count), np.uint8)
    _convert("unpack", order, source, source.size, codes, codes.size)
    return _like(data, codes)


def _choose(what: str, name: str, choices: dict[str, _T]) -> _T:
    if name not in choices:
        raise ValueError(f"unknown FP6 {what} {name!r}: use {' or '.join(map(repr, choices))}")
    return choices[name]


def _name(dtype: Any) -> str:
    return str(np.dtype(dtype) if isinstance(dtype, type) else dtype).removeprefix("torch.")


def _float_type(dtype: Any) -> DType:
    if _name(dtype) not in _FLOATS:
        raise TypeError(f"FP6 converts with float32, float16 and bfloat16, not {_name(dtype)}")
    return _FLOATS[_name(dtype)]


def _as_numpy(x: Any) -> NDArray[Any]:
    """The elements, dense and aligned. NumPy has no bfloat16, so a tensor's come as integers."""
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor):
        x = x.detach().resolve_neg()
        x = (x.view(torch.int16) if x.dtype == torch.bfloat16 else x).numpy()
    if not isinstance(x, np.ndarray):
        raise TypeError(f"expected a NumPy array or a torch tensor, not {type(x).__name__}")
    return np.require(x, requirements=["C", "A"])


def _as_bytes(x: Any, what: str) -> NDArray[Any]:
    array = _as_numpy(x)
    if array.dtype != np.uint8:
        raise TypeError(f"FP6 {what} must be uint8, not {_name(x.dtype)}")
    return array


def _like(original: _Array, result: NDArray[Any]) -> _Array:
    if isinstance(original, np.ndarray):
        return result
    tensor: torch.Tensor = sys.modules["torch"].from_numpy(result)
    return tensor


def _convert(name: str, *arguments: NDArray[Any] | int) -> None:
    context = shared_context(None)
    words = [item.ctypes.data if isinstance(item, np.ndarray) else item for item in arguments]
    call(f"lw_fp6_{name}", context.handle, *words)


def __getattr__(name: str) -> object:
    # The conversions need neither torch nor torchao.
    if name == "Fp6WeightOnlyConfig":
        from lanewise._fp6_weights import Fp6WeightOnlyConfig

        return Fp6WeightOnlyConfig
    raise AttributeError(f"module 'lanewise.fp6' has no attribute {name!r}")
