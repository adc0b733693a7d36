"""The operators that ONNX's node tests leave out: 16-bit, quantized and fused ones."""

import os
import re

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("onnxruntime")

import ml_dtypes

import onnx_nodes
from onnx_models import (
    RANDOM,
    codes,
    compare,
    explained,
    f32,
    i8,
    i32,
    kernels,
    model,
    normal,
    session,
    typed,
    u8,
)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_products_of_16_bit_floats(name, dtype):
    x, w = normal(7, 64).astype(dtype), normal(64, 48).astype(dtype)
    made = model(f"({name}[N, 64] x) => ({name}[N, 48] y) {{ a = MatMul(x, w) y = Relu(a) }}", w=w)
    expected = np.maximum(x.astype(float) @ w.astype(float), 0)
    got = onnx_nodes.run(session(made), {"x": x})[0].astype(float)
    np.testing.assert_allclose(got, expected, float(ml_dtypes.finfo(dtype).eps), 1e-5)


@pytest.mark.parametrize("dtype", [i8, u8])
@pytest.mark.parametrize("columns", [(), (48,)])
def test_a_dynamically_quantized_layer_runs_on_the_int8_kernels(dtype, columns, tmp_path):
    made = model(
        """(float[B, S, 64] x) => (float[B, S, 48] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  both = Mul(scale, ws)
        sums = MatMulInteger(q, w, zero, wz)  real = Cast<to = 1>(sums)  y = Mul(real, both) }""",
        w=codes(dtype, 64, 48),
        ws=RANDOM.uniform(0.001, 0.002, columns).astype(f32),
        wz=codes(dtype, *columns),
    )
    compare(
        made, *({"x": x} for x in (normal(2, 5, 64), normal(1, 1, 64) + 9, normal(1, 3, 64) * 0))
    )
    method = explained(made, tmp_path)
    fused = {part["op"] for node in method["nodes"] for part in node["fused"]}
    assert len(kernels(method, "linear")) == 1
    assert "quantize" in fused or "xnnpack" in {node["engine"] for node in method["nodes"]}


# Scales and zero points are s and z, then those of the weight, then those of the result.
_QUANTIZED = {
    "qdq": """a = DequantizeLinear(x, s, z)  b = DequantizeLinear<axis = 0>(w, each, zeros)
        c = Conv<pads = [1, 1, 1, 1]>(a, b)  y = QuantizeLinear(c, ys, yz)""",
    "conv": """a = QLinearConv<strides = [2, 2]>(x, s, z, w, each, zeros, ys, yz, bias)
        y = MaxPool<kernel_shape = [2, 2]>(a)""",
    "matmul": "y = QLinearMatMul(x, s, z, m, ws, wz, ys, yz)",
    "gemm": """a = Reshape(x, rows)  y = com.microsoft.QGemm(a, s, z, m, ws, wz, bias, ys, yz)""",
    "add": "y = com.microsoft.QLinearAdd(x, s, z, x, ws, yz, ys, yz)",
    "mul": "y = com.microsoft.QLinearMul(x, s, z, x, s, z, ys, yz)",
    "sigmoid": "y = com.microsoft.QLinearSigmoid(x, s, z, ws, yz)",
    "leaky": "y = com.microsoft.QLinearLeakyRelu<alpha = 0.2>(x, s, z, s, yz)",
    "softmax": "y = com.microsoft.QLinearSoftmax<axis = -1, opset = 13>(x, s, z, step, least)",
    "mean": "y = com.microsoft.QLinearGlobalAveragePool(x, s, z, ws, yz)",
    "pool": "y = com.microsoft.QLinearAveragePool<kernel_shape = [2, 2]>(x, s, z, s, yz)",
    "concat": "y = com.microsoft.QLinearConcat<axis = 1>(ys, yz, x, s, z, x, ys, z)",
}


@pytest.mark.parametrize("dtype", [i8, u8])
@pytest.mark.parametrize("name", _QUANTIZED)
def test_static_quantization_is_within_one_step(name, dtype):
    feeds = {"x": codes(dtype, 2, 8, 6, 8)}
    centre = 0 if dtype == i8 else 128
    made = typed(
        _QUANTIZED[name],
        feeds,
        f"{np.dtype(dtype).name}[{'?, ?' if name == 'gemm' else '?, ?, ?, ?'}] y",
        s=f32(0.03),
        ws=f32(0.01),
        ys=f32(0.07),
        step=f32(1 / 256),
        wz=i8(0),
        z=dtype(centre + 3),
        yz=dtype(centre - 9),
        least=dtype(centre - 128),
        w=codes(i8, 16, 8, 3, 3),
        m=codes(i8, 8, 16),
        zeros=np.zeros(16, i8),
        each=RANDOM.uniform(0.002, 0.01, 16).astype(f32),
        bias=RANDOM.integers(-3000, 3000, 16, i32),
        rows=[-1, 8],
    )
    compare(made, feeds, atol=1)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("depth", "zeros"), [(64, ""), (80, "z"), (96, "z")])
