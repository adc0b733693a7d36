"""The hard cases: attributes, special values, narrow sums, layouts, and awkward shapes.

Each test puts many expressions in one program, since exporting is the slow part.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import lanewise
from helpers import Fn, check, export
from recording import ENGINES, Recording

INF, NAN = math.inf, math.nan
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32, torch.float64, *HALVES]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]


def on_each_engine(function, *inputs, expected=None, **tolerances):
    """`function` returns a dict of results, so that a failure names its expression."""
    expected = expected or function(*inputs)
    recording = Recording(function, inputs)
    graph = recording.translate()
    for engines in ENGINES:
        results = dict(zip(expected, recording.run(graph, engines=engines), strict=True))
        torch.testing.assert_close(
            {engines: results}, {engines: expected}, equal_nan=True, **tolerances
        )


def exactly(function, *inputs, expected=None):
    on_each_engine(function, *inputs, expected=expected, rtol=0, atol=0)


def test_batch_norm_takes_its_vectors_in_any_shape():
    def norms(x, mean, variance, weight):
        return {
            "running": F.batch_norm(x, mean, variance, weight, weight),
            "batch": F.batch_norm(x, None, None, weight, weight, training=True),
        }

    on_each_engine(
        norms, torch.randn(2, 3, 4), torch.randn(3), torch.rand(3) + 1, torch.randn(1, 3)
    )


def test_attributes_are_kept(route):
    def expressions(x, y):
        return (
            *(torch.add(x, y, alpha=7), torch.sub(x, y, alpha=-3), torch.rsub(x, y, alpha=2)),
            *(F.gelu(x, approximate="tanh"), F.elu(x, 0.3), F.softplus(x, 2, 1), F.selu(x)),
            torch.addmm(x[0, 0], x[0, 1], y[0, 0], beta=0.5, alpha=3),
            *(F.max_pool2d(x, [3]), F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)),
            *(F.avg_pool2d(x, [2]), F.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False)),
            F.avg_pool2d(x, 2, divisor_override=3),
            F.conv2d(F.pad(x, (0, 1, 2, 0)), y[:, :, :3, :3], stride=2),
            F.conv2d(F.pad(x, (1, 1, 1, 1), value=2), y[:, :, :2, :2], padding="same"),
            F.conv_transpose2d(x[:, :2], y[:, :, :3, :2], None, 2, 1, 1, groups=2),
            F.interpolate(x, scale_factor=1.7, mode="bilinear", align_corners=True),
            *(x.var(1, correction=0), x.softmax(1), torch.div(x, 0.25, rounding_mode="floor")),
        )

    check(expressions, (torch.randn(2, 3, 7, 7), torch.randn(2, 3, 7, 7)), route=route)


def test_float64_scalars_keep_every_digit():
    def expressions(x):
        return (
            *(x * 0.1, x + 0.1, x - 0.1, x / 0.1, 0.1 - x, 0.1 / x, x % 0.1, x // 0.1),
            *(x.deg2rad(), x.rad2deg(), x.clamp(0.7, 3.3), F.leaky_relu(-x, 0.1), x > 0.7),
            *(torch.where(x > 1, x, 0.1), x.masked_fill(x > 1, 0.1), torch.full_like(x, 0.1)),
            *(F.pad(x, (1, 0), value=0.1), F.threshold(x, 0.7, 0.1), x * 1e300, x + 2**53 - 1),
        )

    x = torch.tensor([0.7, 0.7 + 1e-12, 3, 98765.4321], dtype=torch.float64)
    check(expressions, (x,), route="executorch", rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scalars_round_as_in_eager(dtype):
    def expressions(x, wide):
        third = 1 / 3
        results = (x + third, third - x, x * third, x / third, x * wide, x + wide, x == third)
        return dict(enumerate((*results, x * 1e-9 * 1e6, x * wide[None], x.long() * third)))

    exactly(expressions, (torch.arange(-40, 41) / 3).to(dtype), torch.tensor(0.123456))


SPECIAL = [NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -2.5, 100, -100, 6e4, -6e4, 5e29, -5e29]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values_in_functions(dtype):
    functions = (
        *(torch.sqrt, torch.rsqrt, torch.exp, torch.log, torch.log1p, torch.expm1, torch.erf),
        *(torch.sigmoid, torch.tanh, torch.relu, torch.abs, torch.sign, torch.reciprocal),
        *(torch.floor, torch.ceil, torch.round, torch.trunc, torch.sin, torch.cos, torch.signbit),
        *(F.relu6, F.elu, F.softplus, F.leaky_relu, F.hardsigmoid, F.hardswish, F.silu, F.mish),
        *(F.logsigmoid, torch.isnan, torch.isinf, torch.logical_not),
    )
    # Three copies put each value both in a whole vector and in a tail.
    x = torch.tensor(SPECIAL * 3).to(dtype)
    on_each_engine(lambda x: {f.__name__: f(x) for f in functions}, x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values_in_pairs(dtype):
    functions = (
        *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.fmax),
        *(torch.pow, torch.atan2, torch.copysign, torch.hypot, torch.lt, torch.ge, torch.ne),
    )
    x = torch.tensor(SPECIAL[:-2]).to(dtype)
    on_each_engine(lambda a, b: {f.__name__: f(a, b) for f in functions}, x[:, None], x[None])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values_spread_through_rows(dtype):
    x = torch.randn(6, 40).to(dtype)
    x[0, 3], x[1, 39], x[2, 17], x[3], x[4, 5], x[4, 30] = NAN, INF, -INF, -INF, NAN, NAN
    weight = torch.rand(40, 40).to(dtype) + 0.5

    def expressions(x):
        image = x.view(1, 6, 5, 8)
        return {
            **{f.__name__: f(x, 1) for f in (torch.amax, torch.amin, torch.argmax, torch.argmin)},
            **{f.__name__: f(x, 1) for f in (torch.sum, torch.softmax, torch.logsumexp, torch.var)},
            "sort": x.sort(dim=1, descending=True, stable=True)[1],
            "cummax": x.cummax(1)[1],
            "layer_norm": F.layer_norm(x, [40]),
            "linear": F.linear(x, weight).relu().isfinite(),
            "max_pool": F.max_pool2d(image, 2),
            "avg_pool": F.avg_pool2d(image, 2),
        }

    on_each_engine(expressions, x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_round_as_in_eager(dtype):
    def expressions(a, b):
        results = (
            *(a + b, a - b, a * b, -a, a.abs(), a // b, a % b, a.fmod(b), a**3, a / b, ~a),
            *(a.div(b, rounding_mode="trunc"), a << b, a >> b, a.sum(), a.cumsum(0), a.prod()),
            *(
                a + 1,
                a.clamp(1, 100),
                a.float(),
                a.to(torch.int8),
                a.amax(),
                a == a - 1,
                a @ b[None],
            ),
        )
        return dict(enumerate(results))

    limits = torch.iinfo(dtype)
    a = torch.tensor([limits.min, limits.min + 1, limits.max, limits.max - 1, 0, 7, -7]).to(dtype)
    exactly(expressions, a[:, None], torch.tensor([1, 2, -2, 3, 64, 100]).to(dtype))


def test_least_integer_divided_by_minus_one_wraps():
    a, b = torch.tensor([-(2**63)]), torch.tensor([-1])
    run = lanewise.compile(export(lambda a, b: (a // b, a % b), (a, b)))
    assert [x.item() for x in run(a, b)] == [-(2**63), 0]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_narrow_types_are_summed_wide(dtype):
    count = 4096  # adding one at a time stalls at 256 in bf16, and at 2048 in fp16
    first, weight = torch.zeros(count, dtype=torch.int64), torch.ones(2, count, dtype=dtype)

    def expressions(x):
        return {
            "sum": x.sum(),
            "columns": x[:, None].expand(-1, 32).sum(0)[5],
            "cumsum": x.cumsum(0)[-1],
            "linear": F.linear(x, weight)[0],
            "matmul": x @ x,
            "conv": F.conv1d(x.view(1, 64, 64), weight.view(2, 64, 64))[0, 0, 0],
            "index_add": x[:1].sub(1).index_add(0, first, x)[0],
            "scatter_add": x[:1].sub(1).scatter_add(0, first, x)[0],
            "mean": x.mean() * count,
            "pool": F.avg_pool2d(x.view(1, 1, 64, 64), 64)[0, 0, 0, 0] * count,
            "softmax": 1 / x.softmax(0)[0],
            "norm": torch.linalg.vector_norm(x * 64),
        }

    x = torch.ones(count, dtype=dtype)
    exactly(
        expressions, x, expected=dict.fromkeys(expressions(x), torch.tensor(count, dtype=dtype))
    )


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"), [(torch.float32, 2**20, 1), (torch.float16, 0, 30000)], ids=str
)
def test_norms_survive_extreme_statistics(dtype, mean, spread):
    signs = torch.tensor([1, -1], dtype=dtype).repeat(1, 2, 35000)

    def expressions(x):
        return {
            "layer": F.layer_norm(x, x.shape[1:]),
            "group": F.group_norm(x, 1),
            "instance": F.instance_norm(x),
            "batch": F.batch_norm(x, None, None, training=True),
            "rms": F.rms_norm(x - mean, x.shape[2:]),
        }

    x = signs * spread + mean
    on_each_engine(expressions, x, expected=dict.fromkeys(expressions(x), signs), rtol=1e-4, atol=0)


def test_hidden_keys():
    q, k, v = torch.randn(3, 2, 2, 5, 8)
    mask = torch.rand(5, 5) < 0.6
    mask[1] = False
    least = torch.finfo(torch.float32).min

    def expressions(q, k, v, mask):
        attend, bias = F.scaled_dot_product_attention, torch.where(mask, 0, -INF)
        return {
            "bool gives zeros": attend(q, k, v, mask),
            "-inf gives zeros": attend(q, k, v, bias),
            "the least number gives the mean": attend(q, k, v, torch.where(mask, 0, least)),
            "softmax gives NaN": (q @ k.transpose(2, 3) + bias).softmax(-1) @ v,
            "fewer queries": attend(q[:, :, :2], k, v, is_causal=True),
            "shared heads": attend(q, k[:, :1], v[:, :1], scale=0.3, enable_gqa=True),
        }

    on_each_engine(expressions, q, k, v, mask)


def test_empty_tensors():
    weight, filters = torch.randn(5, 3), torch.randn(2, 3, 1)

    def expressions(none, some):
        results = (
            *(torch.cat([some, none, some]), none + 1, none.sum(0), none.mean(0), none.prod(0)),
            *(none.any(), none.all(), none.T @ none, F.linear(none, weight), none.softmax(0)),
            *(F.layer_norm(none, [3]), F.pad(none, (0, 0, 1, 1), value=2), none.cumsum(0)),
            *(F.conv1d(none[:, :, None], filters), some[none[:, 0].long()], none.sort(0)[1]),
            *(some.index_add(0, none[:, 0].long(), none), some[2:], some.topk(0)[0], none.flip(0)),
            F.linear(none.T, weight[:, :0], weight[:, 0]),
        )
        return dict(enumerate(results))

    exactly(expressions, torch.ones(0, 3), torch.randn(2, 3))


@pytest.mark.parametrize("rank", [7, 12])
def test_high_ranks(rank):
    weight = torch.randn(3, 2)

    def expressions(x):
        backwards, odd = x.permute(*range(rank)[::-1]), list(range(1, rank, 2))
        results = (
            *(x + backwards, backwards.sum(odd), x.softmax(2), F.linear(backwards, weight)),
            *(x @ backwards, torch.cat([x, backwards], 3), F.pad(backwards, (1, 0) * 4)),
        )
        return dict(enumerate(results))

    on_each_engine(expressions, torch.randn([2] * rank), rtol=1e-5, atol=1e-5)


def test_layouts_of_inputs_and_constants(route):
    def expressions(x, constant):
        return x + constant, F.layer_norm(x, [5]), x.flatten(1), F.conv2d(x, constant), x.sum(1)

    module = Fn(expressions, constant=torch.randn(5, 4, 3, 2).permute(3, 2, 1, 0))
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    check(module, (x,), route=route)


def test_sizes_change_between_calls(route):
    def expressions(x, image):
        n = x.shape[0]
        steps = torch.arange(n)
        return (
            *(x[:, :1] - x[:, 0], x[-1], x[1:], x[::2], x[: n // 2], x.flip(0), x.roll(1, 0)),
            *(x.repeat(2, 1), x.T.reshape(-1), x / n, (x @ x.T).tril(), x[n - 1 - steps]),
            *(F.pad(x, (0, n)), torch.cat([x, x]).mean(0), x.cumsum(0), x.sort(0)[0]),
            *(
                F.max_pool2d(image, 3, 2, 1),
                F.adaptive_avg_pool2d(image, 3),
                F.group_norm(image, 2),
            ),
            F.interpolate(image, scale_factor=2, mode="bilinear"),
        )

    calls = [(torch.randn(n, 3), torch.randn(1, 4, n + 3, 6)) for n in (6, 4, 19, 5, 6)]
    dims = ({0: Dim.DYNAMIC(min=4, max=20)}, {2: Dim.DYNAMIC(min=7, max=30)})
    check(expressions, *calls, dynamic_shapes=dims, route=route)


def test_writes_through_views_and_indices(route):
    def expressions(x, rows):
        y = x.clone()
        y[1] = 2
        y[:, 1:3] *= 3
        y[::2, 0] = x[1::2, 3]
        y[rows, rows] += 1
        y[y < -1] = 0
        z = x.index_put((rows[[0, 0, 1]],), x[:3], accumulate=True)
        return y.relu_(), z, x + 1

    check(expressions, (torch.randn(4, 5), torch.tensor([3, -4])), route=route)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True, proj_size=4),
        lambda: nn.GRU(3, 5, 2, bidirectional=True),
        lambda: nn.RNN(3, 5, bias=False, nonlinearity="relu"),
        lambda: nn.RNN(3, 5),
    ],
)
def test_recurrent_layers(layer):
    check(layer(), (torch.randn(4, 2, 3),))


def test_rarer_indexing_and_products_with_varying_sizes():
    def expressions(x, places, weight, bias):
        inside = (places >= -x.shape[0]) & (places < x.shape[0])
        masked = torch.ops.aten._unsafe_masked_index
        return (
            *(*x.aminmax(), *x.aminmax(dim=0), *x.aminmax(dim=-1, keepdim=True)),
            masked(x, inside[:, None], [places], -2.5),
            masked(x, inside, [None, places.int()], 7),
            x.put(places % 3, x[0], accumulate=True),
            x[:2].diagonal_scatter(x[1, :2], 1),
            x[:2].clone().fill_diagonal_(3),
            F.bilinear(x, x[:, :3], weight, bias),
        )

    places = torch.tensor([-1, 2, 90, -90])
    calls = [
        (torch.randn(rows, 4), places, torch.randn(2, 4, 3), torch.randn(2)) for rows in (5, 2)
    ]
    calls[1][0][1, 2] = NAN
    check(expressions, *calls, dynamic_shapes=({0: Dim("rows", min=2)}, None, None, None))


def test_threads_do_not_change_the_fallback():
    rows = torch.randint(0, 20, (300,))

    def expressions(x):
        image, places = x.view(2, 20, 60, 50), rows[:, None].expand_as(x)
        return (
            *(x.sum(0), x.var(1), x.cumsum(1), x.topk(5), x @ x.T, x.sin(), x[rows], x.softmax(0)),
            *(x.index_add(0, rows, x), x.scatter_reduce(0, places, x, "amax", include_self=False)),
            *(torch.cat([x, x.flip(1)], 1), F.pad(image, (1, 2, 3, 4), "reflect")),
            F.conv2d(image, image[:, :, :3, :3]),
            F.interpolate(image, size=(33, 21), mode="bicubic", antialias=True),
            F.scaled_dot_product_attention(image, image, image),
        )

    recording = Recording(expressions, (torch.randn(300, 400, dtype=torch.float64),))
    graph = recording.translate()
    alone, shared = (recording.run(graph, threads) for threads in (1, 3))
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)
    torch.testing.assert_close(alone, pytree.tree_leaves(recording.results), rtol=1e-11, atol=1e-11)
