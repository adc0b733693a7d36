"""The layers that are timed, each with its answer in float64."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lanewise._graph import NUMPY_TYPES, DType, Graph, Value

Array: TypeAlias = NDArray[Any]

# The largest error allowed, over the largest result. Rounding a result to 16 bits takes half of it,
# and an int8 result may be one code off.
TOLERANCES = {DType.F32: 1e-4, DType.F16: 2**-10, DType.BF16: 2**-7, DType.I8: 1 / 127}
GROUP = 32


@dataclass(frozen=True)
class Layer:
    graph: Graph
    op: str
    dtype: DType  # of the inputs and the output
    inputs: list[Array]
    columns: NDArray[np.intp] | slice  # the part of the output's last axis that `answer` holds
    answer: NDArray[np.float64]
    ceiling: str  # fp32, bf16 or int8 for arithmetic, or read
    work: int  # operations, or bytes of weights


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Layer]


def decode(stored: Array, dtype: DType) -> NDArray[np.float64]:
    """NumPy has no bf16, so that is held as uint16."""
    if dtype == DType.BF16:
        stored = (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64)


def _random() -> np.random.Generator:
    return np.random.default_rng(0)


def _floats(random: np.random.Generator, dtype: DType, *shape: int, scale: float = 1) -> Array:
    values = random.standard_normal(shape, np.float32) * np.float32(scale)
    if dtype == DType.BF16:
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(NUMPY_TYPES[dtype])


def _int8(random: np.random.Generator, *shape: int) -> Array:
    """Mostly small, as in a trained layer: some int8 kernels are slower on large values."""
    values: Array = random.integers(-63, 64, shape, np.int8)
    values += random.integers(-31, 32, shape, np.int8)
    return values


def _unpack(rows: Array, dtype: DType) -> NDArray[np.float64]:
    """The numbers in rows of stored weights."""
    if dtype not in (DType.I4, DType.FP6_E2M3):
        return decode(rows, dtype)
    width = 4 if dtype == DType.I4 else 6
    bits = np.unpackbits(rows, axis=1, bitorder="little").reshape(len(rows), -1, width)
    codes = bits @ (1 << np.arange(width))
    if dtype == DType.I4:
        return np.asarray((codes ^ 8) - 8, np.float64)
    exponent, fraction = codes >> 3 & 3, (codes & 7) / 8
    magnitude = np.where(exponent, (1 + fraction) * 2.0 ** (exponent - 1), fraction)
    return np.where(codes & 32, -magnitude, magnitude)


def _weights(
    graph: Graph, dtype: DType, shape: tuple[int, ...], columns: NDArray[np.intp]
) -> tuple[Value, NDArray[np.float64], int]:
    """The constant, its numbers for `columns`, and its bytes. Sums of products stay near one."""
    random, n, k = _random(), shape[0], math.prod(shape[1:])
    if dtype.is_float:
        stored = _floats(random, dtype, n, k, scale=k**-0.5)
        return graph.array(stored, dtype, shape), _unpack(stored[columns], dtype), stored.nbytes
    if dtype == DType.I8:
        stored, group, spread = _int8(random, n, k), k, 40
    else:
        row_bytes = k * (4 if dtype == DType.I4 else 6) // 8
        stored, group, spread = random.integers(0, 256, (n, row_bytes), np.uint8), GROUP, 4
    # These are exact in bf16, to which XNNPACK rounds the scales of groups.
    unit = 2.0 ** -round(math.log2(6 * spread * k**0.5))
    scales = (random.integers(4, 8, (n, k // group)) * unit).astype(np.float32)
    ones = [1] * (len(shape) - 2)
    weight = graph.node(
        "dequantize",
        graph.array(stored, dtype, shape),
        graph.array(scales.reshape(n, *ones, -1)),
        dtype=DType.F32,
        block=[1, *[0] * len(ones), group % k],
    )
    numbers = _unpack(stored[columns], dtype) * scales[columns].repeat(group, axis=1)
    return weight, numbers, stored.nbytes + scales.nbytes


def _input(
    graph: Graph, dtype: DType, scheme: str, shape: tuple[int, ...]
) -> tuple[Value, Array, NDArray[np.float64]]:
    """The layer's operand, the array to pass, and the numbers that the operand holds."""
    random, x, step = _random(), graph.input("x", dtype, shape), 2**-5
    if not scheme:
        given = _floats(random, dtype, *shape)
        return x, given, decode(given, dtype)
    codes = _int8(random, *shape)
    if scheme == "static":
        x = graph.node("dequantize", x, _scalar(graph, step, len(shape)), dtype=DType.F32)
        return x, codes, codes * step
    # With both ends of the range in each row, quantizing it loses nothing.
    codes[:, :2] = -128, 127
    by_row: dict[str, Any] = {"block": [1, 0], "min": -128, "max": 127}
    scale, zero = graph.nodes("choose_scale", 2, x, fn="asymmetric", dtype=DType.F32, **by_row)
    x = graph.node("quantize", x, scale, zero, dtype=DType.I8, **by_row)
    x = graph.node("dequantize", x, scale, zero, dtype=DType.F32, block=[1, 0])
    return x, (codes * step).astype(np.float32), codes * step


