"""Sizes 0 and 1, which torch assumes away while it traces, and sizes that come from floats."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lanewise
from helpers import Fn, check, export, lower, refusal

ANY = ({0: Dim("rows", min=0, max=64)},)


def rows(count):
    return (torch.randn(count, 4),)


SHORT_SLICES = {
    "last two": lambda x: x[-2:].sum(0),
    "first two": lambda x: (x[:2] * 2).exp().sum(0),
    "first": lambda x: x[:1].sum(0),
    "last": lambda x: x[-1:].sum(),
    "after the first": lambda x: x[1:].sum(0),
    "before the last": lambda x: x[:-1].relu().sum(0),
    "differences": lambda x: (x[1:] - x[:-1]).abs().sum(0),
    "both ends": lambda x: (x[:2] + x[-2:]).sum(0),
    "every other": lambda x: x[1::2].sum(0),
    "mean": lambda x: x[-2:].mean(0),
    "count": lambda x: torch.ones_like(x[-2:]).sum(0),
    "joined": lambda x: torch.cat([x, x[-2:]]).sum(0),
    "rotated": lambda x: torch.cat([x[1:], x[:1]]).cumsum(0).sum(0),
    "flattened": lambda x: x[-2:].flatten().cumsum(0).sum(),
    "multiplied": lambda x: x[-2:].T @ x[-2:],
    "normalized": lambda x: x[-2:].softmax(0).square().sum(0),
    "two axes": lambda x: (x @ x.T)[-2:, -2:].sum(),
    "from a size": lambda x: x[x.shape[0] - 2 :].sum(0),
}


@pytest.mark.parametrize("name", SHORT_SLICES)
def test_a_slice_is_cut_short_by_its_axis(name):
    check(SHORT_SLICES[name], *map(rows, (6, 1, 0, 9)), dynamic_shapes=({0: Dim.DYNAMIC},))


def test_a_short_slice_is_right_on_every_route(route):
    check(SHORT_SLICES["joined"], *map(rows, (6, 1, 0, 2)), dynamic_shapes=ANY, route=route)


def test_a_short_slice_may_be_the_result():
    check(lambda x: x[-2:] * 2, *map(rows, (6, 1, 0)), dynamic_shapes=ANY)


@pytest.mark.parametrize(
    ("function", "count", "words"),
    [
        (lambda x: x[-2:].sum(0) / len(x[-2:]), 1, "has the length 2"),
        (lambda x: x[-2:].sum() / x[-2:].numel(), 1, "has the length 2"),
        (lambda x: x[-2:].sum(0) * (1 / len(x[-2:])), 1, "has the length 2"),
        (lambda x: (y := (x @ x.T)[-2:]).sum() / y.numel(), 1, "has the length 2"),
        (lambda x: x[-2:].view(len(x[-2:]), -1).softmax(1).sum(0), 1, "has the length 2"),
        (lambda x: torch.lerp(x[-2:], x[:2], 0.25).sum(0), 1, "has the length 2"),
        (lambda x: x - x[:1], 0, "has the length 1"),
        (lambda x: x.squeeze(0).softmax(0).reshape(-1), 1, "keeps axis 0"),
        (lambda x: x.squeeze(), 1, "keeps axis 0"),
        (lambda x: x.T.squeeze(1).sum(-1), 1, "keeps axis 1"),
        (lambda x: x.unfold(0, 2, 1), 1, "has room for a window"),
    ],
)
def test_what_the_trace_cannot_express_is_refused(function, count, words):
    lowered = check(function, rows(6), rows(2), dynamic_shapes=ANY)
    with pytest.raises(lanewise.Error, match=f"export assumed that .* {words}.* export again"):
        lowered(*rows(count))


def test_a_squeeze_that_makes_no_difference_is_answered():
    layer = nn.Linear(4, 3)
    module = Fn(lambda x, layer: layer(x.squeeze()).relu().view(-1, 3), layer=layer)
    check(module, *map(rows, (6, 1, 0)), dynamic_shapes=ANY)


def test_a_host_is_not_handed_a_shorter_result_than_it_planned(capfd):
    lowered = check(lambda x: x[-2:] * 2, rows(6), dynamic_shapes=ANY, route="executorch")
    with refusal("executorch", "has the length 2", capfd):
        lowered(*rows(1))


ALWAYS_RIGHT = {
    "roll": lambda x: x.roll(1, 0),
    "flip": lambda x: x.flip(0),
    "diagonal": lambda x: x.diagonal().sum(),
    "mean": lambda x: x.mean(0),
    "eye": lambda x: torch.eye(x.shape[0]),
    "least": lambda x: torch.ones(torch.sym_min(x.shape[0], 2)).sum(),
    "attention": lambda x: (x @ x.T).softmax(-1) @ x,
    "attention to no keys": lambda x: (torch.ones(3, 4) @ x.T).softmax(-1) @ x,
    "attention in a batch": lambda x: (x[..., None] @ x[:, None]).softmax(-1) @ x[..., None],
    "causal convolution": lambda x: F.conv1d(F.pad(x.T[None], (3, 0)), torch.ones(2, 4, 3)),
    "cdist": lambda x: torch.cdist(x, x),
}


@pytest.mark.parametrize("name", ALWAYS_RIGHT)
def test_other_operators_are_right_at_every_size(name):
    shapes = ({0: Dim.DYNAMIC},)
    check(ALWAYS_RIGHT[name], *map(rows, (6, 1, 0)), dynamic_shapes=shapes, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("length", [Dim("length", min=1, max=64), Dim("length"), Dim.AUTO])
def test_written_attention_is_fused_at_any_dynamic_length(length):
    def attend(q):
        return (q @ q.transpose(-1, -2) * 0.25).softmax(-1) @ q

    calls = [(torch.randn(2, 3, n, 16),) for n in (9, 1, 40)]
    check(attend, *calls, dynamic_shapes=({2: length},), atol=1e-5, rtol=1e-5).assert_ran(
        "attention"
    )


def test_a_declared_least_size_is_enforced(route, capfd):
    shapes = ({0: Dim("rows", min=2, max=64)},)
    lowered = check(
        lambda x: x * 2 if x.shape[0] > 1 else x * 3,
        rows(6),
        rows(2),
        dynamic_shapes=shapes,
        route=route,
    )
    with refusal(route, "must be from 2 to 64; to run this size, export", capfd):
        lowered(*rows(1))


@pytest.mark.parametrize("strict", [False, True])
def test_the_range_of_a_derived_dimension_is_enforced(strict):
    half = Dim("half", min=2, max=8)
    shapes = {"inputs": ({0: 2 * half},)}
    exported = torch.export.export(Fn(torch.relu), rows(6), dynamic_shapes=shapes, strict=strict)
    run = lanewise.compile(exported)
    assert run(*rows(4)).shape == (4, 4)
    for count in (2, 5, 18):
        with pytest.raises(lanewise.Error):
            run(*rows(count))


def test_an_automatic_dimension_may_be_one(route):
    check(torch.relu, *map(rows, (6, 1)), dynamic_shapes=({0: Dim.DYNAMIC(max=8)},), route=route)


def test_a_size_oblivious_export_has_its_branch_on_one_checked():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        exported = export(lambda x: x * 2 if x.shape[0] > 1 else x * 3, rows(6), ({0: Dim.AUTO},))
    with pytest.raises(lanewise.Error, match=r"size\(\)\[0\] >|must be from 2"):
        lanewise.compile(exported)(*rows(1))


FLOATS = {
    "there and back": lambda n: torch.sym_int(n * (224 / n)),
    "tenths": lambda n: torch.sym_int(n * 0.1 * 30),
    "ceiling": lambda n: math.ceil(n * 1.1),
    "nearest": lambda n: round(n * 0.5) + round(n / 3 * 1.5),
    "root": lambda n: torch.sym_int(torch.sym_sqrt(n * n)) + torch.sym_int(n**0.5),
    "negative": lambda n: 900 + torch.sym_int(-n * 0.7) + math.floor(-n / 3),
    "exact": lambda n: torch.sym_int(n * 0.75) + math.ceil(n / 4),
}


@pytest.mark.parametrize("name", FLOATS)
def test_sizes_from_floats_round_as_in_python(name):
    size = FLOATS[name]
    shapes = ({0: Dim.DYNAMIC(min=8, max=300)},)
    run = lower(export(lambda x: x.new_ones(size(x.shape[0])), rows(20), shapes))
    counts = range(8, 300)
    assert [len(run(*rows(n))[0]) for n in counts] == list(map(size, counts))


def test_a_stored_graph_rounds_as_python_too(route):
    def resize(x):
        height = torch.sym_int(x.shape[2] * (32 / x.shape[3]))
        return F.interpolate(x, size=(height, 32), mode="bilinear")

    side = Dim.DYNAMIC(min=8, max=64)
    calls = [(torch.randn(1, 2, *sides),) for sides in ((40, 56), (49, 49))]
    check(resize, *calls, dynamic_shapes=({2: side, 3: side},), route=route, atol=1e-4, rtol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("factors", [(1.25, 1.5), (2.25, 1.7), (1.01, 2.01)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_nearest_picks_eagers_pixels_at_any_size(mode, factors, layout):
    def image(height, width):
        return (torch.randn(1, 4, height, width).contiguous(memory_format=layout),)

    calls = [image(*sides) for sides in ((8, 6), (3, 4), (2, 2), (3, 90), (70, 70), (99, 3))]
    resize = nn.Upsample(scale_factor=factors, mode=mode)
    check(resize, *calls, dynamic_shapes=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},), rtol=0, atol=0)
    check(resize, calls[4], rtol=0, atol=0)


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_nearest_picks_eagers_voxels(channels, layout):
    volume = torch.randn(1, channels, 3, 2, 5).contiguous(memory_format=layout)
    check(nn.Upsample(scale_factor=(1.25, 2.25, 1.5)), (volume,), rtol=0, atol=0)
