"""torchao's integer weights, and the three quantization ops, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.quant_primitives import (
    choose_qparams_affine,
    dequantize_affine,
    quantize_affine,
)

import lanewise
from helpers import Fn, check, export, lower

ROWS = ({0: torch.export.Dim("rows", min=1, max=64)},)
OURS = "simd,fallback"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def without_onednn():
    """Its int8 products saturate on a CPU without VNNI."""
    with torch.backends.mkldnn.flags(enabled=False):
        yield


def config(dynamic, bits, group=0, asymmetric=False):
    dtype, granularity = getattr(torch, f"int{bits}"), PerGroup(group) if group else PerAxis(0)
    mapping = MappingType.ASYMMETRIC if asymmetric else MappingType.SYMMETRIC
    if dynamic:
        return Int8DynamicActivationIntxWeightConfig(
            weight_dtype=dtype, weight_granularity=granularity, weight_mapping_type=mapping
        )
    return IntxWeightOnlyConfig(weight_dtype=dtype, granularity=granularity, mapping_type=mapping)


def quantized(module, *options, kind=nn.Linear):
    quantize_(module, config(*options), lambda m, _: isinstance(m, kind))
    return module


def tolerances(dtype):
    """Eager rounds each dequantized operand to the model's type."""
    error = max(2 * torch.finfo(dtype).eps, 2e-5)
    return {"rtol": error, "atol": error}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("bits", "depth", "group", "asymmetric", "dtype"),
    [
        (8, 77, 0, False, torch.float32),
        (8, 96, 48, True, torch.bfloat16),
        (4, 96, 32, False, torch.float32),
        (4, 128, 64, True, torch.float16),
        (4, 35, 0, True, torch.float32),
        (1, 21, 7, True, torch.float32),
        (3, 64, 16, False, torch.bfloat16),
        (6, 64, 32, False, torch.float16),
        (6, 35, 7, True, torch.float32),
        (5, 96, 32, True, torch.float32),
        (5, 35, 0, False, torch.float32),
    ],
)
def test_linear(dynamic, bits, depth, group, asymmetric, dtype):
    layer = quantized(nn.Linear(depth, 37, dtype=dtype), dynamic, bits, group, asymmetric)
    inputs = [torch.randn(rows, depth, dtype=dtype) for rows in (19, 1, 4)]
    exported = export(layer, inputs[:1], ROWS)
    ours, theirs = lower(exported, engines=OURS), lower(exported, engines="xnnpack,fallback")
    kernel = f"linear.int{max(bits, 4) if group or bits <= 4 else 8}" + (
        ".dynamic" if dynamic else ""
    )
    ours.assert_ran("linear", "simd", kernel)
    assert len(ours.steps) == 1
    # XNNPACK holds the scales of groups in bf16.
    their_dtype = torch.bfloat16 if "qb4w" in theirs.steps[-1].kernel else dtype
    for x in inputs:
        torch.testing.assert_close(ours(x)[0], layer(x), **tolerances(dtype))
        torch.testing.assert_close(theirs(x)[0], layer(x), **tolerances(their_dtype))


@pytest.mark.parametrize(
    ("scheme", "vnni", "kernel"),
    [
        (Int8WeightOnlyConfig, False, "linear.int8"),
        (Int8DynamicActivationInt8WeightConfig, False, "linear.int8.dynamic"),
        (Int8DynamicActivationInt8WeightConfig, True, "linear.int8.dynamic"),
    ],
)
@pytest.mark.parametrize(
    ("shape", "columns", "dtype"),
    [
        ((19, 1024), 1024, torch.float32),
        ((3, 5, 77), 37, torch.float32),
        ((3, 64), 24, torch.bfloat16),
    ],
)
@pytest.mark.usefixtures("without_onednn")
def test_products_of_bare_int8_codes(scheme, vnni, kernel, shape, columns, dtype, monkeypatch):
    # torchao writes the product in one of two ways, by the CPU that it finds.
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: vnni)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    layer, x = nn.Linear(shape[-1], columns, dtype=dtype), torch.randn(shape, dtype=dtype)
    quantize_(layer, scheme())
    lowered = check(layer, (x,), (x[:1],), dynamic_shapes=ROWS, engines=OURS, **tolerances(dtype))
    kernels = [step.kernel.rpartition(".")[0] for step in lowered.steps]
    assert f"{kernel}.gemm" in kernels
    assert dtype != torch.float32 or len(kernels) == 1, kernels
    check(layer, (x,), **tolerances(dtype))


def test_int8_codes_that_are_cast_and_scaled_stay_quantized():
    def function(x, q, scale):
        return nn.functional.linear(x, q.float() * scale)

    codes = torch.randint(-128, 128, (12, 64), dtype=torch.int8)
    module = Fn(function, q=codes, scale=torch.randn(12, 1) / 999)
    check(module, (torch.randn(3, 64),), engines=OURS).assert_ran("linear", "simd", "int8")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(64, 64), nn.Linear(64, 24), nn.Linear(64, 24)
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x, y):
        hidden = nn.functional.silu(self.gate(y)) * self.up(y)
        return self.q(x), self.k(x), self.v(x), self.down(hidden) + y


@pytest.mark.parametrize("dynamic", [False, True])
def test_siblings_gates_and_residuals_share_steps(dynamic):
    calls = [(torch.randn(rows, 64), torch.randn(rows, 64)) for rows in (9, 1)]
    model = quantized(Block(), dynamic, 4, 32)
    lowered = check(model, *calls, dynamic_shapes=ROWS * 2, engines=OURS)
    assert len(lowered.steps) == 3


