"""Each pattern is found where it is, left alone where it only nearly is, and right either way."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from helpers import Fn, check


def ops(module, *inputs, **options):
    """The ops that do arithmetic, once the module has matched eager."""
    options = {"rtol": 1e-4, "atol": 1e-5, **options}
    return [node.op for node in check(module, inputs, **options).nodes if node.engine != "view"]


def permutes(module, *inputs):
    return sum(node.op == "permute" for node in check(module, inputs, rtol=1e-4, atol=1e-5).nodes)


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


def cubic(x, factor=0.044715):
    return math.sqrt(2 / math.pi) * (x + factor * x**3)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(cubic(x))), "gelu_tanh"),
        (
            lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
            "gelu_tanh",
        ),
        (lambda x: torch.sigmoid(x) * x, "silu"),
        (lambda x: x * F.hardsigmoid(x), "hardswish"),
        (lambda x: 0.5 * x * (1 + torch.tanh(cubic(x, 0.0447))), None),
        (lambda x: x * 0.6 * (1 + torch.erf(x / math.sqrt(2))), None),
        (lambda x: x * torch.sigmoid(1.702 * x), None),
    ],
)
def test_activations(function, op):
    found = ops(function, 3 * torch.randn(5, 33))
    assert found == [f"unary.{op}"] if op else len(found) > 1


def rms(x, weight, axis=-1):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(axis, keepdim=True) + 1e-6)).to(x.dtype)


def layer(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * weight + weight


@pytest.mark.parametrize(
    ("function", "dtype", "op"),
    [
        (rms, torch.float32, "norm.rms"),
        (rms, torch.bfloat16, "norm.rms"),
        (layer, torch.float32, "norm.layer"),
        (lambda x, weight: rms(x, weight, axis=0), torch.float32, None),
        (lambda x, weight: rms(x, weight[:, None]), torch.float32, None),
    ],
)
def test_norms(function, dtype, op):
    module = Fn(function, weight=nn.Parameter(torch.randn(24))).to(dtype)
    rtol = 2**-6 if dtype == torch.bfloat16 else 1e-4
    found = ops(module, torch.randn(24, 24).to(dtype), rtol=rtol)
    assert found == [op] if op else len(found) > 1


def attend(q, k, v, mask):
    scores = q @ k.transpose(-1, -2) / 4
    scores = scores.masked_fill(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


def attend_by_bmm(q, k, v, mask):
    scores = torch.bmm(q.flatten(0, 1) * 0.25, k.flatten(0, 1).transpose(1, 2))
    scores = (scores.view(2, 3, 5, 7) + mask).view(6, 5, 7)
    return torch.bmm(scores.softmax(-1), v.flatten(0, 1))


def operands():
    return torch.randn(2, 3, 5, 16), torch.randn(2, 3, 7, 16), torch.randn(2, 3, 7, 8)


@pytest.mark.parametrize("function", [attend, attend_by_bmm])
def test_attention_written_out(function):
    assert ops(function, *operands(), torch.randn(2, 1, 5, 7)) == ["attention"]


def test_a_plain_softmax_keeps_its_nan_for_a_query_with_no_key():
    hidden = torch.ones(5, 7, dtype=torch.bool).triu()
    assert ops(attend, *operands(), hidden) == ["unary.not", "attention"]


def test_attention_is_left_alone_if_its_weights_are_wanted_or_its_keys_broadcast():
    def both(q, k, v):
        weights = (q @ k.transpose(-1, -2)).softmax(-1)
        return weights @ v, weights

    q, k, v = operands()
    assert "attention" not in ops(both, q, k, v)
    assert "attention" not in ops(attend, q, k[:1], v[:1], torch.randn(5, 7))


def test_fp32_batch_norm_and_padding_fold_into_a_convolution():
    module = nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 8, 3, stride=2), batch_norm(8))
    lowered = check(module, (torch.randn(2, 3, 9, 9),), rtol=1e-4, atol=1e-5)
    (conv,) = (node for node in lowered.nodes if node.engine != "view")
    assert conv.op == "conv"
    assert conv.merged


def test_a_result_with_two_users_is_not_folded_into():
    def forward(x, conv, norm):
        y = conv(x)
        return norm(y), y

    module = Fn(forward, conv=nn.Conv2d(3, 8, 3), norm=batch_norm(8))
    assert ops(module, torch.randn(1, 3, 6, 6)) == ["conv", "affine"]


def test_a_decomposed_layer_becomes_one_linear():
    def forward(x, weight, bias):
        return torch.addmm(bias, x.view(-1, 8), weight).view(x.shape[0], 3, 4)

    module = Fn(forward, weight=nn.Parameter(torch.randn(8, 4)), bias=nn.Parameter(torch.randn(4)))
    calls = [(torch.randn(batch, 3, 8),) for batch in (2, 5, 1)]
    lowered = check(module, *calls, dynamic_shapes=({0: Dim("batch", min=1, max=9)},))
    assert [node.op for node in lowered.nodes if node.op != "identity"] == ["linear"]


def test_a_network_stays_channels_last_between_its_ends():
    def forward(x, first, second, slope):
        y = x + F.prelu(first(x), slope)
        y = y * y.mean((2, 3), keepdim=True).sigmoid()
        left, right = y.chunk(2, dim=1)
        y = F.pad(torch.cat([right, F.avg_pool2d(left, 3, 1, 1)], 1), (1, 0, 0, 2), mode="reflect")
        y = F.layer_norm(y.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2)
        return second(y)

    first, second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 6, 2)
    module = Fn(forward, first=first, second=second, slope=nn.Parameter(torch.randn(4)))
    assert permutes(module, torch.randn(2, 4, 5, 7)) == 2


def test_a_position_over_several_axes_keeps_its_order():
    check(lambda x: x.permute(2, 0, 1).argmax(), (torch.randn(3, 4, 5),))


def test_constants_fold_and_repeats_merge():
    def forward(x, table):
        return (x * table.cos().T).exp() + (x * table.cos().T).exp() * 1

    module = Fn(forward, table=nn.Parameter(torch.randn(4, 3)))
    assert ops(module, torch.randn(3, 4)) == ["binary.mul", "unary.exp", "binary.add"]


def test_only_exact_casts_and_sums_are_dropped():
    x = torch.tensor([-0.0, 1 + 2**-12, 300.7])
    assert ops(lambda x: x.double().float() * 2, x) == ["binary.mul"]
    check(lambda x: (x.half().float(), x.int().float(), 1 / (x + 0)), (x,), rtol=0, atol=0)
