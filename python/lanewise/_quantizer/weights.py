"""Quantized weights, packed as a graph stores them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lanewise import fp6
from lanewise._graph import DType, Graph, Value
from lanewise._quantizer import rotation

_PACKED_AT_ONCE = 1 << 18  # codes, so that the temporaries stay in the cache


@dataclass(frozen=True)
class Format:
    dtype: DType
    bits: int
    group: int  # the weights of a row that share a scale; zero for all of them
    scale_bits: int = 8  # significant ones, as in bfloat16. With four, a graph stores E4M3.

    def groups(self, depth: int) -> int:
        return -(-depth // self.group) if self.group else 1


INT4 = Format(DType.I4, 4, 32, scale_bits=4)
INT5 = Format(DType.I5, 5, 32)
INT6 = Format(DType.I6, 6, 32)
INT8 = Format(DType.I8, 8, 0)
FP6 = Format(DType.FP6_E2M3, 6, 0)


def pack(codes: Tensor, bits: int) -> NDArray[np.uint8]:
    """The low bits of each int8 code, as one stream with the lowest bit first."""
    flat = codes.numpy().reshape(-1).view(np.uint8)
    if bits == 8:
        return flat
    octets = np.empty((-(-flat.size // 8), bits), np.uint8)
    for start in range(0, flat.size, _PACKED_AT_ONCE):
        part = flat[start : start + _PACKED_AT_ONCE]
        words = np.pad(part & (1 << bits) - 1, (0, -part.size % 8))
        # Each step joins neighbours, and closes the gap between them.
        for size in (1, 2, 4):
            words = words.view(f"<u{2 * size}")
            words = words & (1 << 8 * size) - 1 | words >> 8 * size << bits * size
        octets[start // 8 :][: words.size] = words.view(np.uint8).reshape(-1, 8)[:, :bits]
    return octets.reshape(-1)[: -(-flat.size * bits // 8)]


def _unpack(data: NDArray[np.uint8], bits: int, count: int) -> Tensor:
    octets = np.pad(data, (0, -data.size % bits)).reshape(-1, bits)
    words: NDArray[Any] = np.pad(octets, ((0, 0), (0, 8 - bits))).view("<u8")
    codes = np.concatenate([(words >> i * bits).astype(np.uint8) for i in range(8)], axis=1)
    signed = (codes << 8 - bits).view(np.int8) >> 8 - bits
    return torch.from_numpy(signed.reshape(-1)[:count])


def values_of(
    format: Format, codes: Tensor, scales: Tensor, factors: Tensor | None = None
) -> Tensor:
    """The float32 matrix that int8 `codes` stand for. With factors, those are of its rotation."""
    if factors is not None:
        return rotation.restore(values_of(format, codes, scales), factors)
    depth = codes.shape[1]
    units = fp6.decode(codes.view(torch.uint8) & 63, "e2m3") if format == FP6 else codes.float()
    if format.group and depth % format.group:
        return units.mul_(scales.repeat_interleave(format.group, 1)[:, :depth])
    return units.reshape(*scales.shape, -1).mul_(scales[..., None]).flatten(1)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A parameter as one matrix with a row for each output. Experts lie one after another."""

    format: Format
    codes: NDArray[np.uint8]
    scales: Tensor  # bfloat16, which has the range of any weight
    shape: tuple[int, ...]  # the parameter's
    transposed: bool = False  # the parameter's last axis is its outputs
    factors: Tensor | None = None  # if it was rotated before it was rounded
    centre: Tensor | None = None  # a row that was taken from each, before that

    @property
    def _stacked_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.transposed else self.shape

    @property
    def _matrix_shape(self) -> tuple[int, int]:
        return math.prod(self._stacked_shape[:-1]), self._stacked_shape[-1]

    def add_to(self, graph: Graph) -> Value:
        """The parameter in float32. The graph borrows the arrays."""
        codes = graph.array(self.codes, self.format.dtype, self._matrix_shape)
        scales = graph.array(self.scales.view(torch.int16).numpy(), DType.BF16)
        block = [1, self.format.group]
        matrix = graph.node("dequantize", codes, scales, None, block=block, dtype=DType.F32)
        if self.factors is not None:
            factors = graph.array(self.factors.numpy(), DType.F32)
            matrix = graph.node("hadamard", matrix, factors, transposed=True)
        if self.centre is not None:
            centre = graph.array(self.centre.numpy(), DType.F32)
            matrix = graph.node("binary", matrix, centre, fn="add")
        stacked = graph.reshape(matrix, self._stacked_shape)
        *leading, rows, depth = range(stacked.rank)
        return graph.permute(stacked, [*leading, depth, rows]) if self.transposed else stacked

    def dequantize(self) -> Tensor:
        codes = _unpack(self.codes, self.format.bits, math.prod(self.shape))
        stacked = values_of(self.format, codes.view(self._matrix_shape), self.scales, self.factors)
        if self.centre is not None:
            stacked += self.centre
        stacked = stacked.view(self._stacked_shape)
        return stacked.mT if self.transposed else stacked