@pytest.mark.parametrize(("bits", "group", "asymmetric"), [(4, 64, True), (8, 0, False)])
def test_int8_activations_follow_each_block(bits, group, asymmetric):
    layer, x = quantized(nn.Linear(128, 40), False, bits, group, asymmetric), torch.randn(6, 128)
    x[:, 32:] /= 1000
    lowered = lower(export(layer, (x,)), int8_activations=True, engines=OURS)
    lowered.assert_ran("linear", "simd", ".blocks")
    assert "1 step with int8_activations" in str(lanewise.explain(lowered.program))
    small = x.clone()
    small[:, :32] = 0
    # One scale for the whole row would round the small part away.
    actual, expected = lowered(x)[0] - lowered(x - small)[0], layer(x) - layer(x - small)
    assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding(dtype):
    table = nn.Embedding(50, 45, padding_idx=3, dtype=dtype)
    table = quantized(table, False, 4, 15, True, kind=nn.Embedding)
    lowered = check(table, (torch.tensor([[3, 49, 0], [17, 17, 16]]),), rtol=0, atol=0)
    lowered.assert_ran("index", "simd", "embedding.int4")
    with pytest.raises(RuntimeError, match="index 50 is out of range"):
        lowered(torch.full((2, 3), 50))


def test_a_tied_weight_is_stored_once_at_four_bits():
    model = nn.Sequential(nn.Embedding(1024, 256), nn.Linear(256, 1024, bias=False))
    model[1].weight = model[0].weight
    quantized(quantized(model, True, 4, 32), False, 4, 32, kind=nn.Embedding)
    lowered = check(model, (torch.tensor([5, 1000]),), route="executorch", rtol=1e-4, atol=1e-3)
    assert len(lowered.program.buffer) < 1024 * 256 * 5.5 / 8


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.t(),
        lambda x, w: nn.functional.linear(x, w[2:9]),
        lambda x, w: nn.functional.linear(x[:, :32], w[:, 32:]),
        lambda x, w: nn.functional.linear(x[:, :32], w.reshape(-1, 32)),
        lambda x, w: nn.functional.linear(x, w[None].permute(2, 0, 1)[:, 0].t()),
    ],
)
def test_views_of_a_weight_stay_quantized(use):
    def function(x, q, scale, zero):
        return use(x, dequantize_affine(q, (1, 16), scale, zero, torch.int8))

    codes, zero = (torch.randint(-99, 99, (12, n), dtype=torch.int8) for n in (64, 4))
    module = Fn(function, q=codes, scale=torch.rand(12, 4) / 99, zero=zero)
    check(module, (torch.randn(3, 64),), engines=OURS).assert_ran("linear", "simd", "int8")


def test_a_table_of_higher_rank_is_indexed_before_it_is_dequantized():
    def function(indices, q, scale):
        return dequantize_affine(q, (1, 2, 3), scale, None, torch.int8)[indices]

    codes = torch.randint(-99, 99, (40, 2, 6), dtype=torch.int8)
    module = Fn(function, q=codes, scale=torch.rand(40, 1, 2))
    lowered = check(module, (torch.tensor([[39, 0]]),), rtol=0, atol=0)
    assert lowered.steps[-1].op == "dequantize"


def fake_quantize(x, block, mapping=MappingType.ASYMMETRIC, dtype=torch.int8):
    scale, zero = choose_qparams_affine(x, mapping, block, dtype, zero_point_dtype=torch.int32)
    q = quantize_affine(x, block, scale, zero, dtype)
    return scale, zero, q, dequantize_affine(q, block, scale, zero, dtype, output_dtype=x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ops_are_bit_equal_to_torchao(dtype):
    def function(x):
        return [
            fake_quantize(x, (1, 1, 300)),
            fake_quantize(x, (2, 3, 20), MappingType.SYMMETRIC),
            fake_quantize(x, (6, 9, 300), dtype=torch.uint8),
            fake_quantize(x.transpose(0, 2).contiguous(), (5, 9, 1)),
        ]

    x = (torch.randn(6, 9, 300) * torch.rand(6, 9, 1) * 9 + torch.randn(6, 9, 1)).to(dtype)
    x[0, 0] = 0
    check(function, (x,), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_one_scale_for_all_rows(dtype):
    def function(x, layer):
        return layer(fake_quantize(x, x.shape, dtype=dtype)[-1])

    module = Fn(function, layer=quantized(nn.Linear(300, 20), False, 8))
    lowered = check(module, (torch.randn(100, 300),), engines=OURS, **tolerances(torch.float32))
    lowered.assert_ran("linear", "simd", "int8.dynamic")
    assert len(lowered.steps) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_special_values_stay_in_their_rows(dynamic):
    layer, x = quantized(nn.Linear(40, 9), dynamic, 8), torch.randn(6, 40)
    x[0, 39], x[1, 0], x[2], x[3] = torch.nan, torch.inf, 0, x[3] * 1e30
    check(layer, (x,), (x[:4],), dynamic_shapes=ROWS, engines=OURS, rtol=1e-4, atol=1e-5)


def test_threads_do_not_change_the_result():
    x = torch.randn(70, 256)
    exported = export(quantized(nn.Linear(256, 200), True, 4, 32), (x,))
    results = [lower(exported, threads=n, engines=OURS)(x)[0] for n in (1, 3)]
    assert torch.equal(*results)
