"""Ops on tensors that outgrow the first-level cache, which go in blocks and are swept both ways."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import lanewise
from helpers import Fn, export


def compiled(function, inputs):
    return lanewise.compile(export(Fn(function), inputs), engines="simd,fallback", threads=2)


def exactly(function, *inputs):
    run = compiled(function, inputs)
    for got in [run(*inputs) for _ in range(2)]:
        assert_close(got, function(*inputs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [37, 3001])
def test_a_repeated_operand(dtype, width):
    def function(x, column, one):
        return x * column, column - x, x + one, torch.where(x > column, column, x / column)

    x, column = torch.randn(200000 // width, width), torch.randn(200000 // width, 1)
    column[:3, 0] = torch.tensor([torch.nan, torch.inf, 0])
    inputs = x.to(dtype), column.to(dtype), torch.randn(1).to(dtype)
    exactly(function, *inputs)
    exactly(lambda x, column, one: (column - x * column) * one, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 77, 9001])
def test_a_lone_node_steps_through_rows(dtype, width):
    x, row, column = (
        torch.randn(shape).to(dtype)
        for shape in ((3, 200000 // width, width + 5), (width,), (200000 // width, 1))
    )
    exactly(lambda x, row: row - x[..., 5:], x, row)
    exactly(lambda x, row: x[..., :width].copysign(row), x, row)
    exactly(lambda row, column: column * row, row, column)


def test_every_shift_of_a_byte():
    values = torch.arange(256, dtype=torch.uint8)
    exactly(torch.bitwise_right_shift, values.repeat(256), values.repeat_interleave(256))


def test_copies_of_short_rows():
    def function(x):
        return F.pad(x, [2, 1, 1, 2], "reflect"), x.transpose(0, 1).contiguous()

    exactly(function, torch.randn(33, 70, 67))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64])
def test_places_along_rows(dtype):
    def function(x, places, values):
        return x.gather(1, places), x.scatter(1, places, values), x[:, places[0] - 50]

    x, values = (torch.randint(99, (300, width)).to(dtype) for width in (211, 83))
    places = torch.rand(300, 211).argsort()[:, :83].contiguous()
    exactly(function, x, places, values)
    run = compiled(function, (x, places, values))
    places[299, 13] = 211
    with pytest.raises(lanewise.Error, match="index 211 is out of range"):
        run(x, places, values)


@pytest.mark.parametrize("width", [3, 37, 3001])
def test_sums_of_squares(width):
    def function(x, y):
        return x.square().sum(1), (x - y).square().mean(1), y.expand_as(x).square().sum(1)

    inputs = torch.randn(400000 // width, width), torch.randn(400000 // width, 1)
    got = compiled(function, inputs)(*inputs)
    assert_close(got, function(*(x.double() for x in inputs)), rtol=2e-6, atol=0, check_dtype=False)
    apart = lanewise.compile(export(Fn(function), inputs), engines="simd,fallback", fusion=False)
    assert_close(got[:2], apart(*inputs)[:2], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_stem_writes_the_callers_layout(dtype, layout):
    weight, bias = (torch.randint(-1, 2, shape).to(dtype) for shape in ((40, 3, 5, 5), (40,)))

    def function(x):
        return F.conv2d(x, weight, bias, stride=2, padding=2).relu()

    for shape in (2, 3, 37, 41), (1, 3, 5, 300):
        exactly(function, torch.randint(-2, 3, shape).to(dtype, memory_format=layout))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_thin_edges(dtype):
    def function(*images):
        sides = [3, 0], [0, 1], [2, 8]
        modes = ("reflect",), ("replicate",), ("constant", 7)
        return [F.pad(x, side, *mode) for x in images for side in sides for mode in modes]

    exactly(function, *(torch.randint(99, (20, 3, width)).to(dtype) for width in (9, 67, 1100)))


def test_elu_overflows_where_eager_does():
    def function(x):
        return torch.ops.aten.elu(x, 0, 1, -1), torch.ops.aten.elu(x, 1e-10, 1, -1)

    exactly(function, torch.tensor([-100, -1e30, -torch.inf, 0, 2]).repeat(9))


def test_the_sign_of_every_bf16():
    x = torch.arange(-32768, 32768 + 37).to(torch.int16).view(torch.bfloat16)
    inputs = x, torch.randn(len(x)).bfloat16()
    got, numbers = compiled(torch.copysign, inputs)(*inputs), ~x.isnan()
    assert torch.equal(got.isnan(), ~numbers)
    assert torch.equal(*(y[numbers].view(torch.int16) for y in (got, torch.copysign(*inputs))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_sorts_whose_keys_tie_in_their_highest_bytes(dtype):
    clusters = torch.randint(-2, 3, (9, 700)) * 2**22 + torch.randint(-600, 600, (9, 700))
    exactly(lambda x: tuple(x.sort(stable=True)), clusters.to(dtype))


def test_the_largest_of_a_long_line_may_be_anywhere():
    x = torch.randn(33, 5000)
    x[range(32), range(4000, 4032)], x[32, -1], x[::2, 3001] = 9, 9, torch.nan
    exactly(lambda x: (x.topk(50).values, x.topk(50, largest=False).values), x)