def _float_ceiling(dtype: DType) -> str:
    return "bf16" if dtype == DType.BF16 else "fp32"


def _scalar(graph: Graph, value: float, rank: int) -> Value:
    return graph.array(np.full([1] * rank, value, np.float32))


def _layer(weight_type: DType, scheme: str, shape: tuple[int, ...], n: int) -> Layer:
    """A linear layer, or for an image a padded 3 × 3 convolution."""
    graph, channels, is_conv = Graph(), shape[-1], len(shape) == 4
    dtype = DType.I8 if scheme == "static" else weight_type if weight_type.is_float else DType.F32
    # An odd step meets every lane of a vector.
    columns = np.arange(n - 1, -1, -(n // 256 | 1))
    weight_shape = (n, 3, 3, channels) if is_conv else (n, channels)
    weight, b, weight_bytes = _weights(graph, weight_type, weight_shape, columns)
    x, given, a = _input(graph, dtype, scheme, shape)
    if is_conv:
        y = graph.node("conv", x, weight, before=[1, 1], after=[1, 1])
        padded = np.pad(a, [(0, 0), (1, 1), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
        a = windows.transpose(0, 1, 2, 4, 5, 3).reshape(*shape[:-1], -1)
    else:
        y = graph.node("linear", x, weight)
    answer = np.einsum("...k,nk->...n", a, b)  # without BLAS, whose threads would go on spinning
    if scheme == "static":
        step = float(np.float32(np.abs(answer).max() / 127))
        y = graph.node("quantize", y, _scalar(graph, step, y.rank), dtype=dtype, min=-128, max=127)
        answer /= step
    graph.output(y)
    if a.size == channels:
        ceiling, work = "read", weight_bytes
    else:
        ceiling, work = "int8" if scheme else _float_ceiling(dtype), 2 * a.size * n
    return Layer(
        graph, "conv" if is_conv else "linear", dtype, [given], columns, answer, ceiling, work
    )


def _attention(dtype: DType, tokens: int, heads: int, width: int) -> Layer:
    graph, random, shape = Graph(), _random(), (1, tokens, heads, width)
    given = [_floats(random, dtype, *shape) for _ in "qkv"]
    operands = [graph.input(name, dtype, shape) for name in "qkv"]
    graph.output(graph.node("attention", *operands, scale=width**-0.5))
    q, k, v = (decode(array, dtype) for array in given)
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) * width**-0.5)
    answer = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    work = 4 * tokens * tokens * heads * width
    return Layer(graph, "attention", dtype, given, slice(None), answer, _float_ceiling(dtype), work)


_FORMATS = {
    "fp32": (DType.F32, ""),
    "fp16": (DType.F16, ""),
    "bf16": (DType.BF16, ""),
    "static int8": (DType.I8, "static"),
    "dynamic int8": (DType.I8, "dynamic"),
    "dynamic int4, groups of 32": (DType.I4, "dynamic"),
    "dynamic FP6, groups of 32": (DType.FP6_E2M3, "dynamic"),
    "weight-only int4, groups of 32": (DType.I4, ""),
}


def _linear(kind: str, m: int, k: int, n: int) -> Case:
    return Case(
        f"linear {m}×{k}×{n}, {kind}", functools.partial(_layer, *_FORMATS[kind], (m, k), n)
    )


def _conv(kind: str, side: int, channels: int) -> Case:
    build = functools.partial(_layer, *_FORMATS[kind], (1, side, side, channels), channels)
    return Case(f"3×3 convolution {side}×{side}×{channels}, {kind}", build)


def _attend(kind: str, tokens: int, heads: int, width: int) -> Case:
    build = functools.partial(_attention, _FORMATS[kind][0], tokens, heads, width)
    return Case(f"attention {tokens} tokens, {heads}×{width}, {kind}", build)


# Those of one row come last, since they take the longest to build.
CASES = [
    *(_linear(kind, 128, 1024, 1024) for kind in _FORMATS),
    *(_linear(kind, 16, 1024, 1024) for kind in ("fp32", "dynamic int8")),
    *(_conv(kind, 56, 64) for kind in ("fp32", "fp16", "static int8")),
    *(_attend(kind, 256, 8, 64) for kind in ("fp32", "fp16", "bf16")),
    *(
        _linear(kind, 1, 4096, 8192)
        for kind in (
            "fp16",
            "dynamic int8",
            "dynamic int4, groups of 32",
            "weight-only int4, groups of 32",
        )
    ),
]