def test_mat_mul_n_bits(bits, depth, zeros):
    blocks, feeds = -(-depth // 32), {"x": normal(3, depth)}
    made = typed(
        f"y = com.microsoft.MatMulNBits<K = {depth}, N = 24, bits = {bits}, block_size = 32>"
        f'(x, w, s, "{zeros}", "", b)',
        feeds,
        "float[?, ?] y",
        w=RANDOM.integers(0, 256, (24, blocks, 4 * bits), u8),
        z=RANDOM.integers(0, 256, (24, -(-blocks * bits // 8)), u8),
        s=normal(24, blocks, scale=0.5**bits),
        b=normal(24),
    )
    compare(made, feeds)


_ANGLES = RANDOM.uniform(0, 6, (20, 8)).astype(f32)
_WEIGHTS = {
    "g": normal(64),
    "b": normal(64),
    "b3": normal(192),
    "w3": normal(64, 192, scale=0.1),
    "table": normal(20, 64),
    "cos": np.cos(_ANGLES),
    "sin": np.sin(_ANGLES),
    "m": codes(i8, 64, 16),
    "ms": f32(0.01),
    "filters": codes(u8, 4, 5, 3),
    "fz": u8(120),
    "packed": RANDOM.integers(0, 256, (20, 32), u8),
    "scales": normal(20, 2),
}
_FEEDS = {
    "x": normal(2, 5, 64),
    "k": normal(2, 5, 64),
    "v": normal(2, 5, 64),
    "k2": normal(2, 5, 32),
    "v2": normal(2, 5, 32),
    "qkv": normal(2, 5, 128),
    "pk": normal(2, 4, 3, 16),
    "pv": normal(2, 4, 3, 16),
    "bias": normal(2, 4, 5, 5),
    "pk2": normal(2, 2, 0, 16),
    "pv2": normal(2, 2, 0, 16),
    "ck": normal(2, 2, 7, 16),
    "cv": normal(2, 2, 7, 16),
    "x1": normal(2, 1, 64),
    "k1": normal(2, 1, 32),
    "v1": normal(2, 1, 32),
    "ids": RANDOM.integers(0, 20, (2, 5), i32),
    "at": RANDOM.integers(0, 20, (2, 5)),
    "mask": np.array([[1, 1, 1, 0, 0], [1] * 5], i32),
    "lengths": np.array([3, 5], i32),
    "bounds": np.array([4, 5, 1, 2], i32),
    "last": np.array([4, 4], i32),
    "five": np.array(5, i32),
    "later": np.array([7, 7], i32),
    "eight": np.array(8, i32),
}
_GROUPED = "GroupQueryAttention<num_heads = 4, kv_num_heads = 2"
_MICROSOFT = [
    "y = BiasGelu(x, b)",
    "y = FastGelu(x, b)",
    "y = QuickGelu(x)",
    "y = FusedMatMul<alpha = 0.5, transB = 1>(x, k)",
    "y = DynamicQuantizeMatMul(x, m, ms)",
    "y = GatherBlockQuantized<block_size = 32>(packed, at, scales)",
    'y, "", "", y3 = SkipLayerNormalization<epsilon = 0.001>(x, k, g, b, g)',
    'y, "", "", y3 = SkipSimplifiedLayerNormalization<epsilon = 0.001>(x, k, g, b)',
    "y, n = EmbedLayerNormalization(ids, mask, table, table, table, g, b, mask)",
    "y = Attention<num_heads = 4>(x, w3, b3, mask)",
    'y = Attention<num_heads = 4>(x, w3, b3, lengths, "", bias)',
    "y = Attention<num_heads = 4>(x, w3, b3, bounds)",
    "y = Attention<num_heads = 4, unidirectional = 1, scale = 0.1>(x, w3, b3)",
    "y = MultiHeadAttention<num_heads = 4>(x, k, v, b3, mask, bias)",
    "y = MultiHeadAttention<num_heads = 4>(x, pk, pv, b3)",
    'y, k4, v4 = MultiHeadAttention<num_heads = 4, unidirectional=1>(x, k, v, "", "", "", pk, pv)',
    "y = RotaryEmbedding(x, at, cos, sin)",
    "y = RotaryEmbedding<interleaved=1, num_heads=2, rotary_embedding_dim=16>(x, at, cos, sin)",
    f"y, k4, v4 = {_GROUPED}>(x, k2, v2, pk2, pv2, last, five)",
    f'y, k4, v4 = {_GROUPED}, do_rotary = 1>(qkv, "", "", pk2, pv2, last, five, cos, sin)',
    f"y, k4, v4 = {_GROUPED}, do_rotary = 1>(x1, k1, v1, ck, cv, later, eight, cos, sin)",
]
_OTHERS = [
    """q, s, z = DynamicQuantizeLinear(x)  both = Mul(s, ms)  c = ConvInteger(q, filters, z, fz)
    real = Cast<to = 1>(c)  y = Mul(real, both)""",
    "y = SimplifiedLayerNormalization(x, g)",
    'y = Einsum<equation = "bic,bjc->jbi">(x, k)',
]


@pytest.mark.parametrize(
    "body", [b.replace(" = ", " = com.microsoft.", 1) for b in _MICROSOFT] + _OTHERS
)
def test_fused_operators(body):
    words = set(re.findall(r"\w+", re.sub(r"<.*?>", "", body)))
    feeds = {name: array for name, array in _FEEDS.items() if name in words}
    results = {"y": "float[?, ?, ?]", "y3": "float[?, ?, ?]", "n": "int32[?]"}
    results |= dict.fromkeys(["k4", "v4"], "float[?, ?, ?, ?]")
    outputs = ", ".join(f"{kind} {name}" for name, kind in results.items() if name in words)
    compare(typed(body, feeds, outputs, **_WEIGHTS), feeds, atol=1e-4)


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize("mode", ['mode = "linear"', 'nearest_mode = "floor"', 'mode = "nearest"'])
def test_resize_of_any_size(mode, coordinates):
    text = f"""(float[1, 2, H, W] x) => (float[1, 2, A, B] y) {{
        y = Resize<{mode}, coordinate_transformation_mode = "{coordinates}">(x, "", scales) }}"""
    for scales in (2, 3), (0.5, 1.7), (1 / 3, 1):
        made = model(text, scales=np.array([1, 1, *scales], f32))
        compare(made, {"x": normal(1, 2, 9, 10)}, {"x": normal(1, 2, 3, 7)})
