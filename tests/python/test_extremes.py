"""Rewrites and fusions hold for values that are infinite, huge or tiny, or else stay away."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lanewise
from helpers import Fn, check, export, lower

ENGINES = ["xnnpack,simd,fallback", "xnnpack,fallback", "fallback"]
SPECIALS = [math.inf, -math.inf, math.nan, 0.0, 1e30, -1e30, 1e-30, 1.0]


def assert_as_eager(module, *inputs, rtol=1e-5, atol=0.0):
    exported = export(module, inputs)
    with torch.no_grad():
        expected = module(*inputs)
    for engines in ENGINES:
        (actual,) = lower(exported, engines=engines)(*inputs)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("row", "x", "factor"),
    [
        ([2.1, -1.1], [1, 1], math.inf),
        ([0.3, 0.0], [1, 1], -math.inf),
        ([0.3, -0.3], [2.0**40, 2.0**40], 1e30),  # the terms overflow, and their sum does not
        ([1e37, 0.3], [1e-30, 1], 1e3),  # a weight overflows
        ([1e-30, 0.0], [1e30, 1], 1e-20),  # a weight vanishes
        ([1e-35, 0.3], [math.inf, 1], 1e-12),
        ([0.3, 0.7], [math.inf, 1], 0.0),
        ([0.3, 0.7], [1, 1], math.nan),
    ],
)
def test_a_factor_after_a_layer(row, x, factor, shifted):
    def layer(x, weight, factors, shifts):
        y = F.linear(x, weight) * factors
        return y + shifts if shifted else y

    weight, factors = torch.tensor([row] * 32), torch.tensor([1.5, factor] * 16)
    module = Fn(layer, weight=weight, factors=factors, shifts=torch.zeros(32))
    assert_as_eager(module, torch.tensor([x], dtype=torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_batch_norm_with_an_infinite_gain(dtype):
    conv, norm = nn.Conv2d(2, 32, 1, bias=False), nn.BatchNorm2d(32)
    with torch.no_grad():
        conv.weight[:] = torch.tensor([2.1, -1.1]).view(2, 1, 1)
        norm.weight[3], norm.running_mean[3] = math.inf, -1
    module = nn.Sequential(conv, norm).to(dtype)
    assert_as_eager(module, torch.ones(1, 2, 3, 3, dtype=dtype), rtol=2e-3)


def test_a_scaled_count_is_exact():
    def share(mask, weight, factors):
        return F.conv2d(mask, weight) * factors

    module = Fn(share, weight=torch.ones(2, 10, 3, 3), factors=torch.full((2, 1, 1), 1 / 90))
    assert_as_eager(module, (torch.rand(1, 10, 9, 9) < 0.99).float(), rtol=0)


def test_huge_shifts_are_not_merged():
    """Adding and taking away 1.5 * 2**23 rounds to a whole number."""

    def rounded(x, weight, there, back):
        return F.linear(x, weight) + there + back

    magic = torch.full((32,), 1.5 * 2**23)
    module = Fn(rounded, weight=torch.rand(32, 1) * 9, there=magic, back=-magic)
    assert_as_eager(module, torch.ones(1, 1))


@pytest.mark.parametrize("groups", [1, 8])
def test_padding_meets_an_infinite_weight(groups):
    weight = torch.rand(8, 8 // groups, 3, 3)
    weight[1, 0, 0, 0] = math.inf
    module = Fn(lambda x, w: F.conv2d(F.pad(x, (1, 1, 1, 1)), w, groups=groups), weight=weight)
    assert_as_eager(module, torch.rand(1, 8, 5, 5))


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, math.inf), (torch.float16, 1000)])
@pytest.mark.parametrize("after", [False, True])
def test_a_huge_scale_of_int8_codes(dtype, scale, after):
    def layer(x, codes, scales):
        if after:
            return F.linear(x, codes.to(dtype)) * scales
        return F.linear(x, codes.to(dtype) * scales[:, None])

    codes = torch.tensor([[100, -99]] * 32, dtype=torch.int8)
    module = Fn(layer, codes=codes, scales=torch.full((32,), scale, dtype=dtype))
    assert_as_eager(module, torch.ones(1, 2, dtype=dtype))


def test_an_fp16_product_that_fits_only_when_scaled():
    a, b = (torch.randint(50, 99, shape).half() for shape in ((2, 3, 64), (2, 64, 5)))
    x = torch.randn(2, 3, 5).half()
    expected = torch.baddbmm(x.double(), a.double(), b.double(), alpha=1 / 64).half()
    exported = export(lambda x, a, b: torch.baddbmm(x, a, b, alpha=1 / 64), (x, a, b))
    for engines in ENGINES:
        torch.testing.assert_close(lower(exported, engines=engines)(x, a, b), [expected])


def test_fp16_attention_with_scaled_scores_is_fused():
    def attend(q, k, v):
        scores = torch.baddbmm(q.new_zeros(1), q, k.mT, beta=0, alpha=0.125)
        return scores.softmax(-1) @ v

    inputs = tuple(torch.randn(2, 9, 16).half() for _ in range(3))
    check(attend, inputs, rtol=2e-3, atol=2e-3).assert_ran("attention")


@pytest.mark.parametrize(("q_size", "k_size", "scale"), [(1e20, 1e-36, 1e20), (1e-9, 1e37, 1e-31)])
def test_attention_with_an_extreme_scale(q_size, k_size, scale):
    q, k, v = ((torch.rand(1, 2, 9, 8) + 1) * size for size in (q_size, k_size, 1))
    attend = Fn(lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v)
    assert_as_eager(attend, q, k, v)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("fill", [*SPECIALS, -1e9, torch.finfo(torch.float32).min])
def test_attention_with_an_extreme_mask(queries, fill):
    q, k, v = (torch.randn(2, 1, rows, 8) for rows in (queries, 20, 20))
    mask = torch.zeros(2, 1, 1, 20)
    mask[0, ..., 5:] = mask[1] = fill
    attend = Fn(lambda q, k, v, mask: (q @ k.mT / 3 + mask).softmax(-1) @ v)
    assert_as_eager(attend, q, k, v, mask, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        lambda x: x * torch.sigmoid(x),
        lambda x: x * F.hardsigmoid(x),
        lambda x: x * 0,
        lambda x: x - x,
        lambda x: x / x,
        lambda x: x / 3e38,
        lambda x: x * 1e20 * 1e-20,
        lambda x: x.half().float(),
    ],
)
def test_written_out_functions(function):
    assert_as_eager(Fn(function), torch.tensor([*SPECIALS, 3e38, -3e38]), atol=1e-37)


@pytest.mark.parametrize(("mean", "spread"), [(1e4, 1), (0, 1e15), (0, 1e-15), (3, 0)])
def test_a_written_out_norm_far_from_unit_scale(mean, spread):
    def norm(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-30).sqrt()

    x = torch.randn(5, 100) * spread + mean
    x[1, 7], x[2, 99] = math.inf, math.nan
    lowered = lower(export(norm, (x,)))
    lowered.assert_ran("norm")
    expected = norm(x.double()).float()
    torch.testing.assert_close(lowered(x), [expected], rtol=1e-5, atol=1e-5, equal_nan=True)


def test_arm_sums_fp16_in_fp32_unless_asked():
    layers = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ELU(), nn.PReLU(8))
    exported = export(layers.half(), (torch.randn(1, 8, 5, 5).half(),))
    usual, asked = (
        str(lanewise.explain(exported, "neon", nodes=True, **options))
        for options in ({}, {"fp16_accumulation": True})
    )
    assert re.search(r"conv\.f16\.\w+\.neon", usual) and "fallback" not in usual
    assert "with fp16_accumulation" not in usual and "1 step with fp16_accumulation" in asked
