"""grid_sample, deformable convolution and attention, and resizing, against eager."""

import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torchvision.ops import deform_conv2d

import lanewise
from helpers import Fn, check, export, kernels, lower

PADDINGS = ("zeros", "border", "reflection")
CLOSE = {"rtol": 1e-5, "atol": 2e-5}
SIDES = {2: Dim.AUTO, 3: Dim.AUTO}


def on_each_engine(op, function, *calls, dynamic_shapes=None, **close):
    exported = export(function, calls[0], dynamic_shapes)
    for engine in ("simd", "fallback"):
        ran = lower(exported, engines="simd,fallback" if engine == "simd" else engine)
        ran.assert_ran(op, engine)
        for inputs in calls:
            assert_close(ran(*inputs), tree_leaves(function(*inputs)), equal_nan=True, **close)


def grid_of(*shape, reach=2.6):
    return (torch.rand(shape) * 2 - 1) * reach


def every_sampling(x, grid):
    modes = ("nearest", "bilinear", "bicubic")[: 7 - x.dim()]
    options = itertools.product(modes, PADDINGS, (False, True))
    return [F.grid_sample(x, grid, *chosen) for chosen in options]


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sample_at_any_size(rank):
    def call(channels, sides, points):
        return torch.randn(2, channels, *sides[:rank]), grid_of(2, *points[:rank], rank)

    on_each_engine("grid_sample", every_sampling, call(19, (5, 7, 4), (9, 11, 2)), **CLOSE)
    on_each_engine("grid_sample", every_sampling, call(3, (1, 2, 1), (1, 70, 3)), **CLOSE)
    shapes = [dict.fromkeys(range(1, rank + last), Dim.AUTO) for last in (2, 1)]
    calls = call(5, (6, 7, 4), (9, 11, 8)), call(16, (6, 2, 3), (2, 2, 2))
    sample = partial(F.grid_sample, align_corners=False)
    on_each_engine("grid_sample", sample, *calls, dynamic_shapes=shapes, **CLOSE)


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sample_of_special_values(rank):
    x, grid = torch.randn(1, 2, *[5] * rank), grid_of(1, *[4] * rank, rank)
    grid.view(-1)[:12:3] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1000.3])
    x[0, 0].view(-1)[0] = torch.inf  # which no tap outside the image may read
    on_each_engine("grid_sample", every_sampling, (x, grid), rtol=1e-5, atol=1e-3)


def test_bicubic_reflection_where_fp32_counts_only_whole_pixels():
    x, grid = torch.randn(1, 2, 4, 4), grid_of(1, 8, 8, 2)
    grid[..., 0] = torch.randint(2**22, 2**24, (1, 8, 8))
    sample = partial(F.grid_sample, mode="bicubic", padding_mode="reflection", align_corners=False)
    on_each_engine("grid_sample", sample, (x, grid), **CLOSE)


