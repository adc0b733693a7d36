"""FP6 weights for torchao: a config, the tensor that it makes, and its exported operator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler
from torchao.utils import TorchAOBaseTensor

from lanewise import fp6
from lanewise._compat import grouped_mm, make_wrapper_subclass

MX_BLOCK = 32
_LARGEST = {"e2m3": 7.5, "e3m2": 28.0}
_LARGEST_EXPONENT = {"e2m3": 2, "e3m2": 4}


@dataclass
class Fp6WeightOnlyConfig(AOBaseConfig):
    """Stores the weights of linear layers, embeddings and experts in FP6, "e2m3" or "e3m2".

    `scaling` is "row" for a float32 scale a row, or "mx" for a power of two for each 32 weights.
    """

    format: str = "e2m3"
    scaling: str = "row"

    def __post_init__(self) -> None:
        fp6._choose("format", self.format, _LARGEST)
        fp6._choose("scaling", self.scaling, _SCALINGS)


def _row_scales(weight: torch.Tensor, format: str) -> torch.Tensor:
    return weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / _LARGEST[format]


def _mx_scales(weight: torch.Tensor, format: str) -> torch.Tensor:
    padded = torch.nn.functional.pad(weight.abs(), (0, -weight.shape[1] % MX_BLOCK))
    exponents = padded.unflatten(1, (-1, MX_BLOCK)).amax(2).view(torch.int32) >> 23
    return torch.clamp(exponents - _LARGEST_EXPONENT[format], min=0).to(torch.uint8)


_SCALINGS = {"row": _row_scales, "mx": _mx_scales}


def _spread(scale: torch.Tensor, depth: int) -> torch.Tensor:
    """Float32 scales that broadcast to the weight."""
    if scale.dtype != torch.uint8:
        return scale
    return scale.view(torch.float8_e8m0fnu).float().repeat_interleave(MX_BLOCK, 1)[:, :depth]


def _check(data: torch.Tensor, scale: torch.Tensor, format: str, shape: Sequence[int]) -> None:
    fp6._choose("format", format, _LARGEST)
    rows, depth = shape
    length = (6 * rows * depth + 7) // 8
    if data.dtype != torch.uint8 or data.shape != (length,):
        raise ValueError(
            f"{rows} x {depth} FP6 weights pack into {length} bytes of uint8, "
            f"not {data.dtype} of shape {tuple(data.shape)}"
        )
    if scale.dtype not in (torch.uint8, torch.float32):
        raise ValueError(f"an FP6 scale is float32, or uint8 for MX, not {scale.dtype}")
    blocks = (depth + MX_BLOCK - 1) // MX_BLOCK if scale.dtype == torch.uint8 else 1
    if scale.shape != (rows, blocks):
        raise ValueError(
            f"{rows} x {depth} FP6 weights need a scale of shape {(rows, blocks)}, "
            f"not {tuple(scale.shape)}"
        )


@torch.library.custom_op("lanewise::dequantize_fp6", mutates_args=())
def _dequantize(
    data: torch.Tensor, scale: torch.Tensor, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """`data` is all the codes in the little order, with no padding between rows."""
    _check(data, scale, format, shape)
    values = fp6.decode(fp6.unpack(data, count=shape[0] * shape[1]), format).view(*shape)
    return values.mul_(_spread(scale, shape[1])).to(dtype)


@_dequantize.register_fake
def _describe(
    data: torch.Tensor, scale: torch.Tensor, format: str, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    _check(data, scale, format, shape)
    return data.new_empty(shape, dtype=dtype)


class Fp6Tensor(TorchAOBaseTensor):
    """Checkpoints name this class, so its place and attributes must stay.

    A stack of experts' matrices is stored as one, each of them `transposed` if its rows are inputs.
    """

    tensor_data_names = ["qdata", "scale"]  # noqa: RUF012
    tensor_attribute_names = ["format", "dims", "dtype"]  # noqa: RUF012
    optional_tensor_attribute_names = ["transposed"]  # noqa: RUF012

    def __new__(
        cls,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        format: str,
        dims: tuple[int, ...],
        dtype: torch.dtype,
        transposed: bool | None = None,
    ) -> Any:
        return make_wrapper_subclass(cls, dims, dtype=dtype, device=qdata.device)

    def __init__(
        self,
        qdata: torch.Tensor,
        scale: torch.Tensor,
        format: str,
        dims: tuple[int, ...],
        dtype: torch.dtype,
        transposed: bool | None = None,
    ) -> None:
        super().__init__()
        self.qdata, self.scale, self.format, self.dims = qdata, scale, format, dims
        self.transposed = transposed

    def dequantize(self) -> torch.Tensor:
        *stack, rows, depth = self.dims
        rows, depth = (depth, rows) if self.transposed else (rows, depth)
        weight: torch.Tensor = torch.ops.lanewise.dequantize_fp6(
            self.qdata, self.scale, self.format, (math.prod(stack) * rows, depth), self.dtype
        )
        weight = weight.view(*stack, rows, depth) if stack else weight
        return weight.mT if self.transposed else weight

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """transformers' own grouped product goes by name, since it may not be defined yet."""
        if getattr(function, "__name__", "").startswith("grouped_mm_fallback"):
            return _run_dequantized(function, types, args, kwargs)
        return super().__torch_function__(function, types, args, kwargs)


