"""PT2E's quantized models and its quantized_decomposed operators, against eager PyTorch."""

import executorch.exir.passes._quant_patterns_and_replacements  # noqa: F401 (defines embeddings)
import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lanewise
from helpers import Fn, check, export, lower

ops = torch.ops.quantized_decomposed
INT8 = (-128, 127, torch.int8)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.pointwise = nn.Conv2d(8, 8, 1)
        self.gate = nn.Conv2d(8, 8, 1)
        self.linear = nn.Linear(16, 200)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x), 2)
        y = torch.relu(x + self.pointwise(self.depthwise(x)))
        y = torch.cat([y, y * self.gate(x)], 1)
        return self.linear(nn.functional.adaptive_avg_pool2d(y, 1).flatten(1))


def quantized(model, x, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    observed = prepare_pt2e(torch.export.export(model.eval(), (x,)).module(), quantizer)
    observed(x)
    converted = convert_pt2e(observed)
    return torch.export.export(converted, (x,)), converted(x).detach()


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model, x = Network(), torch.randn(4, 3, 12, 12)
    return x, *quantized(model, x, is_per_channel=True), model(x).detach()


@pytest.mark.parametrize(
    ("route", "engines"), [("executorch", None), ("compile", "xnnpack,fallback"), ("compile", None)]
)
def test_a_static_network_stays_in_int8(network, route, engines):
    x, exported, eager, exact = network
    lowered = lower(exported, route, engines=engines)
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    assert (lowered(x)[0] - exact).norm() <= 1.15 * (eager - exact).norm()
    working = [n for n in lowered.nodes if n.engine != "view" and n.op != "concat"]
    assert [n for n in working if "int8" not in n.kernel and "qs8" not in n.kernel] == []
    alone = [n for n in working if n.kernel.startswith(("quantize", "dequantize"))]
    assert [n.op for n in alone] == ["quantize", "dequantize"]


def _rounded(x, scale, zero):
    codes = ops.quantize_per_tensor(x, scale, zero, *INT8)
    return ops.dequantize_per_tensor(codes, scale, zero, *INT8)


@pytest.mark.parametrize(("last_scale", "steps"), [(0.5, 3), (0.25, 4)])
def test_a_clamp_between_equal_roundings_joins_its_layer(last_scale, steps):
    codes = torch.randint(-3, 4, (32, 32, 3, 3), dtype=torch.int8)

    def layer(x):
        weight = ops.dequantize_per_tensor(codes, 0.125, 0, *INT8)
        y = nn.functional.conv2d(_rounded(x, 0.25, 3), weight, padding=1)
        return _rounded(_rounded(y, 0.5, -20).clamp(-1.2, 6.1), last_scale, -20)

    x = torch.randn(1, 32, 24, 24)
    lowered = lower(export(layer, (x,)), "compile")
    working = [n for n in lowered.nodes if n.engine != "view" and not n.fused]
    assert len(working) == steps
    if working[1].kernel.endswith(("avx2", "vnni")):
        assert ".winograd." in working[1].kernel
    if working[1].engine == "simd":  # XNNPACK's own requantization may break a tie either way
        torch.testing.assert_close(lowered(x)[0], layer(x), rtol=0, atol=0)


def test_a_shallow_expansion_joins_its_depthwise_layer_with_vnni():
    block = nn.Sequential(
        nn.Conv2d(16, 32, 1), nn.ReLU6(), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 16, 1)
    )
    exported, _ = quantized(block, torch.randn(1, 16, 8, 8), is_per_channel=True)
    for target, ours in ("zen4", 1), ("zen3", 2):
        assert str(lanewise.explain(exported, target, nodes=True)).count("conv.int8.static") == ours


def test_a_dynamic_linear_matches_eager():
    x = torch.randn(5, 40)
    exported, eager = quantized(nn.Linear(40, 24), x, is_per_channel=True, is_dynamic=True)
    torch.testing.assert_close(lower(exported)(x)[0], eager)


def _round_trips(x, scales, zeros, groups):
    def per_tensor(choose):
        scale, zero = choose(x, -128, 127, 2**-12, torch.int8)
        codes = ops.quantize_per_tensor.tensor(x, scale, zero, *INT8)
        return scale, zero, codes, ops.dequantize_per_tensor.tensor(codes, scale, zero, *INT8)

    def per_token(choose):
        scale, zero = choose(x, torch.int8)
        codes = ops.quantize_per_token(x, scale, zero, *INT8)
        return codes, ops.dequantize_per_token(codes, scale, zero, *INT8, torch.float32)

    unsigned = ops.quantize_per_tensor(x.half(), 0.02, 100, 0, 255, torch.uint8)
    channels = ops.quantize_per_channel(x, scales, zeros, 0, *INT8)
    grouped = ops.quantize_per_channel_group(x, groups, groups.int(), -8, 7, torch.int8, 4)
    return (
        per_tensor(ops.choose_qparams.tensor),
        per_tensor(ops.choose_qparams_symmetric.tensor),
        per_token(ops.choose_qparams_per_token),
        per_token(ops.choose_qparams_per_token_asymmetric),
        ops.dequantize_per_tensor(unsigned, 0.02, 100, 0, 255, torch.uint8),
        ops.dequantize_per_channel(channels, scales, zeros, 0, *INT8),
        ops.dequantize_per_channel_group(grouped, groups, groups, *INT8, 4, torch.float32),
    )


def test_quantized_decomposed_operators():
    scales, zeros, groups = torch.rand(3) / 20, torch.tensor([-5, 0, 9]), torch.rand(3, 2) + 0.1
    check(Fn(_round_trips, scales=scales, zeros=zeros, groups=groups), (torch.randn(3, 8),))


@pytest.mark.parametrize("route", ["compile", "edge"])
def test_packed_embeddings(route):
    def embed(indices, table, signed, scales, zeros):
        return (
            ops.embedding_byte(signed, scales, zeros, -128, 127, indices),
            ops.embedding_4bit.dtype(table, scales, None, -8, 7, indices, dtype=torch.float16),
            ops.embedding_2bit(table, scales, None, -2, 1, indices),
        )

    table = torch.randint(0, 256, (10, 16), dtype=torch.uint8)
    zeros = torch.randint(-3, 3, (10, 2)).float()
    module = Fn(
        embed, table=table, signed=table.to(torch.int8), scales=torch.rand(10, 2), zeros=zeros
    )
    check(module, (torch.tensor([[9, 0, 4]]),), route=route)


def test_a_scale_of_the_wrong_shape_is_named():
    def dequantize(codes, scales):
        return ops.dequantize_per_channel(codes, scales, None, 0, *INT8)

    exported = export(dequantize, (torch.zeros(3, 8, dtype=torch.int8), torch.ones(2)))
    with pytest.raises(
        RuntimeError, match=r"has 3 blocks, but its scale or zero point is f32\[2\]"
    ):
        lower(exported)
