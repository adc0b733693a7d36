"""The rewrites for language models, and graphs that only resemble what they match."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

from helpers import Fn, check


def ops(lowered):
    return [node.op for node in lowered.nodes]


def flops(lowered, *inputs):
    counts = []
    lowered.program._call.model.observe(lambda event: counts.append(event.flops))
    lowered(*inputs)
    return sum(counts)


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return sin * torch.cat([-b, a], -1) + cos * x


def pairs(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., :4], sin[..., :4]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1)


def backwards(x, cos, sin):
    return x * cos + torch.cat([-x[..., :4], x[..., 4:]], -1) * sin


def uneven(x, cos, sin):
    return x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin


def of_two_tensors(x, cos, sin):
    return x.abs() * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def one_angle(x, cos, sin):
    return halves(x, cos[..., :1], sin[..., :1])


def tables_widen(x, cos, sin):
    return halves(x[:, :1], cos, sin)


def pairs_with_crossed_tables(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., :4], sin[..., :4]
    return torch.stack([a * cos - b * sin, a * cos + b * sin], -1)


@pytest.mark.parametrize(
    "rotate",
    [
        halves,
        pairs,
        backwards,
        uneven,
        of_two_tensors,
        one_angle,
        tables_widen,
        pairs_with_crossed_tables,
    ],
)
def test_only_a_true_rotation_becomes_rope(rotate):
    lowered = check(rotate, (torch.randn(3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)))
    assert ("rope" in ops(lowered)) == (rotate in (halves, pairs))


def interleaved(x):
    return x.repeat_interleave(6 // x.shape[1], 1)


def tiled(x):
    return x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(
    ("repeat", "key_heads", "value_heads"),
    [(interleaved, 2, 2), (interleaved, 1, 1), (interleaved, 2, 3), (tiled, 2, 2)],
)
def test_repeated_heads_keep_their_meaning(repeat, key_heads, value_heads):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, repeat(k), repeat(v))

    check(attend, tuple(torch.randn(2, heads, 5, 8) for heads in (6, key_heads, value_heads)))


def test_repeated_heads_are_not_copied():
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, interleaved(k), interleaved(v))

    q, k, v = (torch.randn(1, heads, 1 if heads == 6 else 64, 8) for heads in (6, 2, 2))
    lowered = check(attend, (q, k, v))
    traffic = []
    lowered.program._call.model.observe(lambda event: traffic.append(event.bytes))
    lowered(q, k, v)
    assert k.nbytes < sum(traffic) < 1.5 * (k.nbytes + v.nbytes)


def head(quantized=False):
    layers = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.RMSNorm(64), nn.Linear(64, 48))
    if quantized:
        quantize_(layers, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return layers


@pytest.mark.parametrize("quantized", [False, True])
def test_only_the_position_that_is_kept_is_computed(quantized):
    model = Fn(lambda x, layers: layers(x)[:, -1], layers=head(quantized))
    long, short = torch.randn(2, 40, 32), torch.randn(2, 1, 32)
    length = {1: torch.export.Dim("length", min=1, max=64)}
    lowered = check(model, (long,), (short,), dynamic_shapes=(length,))
    assert flops(lowered, long) == flops(lowered, short) > 0


@pytest.mark.parametrize("causal", [False, True])
def test_one_position_still_attends_to_the_others(causal):
    def third(q, k, v, bias):
        mask = None if causal else bias
        attended = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        return (attended.transpose(1, 2).flatten(2) * bias[:, :1]).softmax(-1)[:, 2]

    check(third, (*torch.randn(3, 2, 4, 6, 8), torch.randn(6, 6)))
