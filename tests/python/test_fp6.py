import copy
import io

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.custom_fp_utils import _f32_to_floatx_unpacked
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization import quantize_

import lanewise
from helpers import check, export, lower
from lanewise import fp6

ORACLES = {"e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn}
formats = pytest.mark.parametrize("format", ORACLES)
scalings = pytest.mark.parametrize("scaling", ["row", "mx"])


@formats
@pytest.mark.parametrize("isa", [None, "scalar"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_half_encodes_as_the_oracles_do(format, dtype, isa, monkeypatch):
    if isa:
        monkeypatch.setenv("LANEWISE_ISA", isa)
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = x[x.isfinite()]
    expected = _f32_to_floatx_unpacked(x.float(), int(format[1]), int(format[3]))
    assert torch.equal(fp6.encode(x, format), expected)
    wide = x.float().numpy()
    assert np.array_equal(fp6.encode(wide, format), wide.astype(ORACLES[format]).view(np.uint8))


@formats
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_code_decodes_as_ml_dtypes_does(format, dtype):
    codes = np.arange(64, dtype=np.uint8).reshape(4, 16)
    values = fp6.decode(codes, format, dtype)
    assert (values.dtype, values.shape) == (dtype, (4, 16))
    assert values.tobytes() == codes.view(ORACLES[format]).astype(dtype).tobytes()
    assert np.array_equal(fp6.encode(values, format), codes)


def test_tensors_come_back_as_tensors():
    x = torch.tensor([[1, 1.25, 29], [-torch.inf, 26, -0.0]], requires_grad=True).t()
    codes = fp6.encode(x, "e3m2")
    assert codes.tolist() == [[0x0C, 0x3F], [0x0D, 0x1E], [0x1F, 0x20]]
    expected = torch.tensor([[1, -28], [1.25, 24], [28, 0]], dtype=torch.bfloat16)
    torch.testing.assert_close(fp6.decode(codes, "e3m2", torch.bfloat16), expected, rtol=0, atol=0)
    assert fp6.decode(fp6.encode(torch.tensor(2.0), "e2m3"), "e2m3").tolist() == 2


@pytest.mark.parametrize("order", ["little", "big"])
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 101, 300_003])
def test_packing_is_a_stream_of_bits(order, count):
    codes = np.random.default_rng(0).integers(0, 64, count, np.uint8)
    bits = np.unpackbits(codes[:, None], axis=1, bitorder=order)
    expected = np.packbits(bits[:, :6] if order == "little" else bits[:, 2:], bitorder=order)
    assert np.array_equal(fp6.pack(codes, order), expected)
    assert np.array_equal(fp6.unpack(expected, order, count), codes)


def test_whole_rows_keep_their_shape():
    codes = torch.tensor([[0x01, 0x0C, 0x1F, 0x2D]] * 2, dtype=torch.uint8)
    assert fp6.pack(codes).tolist() == [[0x01, 0xF3, 0xB5]] * 2
    assert fp6.pack(codes, bit_order="big").tolist() == [[0x04, 0xC7, 0xED]] * 2
    assert torch.equal(fp6.unpack(fp6.pack(codes)), codes)
    assert fp6.pack(codes[:, :3]).shape == (5,)


def test_the_first_nan_is_named():
    x = np.zeros(400_000, np.float32)
    x[[123_457, 390_000]] = np.nan
    with pytest.raises(lanewise.Error, match="index 123457 is NaN"):
        fp6.encode(x, "e2m3")


BYTES = np.zeros(6, np.uint8)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: fp6.decode(BYTES, "e4m1"), ValueError, "unknown FP6 format 'e4m1'"),
        (lambda: fp6.pack(BYTES, "middle"), ValueError, "unknown FP6 bit order"),
        (lambda: fp6.encode(np.zeros(2), "e2m3"), TypeError, "not float64"),
        (lambda: fp6.encode([1.0], "e2m3"), TypeError, "not list"),
        (lambda: fp6.pack(BYTES.astype(np.int32)), TypeError, "must be uint8"),
        (lambda: fp6.pack(BYTES + 64), lanewise.Error, "index 0 is 64"),
        (lambda: fp6.unpack(BYTES, count=9), ValueError, "6 bytes cannot hold exactly 9"),
        (lambda: fp6.unpack(BYTES.reshape(3, 2)), ValueError, "multiple of four"),
        (lambda: fp6.Fp6WeightOnlyConfig("fp8"), ValueError, "unknown FP6 format"),
        (lambda: fp6.Fp6WeightOnlyConfig("e2m3", "tensor"), ValueError, "unknown FP6 scaling"),
    ],
)
def test_bad_arguments(action, error, message):
    with pytest.raises(error, match=message):
        action()


