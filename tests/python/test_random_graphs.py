"""Random graphs, on which each engine agrees with eager, with fusion and without.

The steps favour what the library rewrites and fuses: permutes around other ops, norms and
activations written out, and values with several users. CHECK=full tries many more, unseeded.
"""

import itertools
import math

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from recording import ENGINES, FULL, Recording

SIDES = (1, 2, 3, 4, 5, 8, 17, 32, 40)
MOST_ELEMENTS = 20_000
ACTIVATIONS = (
    *(torch.relu, torch.tanh, torch.sigmoid, torch.neg, torch.abs, F.gelu, F.silu, F.hardswish),
    *(F.relu6, F.leaky_relu, F.elu, F.softplus),
    lambda x: x * 0.5,
    lambda x: 1.5 - x,
    lambda x: x / 3 + 0.25,
    lambda x: x.clamp(-0.5, 0.75),
    lambda x: x * x.sigmoid(),
    lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    lambda x: (x.abs() + 1).rsqrt(),
    lambda x: x.float().tanh().to(x.dtype) if x.itemsize < 4 else x.square().sqrt(),
)


class Program:
    """Grows a step at a time. A step's operands are earlier values, by position, or constants."""

    def __init__(self, chance, dtype):
        self.chance, self.dtype = chance, dtype
        self.generator = torch.Generator().manual_seed(chance.randrange(1000))
        shape = [chance.choice(SIDES) for _ in range(chance.choice((4, 3, 4, 2, 1, 5)))]
        while math.prod(shape) > MOST_ELEMENTS // 4:
            shape[shape.index(max(shape))] //= 4
        self.inputs = [
            self.random(*shape),
            self.random(*shape[::-1]).permute(*self.axes(shape)[::-1]),
        ]
        self.values = list(self.inputs)
        self.steps = []
        for _ in range(chance.randint(1, 14)):
            self.grow()
        last = len(self.values) - 1
        self.outputs = sorted(
            {last, *(chance.randint(0, last) for _ in range(chance.randrange(3)))}
        )

    def __call__(self, *inputs):
        values = list(inputs)
        for function, operands in self.steps:
            given = [values[x] if isinstance(x, int) else x.to(inputs[0].dtype) for x in operands]
            values.append(function(*given))
        return [values[index] for index in self.outputs]

    def grow(self):
        # Mostly the newest value, which makes chains; otherwise one that has a user already.
        index = max(len(self.values) - self.chance.choice((1, 1, 1, 1, 2, 3)), 0)
        if (step := self.chance.choice(STEPS)(self, self.values[index])) is None:
            return
        function, *others = step
        operands = [index, *others]
        result = function(*(self.values[x] if isinstance(x, int) else x for x in operands))
        if 0 < result.numel() <= MOST_ELEMENTS and 0 < result.dim() <= 7:
            self.steps.append((function, operands))
            self.values.append(result)

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.dtype)

    def axes(self, shape):
        return list(range(len(shape)))

    def axis(self, x):
        return self.chance.randrange(x.dim())

    def partner(self, x):
        """An earlier value, or a constant, that broadcasts to x."""
        fitting = [
            index
            for index, y in enumerate(self.values)
            if y.dim() <= x.dim()
            and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        if self.chance.random() < 0.6:
            return self.chance.choice(fitting)
        shape = [self.chance.choice((side, 1)) for side in x.shape[self.axis(x) :]]
        return self.random(*shape)


def activation(p, x):
    return (p.chance.choice(ACTIVATIONS),)


def combination(p, x):
    functions = (torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: b - a)
    return p.chance.choice((*functions, lambda a, b: a / (b.abs() + 1))), p.partner(x)


def selection(p, x):
    return lambda x, y, mask: torch.where(mask > 0, x, y), p.partner(x), p.random(*x.shape[-2:])


def permutation(p, x):
    order = p.chance.sample(p.axes(x.shape), x.dim())
    return (lambda x: x.permute(order),)


def reshaping(p, x):
    axis = p.axis(x)
    return (
        p.chance.choice(
            (
                lambda x: x.flatten(axis),
                lambda x: x.flatten(0, axis),
                lambda x: x.unsqueeze(axis),
                lambda x: x.unflatten(axis, (2 - x.shape[axis] % 2, -1)),
                lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]),
            )
        ),
    )


def cutting(p, x):
    axis = p.axis(x)
    start, step = p.chance.randrange(x.shape[axis]), p.chance.choice((1, 1, 2))
    picks = torch.tensor([start, 0, start])
    return (
        p.chance.choice(
            (
                lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
                lambda x: x.select(axis, start),
                lambda x: x.flip(axis),
                lambda x: x.index_select(axis, picks),
                lambda x: x.index_fill(axis, picks, 0.5),
            )
        ),
    )


def joining(p, x):
    axis = p.axis(x)
    return lambda x, y: torch.cat([x, y.expand_as(x)], axis), p.partner(x)


