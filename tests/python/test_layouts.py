"""Kernels that take a tensor as it lies, where the graph would transpose or upcast it first."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

from helpers import check, export, lower

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
OURS = {"engines": "simd,fallback", "threads": 3}


def sprinkled(x, *values):
    for value in values:
        x.view(-1)[torch.randint(x.numel(), (3,))] = value
    return x


def against_float64(function, *calls, dynamic_shapes=None, **close):
    ran = lower(export(function, calls[0], dynamic_shapes), **OURS)
    for inputs in calls:
        wanted = function(*(x.double() for x in inputs))
        for got, want in zip(ran(*inputs), wanted, strict=True):
            assert_close(got, want.to(got.dtype), equal_nan=True, **close)
    return ran


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_down_columns(dtype):
    shapes = (3, 70, 5, 27), (2, 33, 2, 2), (2, 5, 64, 66)
    calls = [(sprinkled(torch.randn(s) * 5, torch.nan, torch.inf, -torch.inf),) for s in shapes]
    ran = against_float64(
        lambda x: [x.softmax(1), x.log_softmax(1), x.softmax(0)],
        *[(x.to(dtype),) for (x,) in calls],
        dynamic_shapes=({0: Dim("n", max=9), 1: Dim("c", max=99), 2: Dim.AUTO, 3: Dim.AUTO},),
    )
    ran.assert_ran("softmax", "simd", ".columns.")


@pytest.mark.parametrize("dtype", FLOATS)
def test_pools_and_nearest_run_on_planes(dtype):
    def pools(x):
        return [
            F.max_pool2d(x, 2),
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x, (2, 5), 1, (0, 2), (1, 3)),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.avg_pool2d(x, 4, 1, 2),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=(2.5, 0.5), mode="nearest-exact"),
        ]

    def fixed_pools(x):
        return [
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, ceil_mode=True, divisor_override=5),
            F.max_pool1d(x[0], 2),
            F.max_pool3d(x[None], 2),
            F.interpolate(x[None], scale_factor=2),
        ]

    shapes = [(2, 3, 7, width) for width in (130, 64, 35, 34, 19, 3001)]
    calls = [(sprinkled(torch.randn(s), torch.nan, -torch.inf).to(dtype),) for s in shapes]
    varying = against_float64(pools, *calls, dynamic_shapes=({3: Dim.DYNAMIC},))
    for ran in (varying, against_float64(fixed_pools, calls[0])):
        ran.assert_ran("pool", "simd", ".planes.")
        ran.assert_ran("resample", "simd", ".planes.")


def test_depthwise_convolutions_run_on_planes():
    square, tall, line, bias = (torch.randn(3, *s) for s in ((1, 3, 3), (1, 5, 2), (1, 4), ()))

    def convolutions(x):
        return [
            F.conv2d(x, square.to(x), bias.to(x), padding=1, groups=3),
            F.conv2d(x, tall.to(x), None, padding=(9, 0), dilation=(2, 3), groups=3),
            F.conv1d(x[:, :, 0], line.to(x), bias.to(x), padding=3, groups=3),
        ]

    shapes = (2, 3, 70, 130), (2, 3, 2, 5), (2, 3, 7, 64), (2, 3, 9, 5000)
    calls = [(sprinkled(torch.randn(s), torch.nan, -torch.inf),) for s in shapes]
    sides = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    ran = against_float64(convolutions, *calls, dynamic_shapes=sides)
    ran.assert_ran("conv", "simd", ".planes.")


def test_taps_that_lie_far_apart_take_no_band_of_whole_rows():
    weight = torch.randn(2, 1, 3, 1)
    far = partial(F.conv2d, dilation=(2**14, 1), padding=(2**14, 0), groups=2)
    ran = against_float64(lambda x: [far(x, weight.to(x))], (torch.randn(1, 2, 2, 64),))
    ran.assert_ran("conv", "simd", ".staged.")


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sample_runs_on_planes(rank):
    modes, paddings = ("nearest", "bilinear"), ("zeros", "reflection")

    def sample(x, grid):
        return [
            F.grid_sample(x, grid, *chosen, False) for chosen in itertools.product(modes, paddings)
        ]

    inputs = torch.randn(2, 3, *[9] * rank), torch.randn(2, *[37] * rank, rank)
    check(sample, inputs, rtol=1e-5, atol=2e-5, **OURS).assert_ran(
        "grid_sample", "simd", ".planes."
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scans_of_lines_side_by_side(dtype):
    x = (torch.randn(3, 7, 40) * 2).round().to(dtype)
    x = sprinkled(x, torch.nan) if x.is_floating_point() else x
    check(lambda x: [x.cumsum(2), x.cumprod(2), x.cummax(2), x[:, 1:].cummin(2)], (x,), **OURS)
    check(lambda x: [x.cummax(1), x.mT.cummin(0), x.flatten().cummax(0)], (x,), **OURS)


@pytest.mark.parametrize(("n", "sides"), [(8, 1), (9, 23), (37, 7)])
def test_solves_of_several_panels(n, sides):
    def solves(a, b):
        near = a / n + torch.eye(n, dtype=a.dtype)
        triangular = [torch.linalg.solve_triangular(near, b, upper=u) for u in (False, True)]
        return [torch.linalg.solve(a, b), torch.linalg.det(a), *triangular]

    against_float64(solves, (torch.randn(3, n, n), torch.randn(3, n, sides)))


def test_pool_positions_of_many_channels():
    x = sprinkled(torch.randn(2, 83, 6, 7).round(), torch.nan, -torch.inf)
    pool = partial(F.max_pool2d, kernel_size=3, stride=2, padding=1, return_indices=True)
    check(pool, (x,), **OURS).assert_ran("pool", "simd")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300, 5), 1), ((9, 300), 1), ((9, 300), 0), ((2, 4001, 21), 1), ((70001,), 0)],
)
def test_mean_and_variance_share_a_step(dtype, shape, axis):
    def moments(x):
        return torch.var_mean(x if x.dtype == torch.float64 else x.float(), axis)

    x = torch.randn(shape)
    calls = (
        (x.to(dtype),),
        ((x + 500).to(dtype),),
        (sprinkled(x.clone(), torch.inf).abs().to(dtype),),
    )
    ran = lower(export(moments, calls[0]), **OURS)
    for (x,) in calls:
        wanted = [x.double().var(axis).float(), x.double().mean(axis).float()]
        assert_close(ran(x), wanted, equal_nan=True)
    assert [".moments." in step.kernel for step in ran.steps] == [True]


@pytest.mark.parametrize("shape", [(2, 4001, 21), (2, 70001, 1)])
def test_pieces_of_a_long_axis_join_up(shape):
    def reductions(x):
        return [
            f(x, 1) for f in (torch.sum, torch.amin, torch.argmax, torch.argmin, torch.logsumexp)
        ]

    zeros = torch.zeros(shape)
    zeros[:, : shape[1] // 2] = -0.0
    calls = torch.randn(shape).round(), sprinkled(torch.rand(shape), torch.nan), zeros, -zeros
    against_float64(reductions, *[(x,) for x in calls]).assert_ran("reduce", "simd")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_group_norm_stores_no_upcast_image(dtype, layout):
    x = (torch.randn(2, 24, 60, 50) + 20).to(dtype, memory_format=layout)
    ran = against_float64(
        lambda x, w, b: [F.group_norm(x, 4, w, b)],
        (x, *torch.randn(2, 24).to(dtype).unbind()),
        rtol=torch.finfo(dtype).eps,
        atol=2e-5,
    )
    name = "bf16" if dtype == torch.bfloat16 else "f16"
    assert any(f"reduce.{name}.moments" in step.kernel for step in ran.steps)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 2, 1), (19, 38, 45), (9, 1030, 70), (5, 7, 33)])
def test_bf16_products_of_activations_in_any_layout(m, k, n):
    def products(a, b, rows):
        return [a @ b[..., :n], a @ b[..., ::2], a @ rows[:, :k].T, F.linear(a, rows[:, 1:] + 1)]

    shapes = (3, m, k), (3, k, 2 * n), (n, k + 1)
    inputs = tuple(torch.randint(-3, 4, shape).bfloat16() for shape in shapes)
    ran = against_float64(products, inputs, rtol=0, atol=0)
    ran.assert_ran("matmul", "simd")
    layer = partial(F.linear, weight=torch.ones(n, k).bfloat16())
    (packed,) = lower(export(layer, inputs[:1]), **OURS).steps
    if packed.kernel.endswith(".avx512bf16"):
        ran.assert_ran("matmul", "simd", ".avx512bf16")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_thin_edges_are_padded_with_their_rows(dtype):
    def pads(x):
        edges = itertools.product(([2, 3, 1, 2], [0, 8, 0, 0]), ("reflect", "replicate"))
        return [F.pad(x, *chosen) for chosen in edges] + [F.pad(x[:, ::2], [1, 0, 2, 2], value=7)]

    x = torch.randint(100, (2, 17, 70, 41)).to(dtype)
    check(pads, (x,), **OURS).assert_ran("pad", "simd")


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_reads_its_input_in_place(stride):
    def layers(x):
        filters = weights.to(x.dtype)
        return [F.conv2d(x, filters, None, stride, edge, groups=48).relu() for edge in (0, 1, 4)]

    weights = torch.randint(-3, 4, (48, 1, 3, 3)).float()
    calls = [(torch.randint(-9, 9, (2, 48, 6, w)).float(),) for w in (150, 7, 8, 9, 16, 17, 23)]
    ran = lower(export(layers, calls[0], ({3: Dim.DYNAMIC},)), **OURS)
    ran.assert_ran("conv", "simd", ".sliding.")
    for (x,) in calls:
        assert_close(ran(x), [y.float() for y in layers(x.double())], rtol=0, atol=0)
