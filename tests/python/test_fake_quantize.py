"""Simulated quantization, and views of one type as another, which must all be exact."""

import math

import pytest
import torch
from torch.ao import quantization

from helpers import check, check_compiled

EXACT = {"rtol": 0, "atol": 0}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def samples(dtype=torch.float32):
    special = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -0.0, 1e10])
    ties = (torch.arange(-300, 300) + 0.5) * 0.03
    return torch.cat([special, ties, torch.randn(600) * 3]).to(dtype).repeat(3, 1)


def simulated(x, scales, zeros):
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -128, 127),
        torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[1], 0, 255),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
        torch.fake_quantize_per_channel_affine(x[:, 6:], scales, zeros + 0.3, 0, -128, 127),
        torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], zeros[:1] + 0.7, -8, 7),
        torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros + 0.7, 0, -8, 7),
    )


def parameters():
    return torch.tensor([0.03, 0.06, 0.7]), torch.tensor([0, 5, -2], dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("engines", [None, "xnnpack,fallback"])
def test_each_form_is_exact(dtype, engines):
    check(simulated, (samples(dtype), *parameters()), engines=engines, **EXACT)


def test_other_routes():
    check(simulated, (samples(), *parameters()), route="executorch", **EXACT)
    check_compiled(simulated, (samples(), *parameters()), **EXACT)


@pytest.mark.parametrize("observes", [True, False])
@pytest.mark.parametrize(
    "config",
    [
        quantization.default_fused_act_fake_quant,
        quantization.default_fused_wt_fake_quant,
        quantization.default_fused_per_channel_wt_fake_quant,
    ],
    ids=["activations", "weights", "channels"],
)
def test_the_fused_observer(config, observes):
    module, spread = config(), torch.tensor([1, 1e-4, 30, 0])[:, None]
    module(torch.randn(4, 50) * spread)
    module.enable_observer(observes)
    calls = [(torch.randn(4, 50) * spread * gain,) for gain in (1, 9, 0.1)]
    check(module, *calls, route="executorch" if observes else "compile", **EXACT)


def test_the_fused_observer_chooses_as_eager_does():
    def choose(x, least, most, scale, zero):
        on = torch.ones(1, dtype=torch.int64)
        helper = torch.ops.aten._fused_moving_avg_obs_fq_helper_functional
        forms = [
            (0, 255, False),
            (-128, 127, True),
            (0, 255, True),
            (-127, 127, True),
            (0, 15, False),
        ]
        return [
            helper(x, on, on, least, most, scale, zero, 0.01, low, high, 0, True, symmetric)
            for low, high, symmetric in forms
        ]

    x = torch.randn(400, 3) * 10 ** torch.linspace(-6, 3, 400)[:, None]
    x[::4, 1:] = -x[::4, :1]  # a range about zero puts the zero point on a tie
    x[1] = 0
    unseen = torch.full([400], math.inf)
    check(choose, (x, unseen, -unseen, torch.ones(400), torch.zeros(400).int()), **EXACT)


def reinterpreted(x):
    halves, octets = x.view(torch.int16), x[1:, 2:6].view(torch.uint8)
    return halves + 1, octets // 2, (halves * 3).view(torch.int64), x.view(torch.complex64).imag + 1


@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_views_between_sizes(route):
    shapes = [{0: torch.export.Dim.DYNAMIC(max=8)}]
    calls = (torch.randn(4, 8),), (torch.randn(7, 8),)
    check(reinterpreted, *calls, route=route, dynamic_shapes=shapes, **EXACT)


def test_torch_compile_takes_views_between_sizes():
    check_compiled(reinterpreted, (torch.randn(4, 8),), **EXACT)