def padding(p, x):
    amounts = [p.chance.randrange(3) for _ in range(2 * (p.axis(x) + 1))]
    value = p.chance.choice((0, 0, -1.5))
    return (lambda x: F.pad(x, amounts, value=value),)


def reduction(p, x):
    axes, keep = p.chance.sample(p.axes(x.shape), p.axis(x) // 2 + 1), p.chance.random() < 0.6
    function = p.chance.choice((torch.mean, torch.amax, torch.sum, torch.logsumexp))
    return (lambda x: function(x, axes, keepdim=keep),)


def along_an_axis(p, x):
    axis = p.chance.choice((-1, p.axis(x)))
    function = p.chance.choice((torch.softmax, torch.log_softmax, torch.cumsum))
    return (lambda x: function(x, axis),)


def norm(p, x):
    def written_out(x, weight, bias):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight + bias

    functions = (
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, 0.1),
        lambda x, weight, bias: x * (x.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt() * weight,
        written_out,
    )
    return p.chance.choice(functions), p.random(x.shape[-1]), p.random(x.shape[-1])


def batch_norm(p, x):
    if x.dim() < 2:
        return None
    vectors = [p.random(x.shape[1]) for _ in range(4)]
    return lambda x, mean, spread, *rest: F.batch_norm(
        x, mean, spread.abs(), *rest, eps=1
    ), *vectors


def linear(p, x):
    inputs, outputs = x.shape[-1], p.chance.choice((x.shape[-1], *SIDES))
    if inputs * outputs > 10 * MOST_ELEMENTS:
        return None
    weight = p.random(outputs, inputs, scale=inputs**-0.5)
    if p.chance.random() < 0.3:
        return lambda x, weight: x @ weight.T, weight
    return F.linear, weight, p.random(outputs)


def product(p, x):
    if x.dim() < 2 or x.numel() * x.shape[-2] > 10 * MOST_ELEMENTS:
        return None
    return lambda x, y: x @ y.expand_as(x).transpose(-1, -2) / x.shape[-1], p.partner(x)


def attention(p, x):
    if x.dim() != 4 or x.shape[2] > 100:
        return None
    causal = p.chance.random() < 0.5

    def fused(q, k, v):
        k, v = k.expand_as(q).tanh(), v.expand_as(q)
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def written_out(q, k, v):
        scores = q @ k.expand_as(q).tanh().transpose(2, 3) / math.sqrt(q.shape[3])
        return scores.softmax(-1) @ v.expand_as(q)

    return p.chance.choice((fused, written_out)), p.partner(x), p.partner(x)


def convolution(p, x):
    if x.dim() not in (3, 4) or x.shape[1] > 100:
        return None
    channels, side = x.shape[1], p.chance.choice((1, 3))
    groups = p.chance.choice((1, 1, channels))
    outputs = channels if groups > 1 else p.chance.choice((channels, *SIDES))
    window = [side] * (x.dim() - 2)
    weight = p.random(
        outputs, channels // groups, *window, scale=(channels // groups) ** -0.5 / side
    )
    function, stride = (F.conv1d, F.conv2d)[x.dim() - 3], p.chance.choice((1, 1, 2))
    return lambda *given: function(*given, stride, side // 2, 1, groups), weight, p.random(outputs)


def image(p, x):
    if x.dim() != 4:
        return None
    functions = (
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1) if min(x.shape[2:]) > 2 else x.neg(),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, size=(3, 5), mode="bilinear"),
    )
    return (p.chance.choice(functions),)


STEPS = (
    *(activation, combination, permutation, linear, convolution) * 2,
    *(selection, reshaping, cutting, joining, padding, reduction, along_an_axis),
    *(norm, batch_norm, product, attention, image),
)


def allowed_error(program, exact):
    """A few times eager's own error, or a few roundings of the largest value on the way."""
    eager = program(*program.inputs)
    largest = max(value.abs().max().item() for value in program.values)
    rounding = torch.finfo(program.dtype).eps * (2 if program.dtype.itemsize < 4 else 16)
    return [4 * (a - b).abs().max() + rounding * largest for a, b in zip(eager, exact, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@hypothesis.settings(
    max_examples=1000 if FULL else 60,
    derandomize=not FULL,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(chance=st.randoms(use_true_random=False), threads=st.sampled_from((1, 1, 1, 3)))
def test_engines_agree_with_eager(dtype, chance, threads):
    program = Program(chance, dtype)
    hypothesis.assume(program.steps and all(x.abs().max() < 1000 for x in program.values))
    recording = Recording(program, program.inputs)
    hypothesis.note(f"{[list(x.shape) for x in program.values]}\n{recording}")
    graph = recording.translate()
    exact = program(*(x.double() for x in program.inputs))
    limits = allowed_error(program, exact)
    for engines, fusion in itertools.product(ENGINES, (True, False)):
        results = recording.run(graph, threads, engines=engines, fusion=fusion)
        for ours, wanted, limit in zip(results, exact, limits, strict=True):
            assert (ours.dtype, ours.shape) == (dtype, wanted.shape)
            assert (ours - wanted).abs().max() <= limit, f"{engines=} {fusion=}"
