"""Winograd's method runs where it pays, and its rounding never shows."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lanewise
from helpers import Fn, check, export, lower

SHAPE = (1, 32, 18, 21)
# On Arm, XNNPACK would have the layer. With paired bf16, no layer would use the method.
OURS = {"engines": "simd,fallback", "isa": "avx2"}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def learned(dtype=torch.float32):
    return (torch.randn(40, 32, 3, 3) / 17).to(dtype)


def convolution(weight, then=lambda y: y):
    return Fn(lambda x, w: then(F.conv2d(x, w, padding=1)), weight=weight)


def by_winograd(lowered):
    return ["winograd" in node.kernel for node in lowered.nodes if node.op == "conv"]


def assert_error_is_local(actual, x, weight, share=1e-5):
    """Each result may err only in proportion to the products in its own window."""
    expected = F.conv2d(x.double(), weight.double(), padding=1)
    size = F.conv2d(x.double().abs(), weight.double().abs(), padding=1)
    finite = expected.to(x.dtype).isfinite()
    torch.testing.assert_close(actual[~finite], expected.to(x.dtype)[~finite], equal_nan=True)
    bound = share * size + torch.finfo(x.dtype).eps * expected.abs()
    assert ((actual - expected).abs() <= bound)[finite].all()


def test_the_option_and_its_variable_turn_it_off(route, monkeypatch):
    module, x = convolution(learned()), torch.randn(SHAPE)
    options = {"route": route, "rtol": 1e-4, "atol": 1e-4, **OURS}
    assert by_winograd(check(module, (x,), **options)) == [True]
    assert by_winograd(check(module, (x,), winograd=False, **options)) == [False]
    monkeypatch.setenv("LANEWISE_WINOGRAD", "0")
    assert by_winograd(check(module, (x,), **options)) == [False]


def test_explain_names_it():
    exported = export(convolution(learned()), (torch.randn(SHAPE),))
    assert "conv.f32.winograd.avx2" in str(lanewise.explain(exported, "avx2", nodes=True))
    assert "1 step with winograd" in str(lanewise.explain(exported, "avx2"))
    assert "conv.f32.igemm.avx2" in str(lanewise.explain(exported, "avx2", nodes=True, winograd=0))


def test_it_is_chosen_by_each_call_s_shape():
    calls = [(torch.randn(1, 32, side, 9),) for side in (24, 2)]
    shapes = ({2: Dim("height", min=2, max=64)},)
    options = {"rtol": 1e-4, "atol": 1e-4, **OURS}
    lowered = check(convolution(learned()), *calls, dynamic_shapes=shapes, **options)
    assert by_winograd(lowered) == [True]
    assert by_winograd(check(convolution(learned()), (torch.randn(1, 32, 2, 2),), **options)) == [
        False
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_outlier_stays_in_its_window(dtype):
    weight, x = learned(dtype), torch.randn(SHAPE, dtype=dtype)
    weight[::2, :, 1:] = 0  # these columns are blind to most of each window
    weight[3:, 5] = 0  # and few read this channel
    alone, shared = (lower(export(convolution(weight), (x,)), threads=n, **OURS) for n in (1, 3))
    assert by_winograd(alone) == [True]
    for value in (1e3, 1e4, 1e5, -1e6, 1e8, 1e20, math.inf, math.nan):
        for channels in (5, slice(None)):
            spoiled = x.clone()
            for row, column in ((0, 0), (4, 8), (13, 13), (11, 20)):
                spoiled[0, channels, row, column] = torch.tensor(value)
            mild = abs(value) < 1e5
            assert_error_is_local(alone(spoiled)[0], spoiled, weight, 1e-4 if mild else 1e-5)
            torch.testing.assert_close(
                shared(spoiled), alone(spoiled), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("value", [1e4, 1e8, 1e20])
@pytest.mark.parametrize("place", [(3, 5, 0, 0), (slice(None), 5), (3, slice(None), 2, 1), 3])
def test_a_huge_weight_is_harmless_where_it_meets_zero(place, value):
    weight, x = learned(), torch.randn(SHAPE).relu()
    weight[place] *= value
    assert_error_is_local(lower(export(convolution(weight), (x,)), **OURS)(x)[0], x, weight)


@pytest.mark.parametrize("value", [30, 200, 1e3])
@pytest.mark.parametrize("taps", [(0, 0), (2, 1), (1, 1), (2, slice(None))])
def test_heavy_taps_are_harmless_where_they_meet_padding_or_blank_pixels(taps, value):
    weight, x = learned(), torch.randn(SHAPE) * (torch.rand(SHAPE[2:]) < 0.9)
    weight[(3, slice(None), *taps)] *= value
    assert_error_is_local(lower(export(convolution(weight), (x,)), **OURS)(x)[0], x, weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_of_zeros_is_zero(dtype):
    weight, x = learned(dtype), torch.randn(SHAPE, dtype=dtype)
    weight[7, 1:] = 0
    x[:, :, 2:5, 5:8] = x[:, :, 9:16, 6:19] = x[:, 0, 1:5, 13:18] = 0
    lowered = lower(export(convolution(weight), (x,)), **OURS)
    assert by_winograd(lowered) == [True]
    empty = F.conv2d(x.double().abs(), weight.double().abs(), padding=1) == 0
    assert empty.any() and not lowered(x)[0][empty].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [1, 1 / 16])
def test_whole_numbers_sum_exactly(dtype, step):
    weight = (torch.randint(-3, 4, (40, 32, 3, 3)) * step).to(dtype)
    x = torch.randint(0, 4, SHAPE).to(dtype)
    lowered = lower(export(convolution(weight), (x,)), **OURS)
    assert by_winograd(lowered) == [False]
    assert torch.equal(lowered(x)[0], F.conv2d(x.double(), weight.double(), padding=1).to(dtype))


@pytest.mark.parametrize(
    "decision",
    [
        lambda y: y.flatten(2).argmax(2),
        lambda y: y == F.max_pool2d(y, 3, 1, 1),
        lambda y: (y.relu() * 3 + 1).transpose(1, 3).floor(),
        lambda y: F.avg_pool2d(y, 2).to(torch.int32),
        lambda y: (y[..., 1:] - y[..., :-1]).sign(),
        # Along any axis but the last, eager's softmax may round equal positions differently.
        lambda y: y.movedim(1, -1).softmax(-1).flatten(1, 2).sort(dim=1, stable=True)[1],
    ],
)
def test_equal_windows_tie_where_the_model_decides(decision):
    x = torch.rand(1, 32, 1, 1).expand(SHAPE).contiguous()
    module = Fn(lambda x, w: decision(F.conv2d(x, w)), weight=learned())
    lowered = lower(export(module, (x,)), **OURS)
    assert by_winograd(lowered) == [False]
    plateau = F.conv2d(x[..., :3, :3], module.weight).expand(-1, -1, 16, 19)
    assert torch.equal(lowered(x)[0], decision(plateau.contiguous()))


def test_a_classifier_s_argmax_leaves_earlier_layers_alone():
    layers = nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
    )
    module = Fn(lambda x, layers: layers(x).argmax(1), layers=layers)
    assert by_winograd(check(module, (torch.randn(SHAPE),), **OURS)) == [True, False]


def test_a_residual_may_give_the_result_its_memory():
    def block(x, weight):
        return (F.conv2d(x, weight, padding=1) + x.flip(1).tanh()).relu().mean(1)

    x = torch.randn(SHAPE)
    x[0, :, 6, 6] = 1e6
    lowered = check(Fn(block, weight=learned()[:32].clone()), (x,), rtol=1e-4, atol=1e-4, **OURS)
    assert by_winograd(lowered) == [True]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(64, 64, 3, padding=9, dilation=9), (2, 64, 301)),
        (lambda: nn.Conv1d(96, 96, 32, padding=16, groups=2), (1, 96, 150)),
        (lambda: nn.ConvTranspose1d(64, 32, 16, stride=2, padding=7), (1, 64, 200)),
        (lambda: nn.Conv2d(32, 32, (7, 1), padding=(3, 0)), (1, 32, 17, 17)),
        (lambda: nn.Conv2d(48, 64, 3, padding=2, dilation=2), (1, 48, 24, 24)),
    ],
)
def test_other_windows_go_along_one_axis(layer, shape):
    lowered = check(layer(), (torch.randn(shape),), rtol=1e-5, atol=1e-5, **OURS)
    assert [".winograd_1d." in node.kernel for node in lowered.nodes if node.op == "conv"] == [True]


def test_a_vocoder_s_block_is_two_steps_at_any_length():
    def block(x, first, second):
        return x + second(F.leaky_relu(first(F.leaky_relu(x, 0.1)), 0.1))

    layers = {
        "first": nn.Conv1d(32, 32, 11, padding=15, dilation=3),
        "second": nn.Conv1d(32, 32, 11, padding=5),
    }
    calls = [(torch.randn(1, length, 32),) for length in (400, 2, 37)]
    module = Fn(lambda x, first, second: block(x.mT, first, second).mT, **layers)
    shapes = ({1: Dim("length", min=2, max=4096)},)
    lowered = check(module, *calls, dynamic_shapes=shapes, rtol=1e-5, atol=1e-5, **OURS)
    computed = [node for node in lowered.nodes if node.engine == "simd"]
    assert len(computed) == 5
    assert all("winograd_1d" in node.kernel for node in computed)


@pytest.mark.parametrize("taps", [3, 5, 7, 11])
def test_an_outlier_stays_in_its_window_along_one_axis(taps):
    weight, x = torch.randn(64, 64, 1, taps) / 17, torch.randn(1, 64, 1, 400)
    weight[3:, 5] = 0  # few columns read this channel
    lowered = lower(export(convolution(weight), (x,)), **OURS)
    assert by_winograd(lowered) == [True]
    for value in (1e2, 1e3, 1e4, 1e5, -1e6, 1e8, 1e20, math.inf, math.nan):
        for channels in (5, 6, slice(None)):
            spoiled = x.clone()
            spoiled[0, channels, 0, ::37] = value
            assert_error_is_local(
                lowered(spoiled)[0], spoiled, weight, 1e-4 if abs(value) <= 1e5 else 1e-5
            )
        spoiled = x.clone()
        spoiled[0, 6, 0, ::taps] = value  # in every tile
        assert_error_is_local(lowered(spoiled)[0], spoiled, weight, 5e-4)


def test_whole_numbers_sum_exactly_along_one_axis():
    layer = nn.Conv1d(64, 64, 7, groups=2, bias=False).requires_grad_(False)
    layer.weight[-1] = torch.randint(-3, 4, (32, 7))
    x = torch.randint(0, 4, (1, 64, 300)).float()
    lowered = lower(export(layer, (x,)), **OURS)
    assert by_winograd(lowered) == [False]
    assert torch.equal(lowered(x)[0][:, -1], layer(x)[:, -1].round())


def test_the_method_that_takes_over_a_leaky_relu_is_named():
    weight = torch.randint(-3, 4, (64, 32, 7)).float()
    module = Fn(lambda x, w: F.conv1d(F.leaky_relu(x.mT, 0.5), w), weight=weight)
    x = torch.randint(-4, 4, (1, 900, 32)).float()
    lowered = check(module, (x,), rtol=0, atol=0, **OURS)
    assert [".igemm." in node.kernel for node in lowered.steps] == [True]


@pytest.mark.parametrize(
    ("taps", "stride", "kind"),
    [((1, 7), 1, "conv.f32.3x3"), ((7, 1), (1, 2), "conv.f32.3x3"), ((3, 3), 2, "conv.f32")],
)
def test_a_layer_is_timed_with_those_that_may_use_it_or_not(taps, stride, kind, monkeypatch):
    monkeypatch.delenv("LANEWISE_TUNING")
    exported = export(nn.Conv2d(32, 32, taps, stride), (torch.randn(SHAPE),))
    pins = "conv.f32:xnnpack,conv.f32.3x3:xnnpack"
    assert f"tuning={kind}:xnnpack" in str(lanewise.explain(exported, "avx2", tuning=pins))
