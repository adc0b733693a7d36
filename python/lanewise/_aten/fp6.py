"""The operator that lanewise.fp6's weights are exported as."""

from lanewise._aten import DType, Translator, Unsupported, Value, translates
from lanewise.fp6 import _FORMATS


@translates("lanewise.dequantize_fp6")
def _dequantize_fp6(
    t: Translator, data: Value, scale: Value, format: str, shape: list[int], dtype: DType
) -> Value:
    from lanewise._fp6_weights import MX_BLOCK  # only a graph with this operator has torchao

    packed, scales = t.data(data), t.data(scale)
    if packed is None or scales is None:
        raise Unsupported("its FP6 weights are not constants", "make them parameters or buffers")
    codes = t.constant(packed, _FORMATS[format], shape)
    if scale.dtype != DType.U8:
        return t.node("dequantize", codes, scale, None, block=[1, 0], dtype=dtype)
    exponents = t.constant(scales, DType.E8M0)
    return t.node("dequantize", codes, exponents, None, block=[1, MX_BLOCK], dtype=dtype)
