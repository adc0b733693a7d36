"""The 8-bit floats as values and as weights, and torchao's MX tensors."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.quantization import Float8WeightOnlyConfig, PerGroup, quantize_

import lanewise
from helpers import Fn, check, check_compiled, export, lower

FORMATS = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]
EXACT = {"rtol": 0, "atol": 0}
CODES = torch.arange(256, dtype=torch.uint8)


def types(name):
    return getattr(torch, f"float8_{name}"), getattr(ml_dtypes, f"float8_{name}")


@pytest.mark.parametrize("name", FORMATS)
def test_casts_agree_with_ml_dtypes_and_past_its_range_with_eager(name):
    dtype, oracle = types(name)
    values = torch.from_numpy(CODES.numpy().view(oracle).astype(np.float32))
    steps = values[values.isfinite()].sort().values
    ties = (steps[1:] + steps[:-1]) / 2
    inside = torch.cat([steps, ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1])])
    beyond = torch.tensor([1.01, 1.04, 1.1, 9, math.inf, -math.inf, math.nan]) * steps[-1]
    inputs = CODES.view(dtype), inside, beyond
    casts = export(lambda codes, a, b: (codes.float(), a.to(dtype), b.to(dtype)), inputs)
    decoded, encoded, overflowed = lower(casts)(*inputs)
    torch.testing.assert_close(decoded, values, equal_nan=True, **EXACT)
    assert (
        encoded.view(torch.uint8).tolist() == inside.numpy().astype(oracle).view(np.uint8).tolist()
    )
    assert torch.equal(overflowed.view(torch.uint8), beyond.to(dtype).view(torch.uint8))


@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_a_cache_of_fp8(route):
    def forward(x, position, cache):
        cache[position] = x.to(cache.dtype)
        return cache.T[1:].to(torch.bfloat16)

    module = Fn(forward, cache=nn.Buffer(torch.zeros(4, 6, dtype=torch.float8_e4m3fn)))
    check(module, *[(torch.randn(1, 6), torch.tensor([i])) for i in (2, 0)], route=route, **EXACT)


def test_a_pte_takes_and_gives_fp8():
    x = CODES[:100].view(torch.float8_e4m3fn)
    exported = export(lambda x: (x.float() * 3).to(torch.float8_e5m2), (x,))
    lowered = lower(exported, "executorch")
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    torch.testing.assert_close(lowered(x), [exported.module()(x)], **EXACT)


@pytest.mark.parametrize("options", [{}, {"isa": "avx2"}], ids=str)
@pytest.mark.parametrize("name", FORMATS[:3])
def test_the_kernels_read_every_code(name, options):
    if options and not torch.cpu.get_capabilities().get("avx2"):
        pytest.skip("this CPU has no AVX2")
    codes = torch.zeros(256, 21, dtype=torch.uint8)
    codes[CODES.long(), CODES.long() % 21] = CODES
    buffers = {"codes": nn.Buffer(codes.view(types(name)[0]))}
    module = Fn(lambda x, codes: F.linear(x, codes.float() * 0.75), **buffers)
    calls = [(torch.randint(1, 9, (rows, 21)).float(),) for rows in (9, 1, 2, 4)]
    shapes = [{0: torch.export.Dim("rows", max=9)}]
    lowered = check(module, *calls, dynamic_shapes=shapes, **options, **EXACT)
    lowered.assert_ran("linear", "simd", f"linear.{name.removesuffix('fn')}.")


def weight_only(dtype=torch.float32, **options):
    module = nn.Sequential(nn.Linear(256, 200, dtype=dtype)).requires_grad_(False)
    quantize_(module, Float8WeightOnlyConfig(**options))
    return module, (torch.randn(2, 3, 256, dtype=dtype),)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"weight_dtype": torch.float8_e5m2}),
        (torch.float32, {"granularity": PerGroup(64)}),
    ],
)
def test_weights_keep_eight_bits(dtype, options):
    error = max(2 * torch.finfo(dtype).eps, 1e-5)
    lowered = check(*weight_only(dtype, **options), route="executorch", rtol=error, atol=error)
    lowered.assert_ran("linear", "simd", "e5m2" if "weight_dtype" in options else "e4m3")
    assert len(lowered.steps) == 1
    assert len(lowered.program.buffer) < 1.2 * 256 * 200


def test_torch_compile_runs_them_on_the_same_kernel():
    ((_, _, kernel),) = check_compiled(*weight_only())
    assert kernel.startswith("linear.e4m3")


def test_a_scaled_product():
    def forward(x, weight, scales):
        rows = x.abs().amax(1, keepdim=True) / 448
        codes = (x / rows).to(weight.dtype)
        return torch._scaled_mm(codes, weight.T, rows, scales, out_dtype=torch.float32)

    weight = nn.Buffer(torch.randn(16, 32).to(torch.float8_e4m3fn))
    check(Fn(forward, weight=weight, scales=nn.Buffer(torch.rand(1, 16))), (torch.randn(5, 32),))


def microscaled(elements):
    weight = MXTensor.to_mx(torch.randn(200, 256) / 16, elements, 32)
    parameter = nn.Parameter(weight, requires_grad=False)
    return Fn(lambda x, weight: F.linear(x, weight.dequantize(x.dtype)), weight=parameter)


@pytest.mark.parametrize(
    ("elements", "kernel", "bits"),
    [
        ("fp6_e2m3", "e2m3", 6.25),
        ("fp6_e3m2", "e3m2", 6.25),
        (torch.float4_e2m1fn_x2, "e2m3", 6.25),
        (torch.float8_e4m3fn, "e4m3", 8.25),
    ],
    ids=str,
)
def test_mx_weights_stay_small(elements, kernel, bits):
    lowered = check(microscaled(elements), (torch.randn(3, 256),), route="executorch")
    lowered.assert_ran("linear", "simd", f"linear.{kernel}")
    assert len(lowered.program.buffer) < 256 * 200 * bits / 8 + 3000


def test_torch_compile_takes_mx_weights():
    ((_, _, kernel),) = check_compiled(microscaled("fp6_e2m3"), (torch.randn(3, 256),))
    assert kernel.startswith("linear.e2m3")


@pytest.mark.parametrize("elements", ["fp6_e3m2", torch.float8_e4m3fn], ids=str)
def test_activations_round_to_mx(elements):
    x = torch.randn(4, 64) * 10 ** torch.arange(-2, 2.0)[:, None]
    check(lambda x: MXTensor.to_mx(x, elements, 32).dequantize(x.dtype), (x,), **EXACT)


def test_powers_of_two_are_cast():
    def forward(codes, x):
        return codes.float(), x.to(codes.dtype).view(torch.uint8)

    x = torch.tensor([0, 2.0**-127, 1e-38, 0.7, 0.75, 1.5, -3, 3e38, math.inf, math.nan])
    check(forward, (CODES.view(torch.float8_e8m0fnu), x), **EXACT)


def test_their_codes_are_never_taken_for_numbers():
    with pytest.raises(lanewise.Error, match="computes in float8_e8m0fnu"):
        lower(export(lambda scales: scales == 1, [CODES.view(torch.float8_e8m0fnu)]))
