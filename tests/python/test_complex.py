"""Complex tensors by each route. test_opinfo.py checks their operators one by one."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import lanewise
from helpers import Fn, check, check_compiled, export, lower

ROUTES = ["compile", "executorch"]


def random(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def spectral_layer(x, weights):
    spectrum = torch.fft.rfft2(x)
    mixed = torch.zeros(x.shape[0], 4, *spectrum.shape[2:], dtype=torch.complex64)
    mixed[:, :, :3, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :2], weights)
    return torch.fft.irfft2(mixed, s=x.shape[2:])


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[: x.shape[1], None]).flatten(3).type_as(x)


def rotation():
    return Fn(rotary, turns=nn.Buffer(torch.polar(torch.ones(16, 4), torch.randn(16, 4))))


def assorted(a, b, x):
    mixed = torch.cat([a.conj() * b, (x * 1j).exp(), x]) / (b[:1] + 2) - 0.5j
    picked = mixed[torch.tensor([4, 0])].mT @ a[:2]
    return picked.mT, mixed.sum(0).angle(), torch.where(x > 0, a, 1j) ** 2, a.conj().imag + b.abs()


@pytest.mark.parametrize("route", ROUTES)
def test_parameters_may_be_complex(route):
    module = Fn(spectral_layer, weights=nn.Parameter(random(2, 4, 3, 2)))
    check(module, (torch.randn(2, 2, 8, 7),), route=route)


@pytest.mark.parametrize("route", ROUTES)
def test_a_rotary_table_runs_on_the_rope_kernel(route):
    calls = [(torch.randn(2, length, 3, 8),) for length in (6, 16)]
    lowered = check(rotation(), *calls, route=route, dynamic_shapes=[{1: Dim("n", max=16)}])
    lowered.assert_ran("rope", "simd")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_inputs_and_outputs_may_be_complex(route, dtype):
    inputs = random(3, 5, dtype=dtype), random(3, 5, dtype=dtype), random(3, 5, dtype=dtype).real
    check(assorted, tuple(x.contiguous() for x in inputs), route=route)


def test_torch_compile_takes_complex_tensors():
    check_compiled(assorted, (random(3, 5), random(5, 3).mT.conj(), torch.randn(3, 5)))
    check_compiled(rotation(), (torch.randn(2, 6, 3, 8),))
    module = Fn(spectral_layer, weights=nn.Parameter(random(2, 4, 3, 2)))
    check_compiled(module, (torch.randn(2, 2, 8, 7),))


@pytest.mark.parametrize("route", ROUTES)
def test_a_complex_buffer_keeps_its_state(route):
    def recur(x, state, decay):
        return state.copy_(state * decay + x).real * 2

    module = Fn(recur, state=nn.Buffer(random(4)), decay=nn.Buffer(random(4)))
    check(module, *[(torch.randn(4),) for _ in range(3)], route=route)


def test_views_of_pairs_copy_nothing():
    def forward(x):
        return torch.fft.ifft(torch.fft.fft(torch.view_as_complex(x)).mT[1:, None].flatten(0, 1))

    lowered = check(forward, (torch.randn(6, 5, 2),))
    assert [step.op for step in lowered.steps] == ["fft.complex"] * 2


def test_a_conjugated_or_strided_input_is_read_as_it_is_meant():
    z = random(4, 4)
    check(lambda z: z * (1 + 2j), (z,), (z.conj(),), (z.mT,))
    with pytest.raises(
        lanewise.Error, match=r"is torch\.float32, but the model takes torch\.complex"
    ):
        lower(export(lambda z: z + 1, [z]))(torch.randn(4, 4, 2))


def test_extreme_parts_neither_overflow_nor_vanish():
    values = torch.tensor([0, -0.0, 1e-30, 3e-21, 0.4, -1, 1, 2.5, 4e19, -2e38, math.inf, math.nan])
    z = torch.complex(*torch.meshgrid(values, values, indexing="ij"))
    subnormal = torch.finfo().tiny
    lowered = check(lambda z: (z.abs(), z.angle()), (z,), rtol=3.6e-7, atol=subnormal)
    lowered.assert_ran("binary", "simd")
    finite = z[2:9, 2:9].contiguous()
    check(lambda z: (1 / z, z / z.conj(), z.sqrt()), (finite,), rtol=1e-6, atol=0)


def test_elementary_functions_also_far_from_zero():
    near = torch.sin, torch.cos, torch.sinh, torch.cosh
    anywhere = torch.tan, torch.tanh, torch.log2, torch.log10, torch.rsqrt

    def forward(z, far):
        return [f(z) for f in near + anywhere] + [f(far) for f in anywhere]

    check(forward, (random(40), torch.tensor([200 + 1j, -200 - 2j, 3 + 200j, 1 - 200j])))


@pytest.mark.parametrize("function", [torch.linalg.det, nn.functional.silu])
def test_an_operator_without_a_complex_form_says_so(function):
    with pytest.raises(lanewise.Error, match="no such operator on complex numbers"):
        lower(export(lambda z: function(z), [random(2, 2)]))