def quantized(module, *options):
    quantize_(module, fp6.Fp6WeightOnlyConfig(*options), lambda m, _: hasattr(m, "weight"))
    return module


def test_a_damaged_weight_is_refused():
    weight = quantized(torch.nn.Linear(8, 4), "e2m3").weight
    dequantize = torch.ops.lanewise.dequantize_fp6
    with pytest.raises(ValueError, match=r"scale of shape \(4, 1\), not \(3, 1\)"):
        dequantize(weight.qdata, weight.scale[1:], "e2m3", (4, 8), torch.float32)
    with pytest.raises(ValueError, match="pack into 24 bytes"):
        dequantize(weight.qdata[1:], weight.scale, "e2m3", (4, 8), torch.float32)
    layer = torch.nn.Linear(8, 4)
    layer.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantized(layer, "e2m3")


@formats
def test_weights_are_scaled_as_the_oracles_do(format):
    layer = torch.nn.Linear(96, 5)
    layer.weight.data[0, :32] = 0
    weight = layer.weight.detach().clone()
    scale, data = to_mx(weight, f"fp6_{format}", 32)
    expected = to_dtype(data, scale, f"fp6_{format}", 32, torch.float32)
    assert torch.equal(quantized(copy.deepcopy(layer), format, "mx").weight.dequantize(), expected)

    scale = weight.abs().amax(1, keepdim=True) / float(ml_dtypes.finfo(ORACLES[format]).max)
    rounded = (weight / scale).numpy().astype(ORACLES[format]).astype(np.float32)
    expected = torch.from_numpy(rounded) * scale
    assert torch.equal(quantized(layer, format, "row").weight.dequantize(), expected)


def test_a_checkpoint_loads_safely():
    model, file = quantized(torch.nn.Linear(8, 4), "e3m2", "mx"), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    other, x = torch.nn.Linear(8, 4), torch.randn(2, 8)
    other.load_state_dict(torch.load(file, weights_only=True), assign=True)
    assert torch.equal(other(x), model(x))


@formats
@scalings
def test_layers_match_eager(format, scaling):
    model = torch.nn.Sequential(torch.nn.Embedding(11, 77), torch.nn.Linear(77, 21))
    calls = [(torch.randint(11, (rows,)),) for rows in (9, 1, 3)]
    shapes = ({0: torch.export.Dim("rows", min=1, max=9)},)
    lowered = check(quantized(model, format, scaling), *calls, dynamic_shapes=shapes)
    lowered.assert_ran("linear", "simd", f"linear.{format}")
    lowered.assert_ran("index", "simd", f"embedding.{format}")
    check(model, calls[0], engines="fallback")


@pytest.mark.parametrize(("scaling", "route"), [("row", "edge"), ("mx", "executorch")])
def test_a_program_holds_six_bits_a_weight(scaling, route):
    model = quantized(torch.nn.Linear(512, 512).bfloat16(), "e2m3", scaling)
    lowered = check(model, (torch.randn(2, 512).bfloat16(),), route=route, rtol=0.02, atol=0.01)
    assert len(lowered.program.buffer) < 512 * 512 * 6.5 / 8


@scalings
def test_int8_activations_cost_little_accuracy(scaling):
    model, x = quantized(torch.nn.Linear(200, 40), "e2m3", scaling), torch.randn(7, 200)
    lowered = lower(export(model, (x,)), int8_activations=True)
    lowered.assert_ran("linear", "simd", "e2m3.blocks")
    assert (lowered(x)[0] - model(x)).norm() < 0.01 * model(x).norm()


def test_a_quantized_model_can_change_its_float_type():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False)), torch.randn(3, 64)
    quantize_(model, fp6.Fp6WeightOnlyConfig("e2m3"))
    weight = model[0].weight.dequantize().bfloat16()
    got = model.to(torch.bfloat16)(x.bfloat16())
    assert torch.equal(got, torch.nn.functional.linear(x.bfloat16(), weight))