@pytest.mark.parametrize("rank", [2, 3])
def test_nearest_sample_breaks_ties_as_eager(rank):
    def sample(x, grid):
        return [F.grid_sample(x, grid, "nearest", "border", corners) for corners in (False, True)]

    def call(width):
        edges = torch.cat([torch.arange(2 * n) / n - 1 for n in (width, width - 1)])
        edges = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)])
        grid = F.pad(edges[:, None], [0, rank - 1]).view(*[1] * rank, -1, rank)
        return torch.arange(float(width)).view(*[1] * (rank + 1), -1), grid

    shapes = {rank + 1: Dim.AUTO}, {rank: Dim.AUTO}
    calls = map(call, (7, 10, 23, 100, 333))
    on_each_engine("grid_sample", sample, *calls, dynamic_shapes=shapes, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_grid_sample_rounds_only_its_result(dtype):
    x, grid = torch.randn(1, 19, 40, 9).to(dtype), grid_of(1, 5, 6, 2).to(dtype)
    want = [y.to(dtype) for y in every_sampling(x.double(), grid.double())]
    assert_close(
        lower(export(every_sampling, (x, grid)))(x, grid),
        want,
        **({} if dtype == torch.float64 else {"rtol": 2**-7, "atol": 1e-4}),
    )


def deformed(stride, padding, dilation, x, offsets, mask, weight, bias):
    return deform_conv2d(x, offsets, weight, bias, stride, padding, dilation, mask)


@pytest.mark.parametrize(
    ("groups", "offset_groups", "has_mask"),
    [(1, 1, True), (2, 3, True), (4, 2, False), (1, 4, True)],
)
def test_deformable_convolution(groups, offset_groups, has_mask):
    geometry = (2, 1), (1, 2), (1, 2)
    weight = torch.nn.Parameter(torch.randn(8, 12 // groups, 3, 2) / 4)
    bias = torch.nn.Parameter(torch.randn(8)) if has_mask else None

    def forward(x, offsets, mask, weight, bias):
        return deformed(*geometry, x, offsets, mask if has_mask else None, weight, bias)

    def call(batch, *sides):
        x = torch.randn(batch, 12, *sides)
        result = F.conv2d(x, weight, None, *geometry, groups).shape[2:]
        offsets = torch.randn(batch, 12 * offset_groups, *result) * 3
        offsets[0, 0, 0, 0] = torch.inf
        return x, offsets, torch.rand(batch, 6 * offset_groups, *result)

    shapes = [{0: Dim.AUTO, **SIDES}] * 3 if groups == 2 else None
    module = Fn(forward, weight=weight, bias=bias)
    calls = call(2, 9, 7), call(3, 6, 12) if shapes else call(2, 9, 7)
    ran = check(module, *calls, dynamic_shapes=shapes, **CLOSE)
    ran.assert_ran("grid_sample", "simd", "weighted" * has_mask)
    ran.assert_ran("conv", None if groups > 1 else "simd")


def test_deformable_convolution_refuses_offsets_of_another_size():
    def forward(x, offsets, weight):
        return deform_conv2d(x, offsets, weight)

    inputs = torch.randn(1, 2, 6, 6), torch.randn(1, 18, 4, 4), torch.randn(3, 2, 3, 3)
    ran = check(forward, inputs, dynamic_shapes=(SIDES, None, None), **CLOSE)
    with pytest.raises(lanewise.Error, match="the offsets must have the result's height and width"):
        ran(torch.randn(1, 2, 7, 6), *inputs[1:])


def deformable_attention(stacks, first, second, grids, weights):
    parts = [
        F.grid_sample(x, grids[:, :, level], align_corners=False)
        for level, x in enumerate((first, second))
    ]
    joined = torch.stack(parts, -2).flatten(-2) if stacks else torch.cat(parts, -1)
    return (joined * weights).sum(-1)


@pytest.mark.parametrize("stacks", [True, False])
def test_deformable_attention_stores_no_samples(stacks):
    images = torch.randn(4, 20, 6, 7), torch.randn(4, 20, 3, 4)
    calls = [(*images, grid_of(4, n, 2, 3, 2, reach=1.2), torch.rand(4, 1, n, 6)) for n in (9, 50)]
    shapes = None, None, {1: Dim.AUTO}, {2: Dim.AUTO}
    ran = check(partial(deformable_attention, stacks), *calls, dynamic_shapes=shapes, **CLOSE)
    ran.assert_ran("grid_sample", "simd", "weighted_sum")


def every_resizing(modes, x, **size):
    options = itertools.product(modes, (False, True), (False, True))
    return [F.interpolate(x, mode=m, align_corners=c, antialias=a, **size) for m, c, a in options]


@pytest.mark.parametrize("channels", [3, 6])
def test_uint8_is_resized_bit_for_bit(channels):
    def resize(x, like):
        size = like.shape
        nearest = [F.interpolate(x, size, mode=mode) for mode in ("nearest", "nearest-exact")]
        return every_resizing(("bilinear", "bicubic"), x, size=size) + nearest

    draw = random.Random(channels)
    sizes = [(20, 30, 11, 50), (7, 9, 7, 96), (150, 5, 3, 5), (2, 2, 48, 2)]
    sizes += [[draw.randint(2, 50) for _ in range(4)] for _ in range(4)]
    calls = []
    for index, (height, width, *size) in enumerate(sizes):
        x = torch.randint(256, (2, channels, height, width), dtype=torch.uint8)
        layout = torch.channels_last if index % 2 else torch.contiguous_format
        calls.append((x.contiguous(memory_format=layout), torch.empty(size)))
    shapes = SIDES, {0: Dim.AUTO, 1: Dim.AUTO}
    on_each_engine("resample", resize, *calls, dynamic_shapes=shapes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_any_scale_factor_at_any_size(dtype):
    def resize(x):
        factors = (1.01, 0.37, (2**0.5, 1 / 3))
        modes = ("bicubic", True), ("bilinear", False), ("bicubic", False)
        return [
            F.interpolate(x, scale_factor=factor, mode=mode, antialias=antialias)
            for factor, (mode, antialias) in zip(factors, modes, strict=True)
        ]

    sizes = (20, 30), (33, 110), (101, 9)
    calls = [((torch.rand(1, 3, *size) * 255).to(dtype),) for size in sizes]
    close = {"rtol": 0, "atol": 5e-3 * dtype.is_floating_point}
    on_each_engine("resample", resize, *calls, dynamic_shapes=[SIDES], **close)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_antialiasing_of_wide_and_strided_images(layout):
    def resize(x):
        views = x, x[:, 1:18], x[:, :2, ::2, ::3]
        return [F.interpolate(v, (5, 9), mode="bicubic", antialias=True) for v in views]

    x = torch.randn(2, 21, 40, 19).contiguous(memory_format=layout)
    check(resize, (x,), **CLOSE).assert_ran("resample", "simd", "separable")


def vision(x, image, grid, offsets, weight):
    return (
        F.grid_sample(x[:, None], grid, padding_mode="border", align_corners=True),
        deform_conv2d(x, offsets, weight, padding=1),
        F.interpolate(image, scale_factor=0.6, mode="bicubic", antialias=True),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2),
    )


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize("route", ["compile", "executorch", "dynamo"])
def test_every_route(route):
    image = torch.randint(256, (1, 3, 20, 30), dtype=torch.uint8)
    inputs = torch.randn(1, 4, 6, 7), image, grid_of(1, 2, 3, 4, 3), torch.randn(1, 18, 6, 7)
    module = Fn(vision, weight=torch.nn.Parameter(torch.randn(5, 4, 3, 3), requires_grad=False))
    if route != "dynamo":
        check(module, inputs, route=route, **CLOSE)
        return
    run = torch.compile(module, backend="lanewise", fullgraph=True)
    assert_close(run(*inputs), module(*inputs), **CLOSE)
    ran = {(op, engine) for op, engine, _ in kernels(run)}
    assert {(op, "simd") for op in ("grid_sample.linear", "resample.linear", "conv")} <= ran
