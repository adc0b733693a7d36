"""torchao's affine operators and PT2E's quantized_decomposed ones."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from lanewise._aten import Dim, DType, Translator, Unsupported, Value, translates
from lanewise._aten.nodes import TORCH_TYPES, dtype_of
from lanewise._compat import is_fake

Block = list[int]  # an extent for each axis; zero is the whole axis

_PT2E = "quantized_decomposed."
_CHECK_CONFIG = "check the model's quantization config"


class _Chosen(Value):
    """A scale or zero point in torch's type and shape, which are made only if something needs them.

    Quantizing takes `raw` instead, so that the library sees its own three ops side by side.
    """

    def __init__(self, t: Translator, raw: Value, example: torch.Tensor) -> None:
        dtype, shape = dtype_of(example.dtype), [t.symbols.dim(dim) for dim in example.shape]
        super().__init__(lambda: t.reshape(t.cast(raw, dtype), shape).id, dtype, shape)
        self.raw = raw


def _value_range(dtype: DType, low: int | None, high: int | None) -> tuple[int, int]:
    if dtype.is_float or dtype.is_fp8:
        raise Unsupported(
            "its quantized values are not integers", "quantize to an integer type or to FP6"
        )
    info = torch.iinfo(TORCH_TYPES[dtype])
    return info.min if low is None else low, info.max if high is None else high


def _affine_block(x: Value, extents: Sequence[Dim]) -> Block:
    if len(extents) != x.rank:
        raise Unsupported(f"a block size of {len(extents)} axes does not fit {x}", _CHECK_CONFIG)
    return [0 if e == dim and e != 1 else int(e) for e, dim in zip(extents, x.shape, strict=True)]


def _channel_block(x: Value, axis: int) -> Block:
    return [int(i == axis % x.rank) for i in range(x.rank)]


def _row_block(x: Value, group: int = 0) -> Block:
    return [1] * (x.rank - 1) + [0 if group == x.shape[-1] else group]


def _per_block(t: Translator, x: Value, block: Block, operand: Value) -> Value:
    """Gives a scale or zero point x's rank."""
    shape = [(dim + (e - 1)) // e if e else 1 for e, dim in zip(block, x.shape, strict=True)]
    if isinstance(operand, _Chosen):
        operand = operand.raw
    given, needed = (math.prod(dims) for dims in (operand.shape, shape))
    if isinstance(given, int) and isinstance(needed, int) and given != needed:
        raise Unsupported(
            f"{x} has {needed} blocks, but its scale or zero point is {operand}", _CHECK_CONFIG
        )
    return t.reshape(operand, shape)


def _is_fractional(t: Translator, zero: Value) -> bool:
    """Some exporters keep whole zero points in a float type."""
    if isinstance(zero, _Chosen) or not zero.dtype.is_float:
        return False
    data = t.data(zero)
    return data is None or not (is_fake(data) or torch.equal(data, data.round()))


def _zero_point(t: Translator, x: Value, block: Block, zero: Value | None) -> Value | None:
    if zero is None or (0 in zero.shape and 0 not in x.shape):
        return None
    if _is_fractional(t, zero):
        raise Unsupported("its zero points may be fractions", "use integer zero points")
    zero = _per_block(t, x, block, zero)
    return t.cast(zero, DType.I32) if zero.dtype.is_float else zero


def _quantize(
    t: Translator,
    x: Value,
    block: Block,
    scale: Value,
    zero: Value | None,
    low: int | None,
    high: int | None,
) -> Value:
    low, high = _value_range(t.dtype, low, high)
    operands = _per_block(t, x, block, scale), _zero_point(t, x, block, zero)
    return t.node("quantize", x, *operands, block=block, min=low, max=high, dtype=t.dtype)


def _dequantize(t: Translator, q: Value, block: Block, scale: Value, zero: Value | None) -> Value:
    scale = _per_block(t, q, block, scale)
    if zero is not None and _is_fractional(t, zero):
        ones = t.broadcast(t.tensor(1, DType.I8), q.shape)
        spread = t.node(
            "dequantize", ones, _per_block(t, q, block, zero), block=block, dtype=t.dtype
        )
        q, zero = t.binary("sub", t.cast(q, t.dtype), spread), None
    return t.node(
        "dequantize", q, scale, _zero_point(t, q, block, zero), block=block, dtype=t.dtype
    )


def _choose(
    t: Translator,
    x: Value,
    fn: str,
    block: Block,
    low: int,
    high: int,
    epsilon: float,
    dtype: DType,
) -> list[Value]:
    chosen = t.nodes(
        "choose_scale", 2, x, fn=fn, block=block, min=low, max=high, epsilon=epsilon, dtype=dtype
    )
    return [_Chosen(t, raw, example) for raw, example in zip(chosen, t.results, strict=True)]


def _widened(t: Translator, x: Value) -> Value:
    return t.cast(x, DType.F32) if x.dtype.is_half else x


def _one(t: Translator, operand: Value | float, dtype: DType) -> Value:
    """PT2E applies a tensor's one scale as a Python number, and so in fp32."""
    return t.tensor(operand.raw if isinstance(operand, _Chosen) else operand, dtype)


@translates("torchao.choose_qparams_affine")
def _choose_affine(
    t: Translator,
    x: Value,
    mapping: str,
    extents: Sequence[Dim],
    storage: DType,
    low: int | None,
    high: int | None,
    epsilon: float | None,
    *_: object,
) -> list[Value]:
    if mapping not in ("SYMMETRIC", "ASYMMETRIC"):
        raise Unsupported(f"it maps activations by {mapping}", "use SYMMETRIC or ASYMMETRIC")
    if epsilon is None:
        epsilon = torch.finfo(TORCH_TYPES[x.dtype]).smallest_normal
    block = _affine_block(x, extents)
    return _choose(
        t, x, mapping.lower(), block, *_value_range(storage, low, high), epsilon, t.dtype
    )


@translates("torchao.quantize_affine")
def _quantize_affine(
    t: Translator,
    x: Value,
    extents: Sequence[Dim],
    scale: Value,
    zero: Value | None,
    storage: DType,
    low: int | None,
    high: int | None,
) -> Value:
    return _quantize(t, x, _affine_block(x, extents), scale, zero, low, high)


@translates("torchao.dequantize_affine")
def _dequantize_affine(
    t: Translator, q: Value, extents: Sequence[Dim], scale: Value, zero: Value | None, *_: object
) -> Value:
    return _dequantize(t, q, _affine_block(q, extents), scale, zero)


def _choose_per_tensor(
    fn: str, t: Translator, x: Value, low: int, high: int, epsilon: float, storage: DType
) -> list[Value]:
    return _choose(t, _widened(t, x), fn, [0] * x.rank, low, high, epsilon, DType.F32)


translates(_PT2E + "choose_qparams.tensor")(partial(_choose_per_tensor, "asymmetric"))
translates(_PT2E + "choose_qparams_symmetric.tensor")(partial(_choose_per_tensor, "symmetric"))


@translates(_PT2E + "quantize_per_tensor", _PT2E + "quantize_per_tensor.tensor")
def _quantize_per_tensor(
    t: Translator, x: Value, scale: Value | float, zero: Value | int, low: int, high: int, _: DType
) -> Value:
    operands = _one(t, scale, DType.F32), _one(t, zero, DType.I32)
    return _quantize(t, _widened(t, x), [0] * x.rank, *operands, low, high)


@translates(
    _PT2E + "dequantize_per_tensor",
    _PT2E + "dequantize_per_tensor.tensor",
    _PT2E + "dequantize_per_tensor.tensor2",
)
def _dequantize_per_tensor(
    t: Translator, q: Value, scale: Value | float, zero: Value | int, *_: object
) -> Value:
    return _dequantize(t, q, [0] * q.rank, _one(t, scale, DType.F32), _one(t, zero, DType.I32))


@translates(_PT2E + "quantize_per_channel")
def _quantize_per_channel(
    t: Translator, x: Value, scale: Value, zero: Value, axis: int, low: int, high: int, _: DType
) -> Value:
    return _quantize(t, _widened(t, x), _channel_block(x, axis), scale, zero, low, high)


@translates(_PT2E + "dequantize_per_channel")
def _dequantize_per_channel(
    t: Translator, q: Value, scale: Value, zero: Value | None, axis: int, *_: object
) -> Value:
    return _dequantize(t, q, _channel_block(q, axis), scale, zero)


@translates(_PT2E + "choose_qparams_per_token")
def _choose_per_token(t: Translator, x: Value, _: DType) -> list[Value]:
    return _choose(t, x, "symmetric", _row_block(x), -127, 127, 1e-5 / 127, DType.F32)


@translates(
    _PT2E + "choose_qparams_per_token_asymmetric",
    _PT2E + "_choose_qparams_per_token_asymmetric_impl",
)
def _choose_per_token_asymmetric(t: Translator, x: Value, _: DType) -> list[Value]:
    epsilon = torch.finfo(torch.float32).eps
    return _choose(t, x, "asymmetric", _row_block(x), -128, 127, epsilon, DType.F32)


@translates(_PT2E + "quantize_per_token")
def _quantize_per_token(
    t: Translator, x: Value, scale: Value, zero: Value, low: int, high: int, _: DType
) -> Value:
    return _quantize(t, x, _row_block(x), scale, zero, low, high)


@translates(_PT2E + "dequantize_per_token")
def _dequantize_per_token(t: Translator, q: Value, scale: Value, zero: Value, *_: object) -> Value:
    return _dequantize(t, q, _row_block(q), scale, zero)


@translates(_PT2E + "quantize_per_channel_group")
def _quantize_per_group(
    t: Translator, x: Value, scale: Value, zero: Value, low: int, high: int, _: DType, group: int
) -> Value:
    return _quantize(t, x, _row_block(x, group), scale, zero, low, high)


@translates(_PT2E + "dequantize_per_channel_group")
def _dequantize_per_group(
    t: Translator,
    q: Value,
    scale: Value,
    zero: Value | None,
    low: int,
    high: int,
    storage: DType,
    group: int,
    _: DType,
) -> Value:
    return _dequantize(t, q, _row_block(q, group), scale, zero)


def _unpacked(t: Translator, table: Value, bits: int) -> Value:
    """Codes are unsigned. In a byte, the first 4-bit one is highest, the first 2-bit one lowest."""
    data = t.data(table)
    if data is None:
        raise Unsupported("its packed table is not a constant", "make the table a buffer")
    shape = [data.shape[0], data.shape[1] * 8 // bits]
    if is_fake(data):
        return Value(
            partial(t.borrow, DType.I8, shape, None, math.prod(shape), None), DType.I8, shape
        )
    shifts = (4, 0) if bits == 4 else (0, 2, 4, 6)
    fields = torch.stack([data >> shift & 2**bits - 1 for shift in shifts], dim=-1)
    return t.constant(fields.view(torch.int8).reshape(shape) - 2 ** (bits - 1))


def _embedding(
    bits: int,
    t: Translator,
    table: Value,
    scale: Value,
    zero: Value | None,
    low: int,
    high: int,
    indices: Value,
    *_: object,
) -> Value:
    q = table if bits == 8 else _unpacked(t, table, bits)
    groups = scale.shape[1] if scale.rank == 2 else 1
    rows = _dequantize(t, q, _row_block(q, int(q.shape[1] // groups)), scale, zero)
    return t.node("index", rows, indices, axis=0)


for _name, _bits in (("embedding_byte", 8), ("embedding_4bit", 4), ("embedding_2bit", 2)):
    translates(_PT2E + _name, f"{_PT2E}{_name}.dtype")(partial(_embedding, _bits))