def _run_dequantized(
    function: Callable[..., Any], _: object, args: Sequence[Any], kwargs: dict[str, Any] | None
) -> Any:
    def plain(argument: Any) -> Any:
        return argument.dequantize() if isinstance(argument, Fp6Tensor) else argument

    return function(*map(plain, args), **{name: plain(x) for name, x in (kwargs or {}).items()})


def _convert(
    _function: object, _types: object, args: Sequence[Any], kwargs: dict[str, Any] | None
) -> Fp6Tensor:
    """Another float type changes only what the codes are expanded to."""
    weight, kwargs = args[0], kwargs or {}
    dtype = kwargs.get("dtype") or weight.dtype
    fp6._float_type(dtype)
    data, scale = (x.to(kwargs.get("device"), copy=True) for x in (weight.qdata, weight.scale))
    return Fp6Tensor(data, scale, weight.format, weight.dims, dtype, weight.transposed)


_aten, _functional = torch.ops.aten, torch.nn.functional
Fp6Tensor.implements([_aten.linear.default, _aten.embedding.default])(_run_dequantized)
Fp6Tensor.implements(_aten._to_copy.default)(_convert)
Fp6Tensor.implements_torch_function([_functional.linear, _functional.embedding])(_run_dequantized)
# What mixtures of experts do to their weights.
Fp6Tensor.implements_torch_function([torch.Tensor.__getitem__, torch.Tensor.transpose, grouped_mm])(
    _run_dequantized
)
Fp6Tensor.implements([_aten.index.Tensor, _aten._grouped_mm.default])(_run_dequantized)
torch.serialization.add_safe_globals([Fp6Tensor])


def _quantize(weight: torch.Tensor, config: Fp6WeightOnlyConfig, transposed: bool) -> Fp6Tensor:
    dims = tuple(weight.shape)
    if weight.ndim not in (2, 3) or weight.numel() == 0:
        raise ValueError(f"FP6 takes a weight matrix or a stack of them, not one of shape {dims}")
    fp6._float_type(weight.dtype)
    values = (weight.mT if transposed else weight).detach().flatten(0, -2).float()
    if not values.isfinite().all():
        raise ValueError("FP6 cannot hold a weight that is NaN or infinite")
    scale = _SCALINGS[config.scaling](values, config.format)
    codes = fp6.encode(values / _spread(scale, values.shape[1]), config.format)
    data = fp6.pack(codes).flatten()
    return Fp6Tensor(data, scale, config.format, dims, weight.dtype, transposed or None)


def _transform(
    module: torch.nn.Module, config: Fp6WeightOnlyConfig, *, parameter_name: str = "weight"
) -> torch.nn.Module:
    weight = getattr(module, parameter_name)
    # That is how transformers marks experts whose matrices are [inputs, outputs].
    weight = _quantize(weight, config, weight.ndim == 3 and getattr(module, "is_transposed", False))
    setattr(module, parameter_name, torch.nn.Parameter(weight, requires_grad=False))
    return module


register_quantize_module_handler(Fp6WeightOnlyConfig)(_transform)
