"""Float linear layers, matrix products and convolutions on the simd engine, against float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from helpers import Fn, export, lower

ENGINES = "simd,fallback"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Of each element, as a share of its size plus the typical size. The 16-bit ones are two roundings.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def cast(inputs, dtype):
    return [x.to(dtype) if x.is_floating_point() else x for x in inputs]


def check(module, *calls, dtype=torch.float32, dynamic_shapes=None):
    """Gives the kernel of each step, once every call has matched."""
    module = (module if isinstance(module, nn.Module) else Fn(module)).eval().to(dtype)
    exact = copy.deepcopy(module).double()
    lowered = lower(export(module, cast(calls[0], dtype), dynamic_shapes), engines=ENGINES)
    for call in calls:
        inputs = cast(call, dtype)
        with torch.no_grad():
            expected = exact(*cast(inputs, torch.float64))
        expected = expected if isinstance(expected, tuple) else (expected,)
        for got, want in zip(lowered(*inputs), expected, strict=True):
            typical = want[want.isfinite()].square().mean().sqrt().nan_to_num().item()
            rtol = TOLERANCES[dtype]
            assert got.dtype == dtype
            torch.testing.assert_close(
                got.double(), want, rtol=rtol, atol=rtol * typical, equal_nan=True
            )
    return [step.kernel.partition(".")[0] for step in lowered.steps]


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_linear_layer_takes_any_number_of_rows(dtype):
    calls = [(torch.randn(2, rows, 530),) for rows in (5, 1, 2, 3, 40, 300)]
    shapes = ({1: Dim("rows", min=1)},)
    assert check(nn.Linear(530, 77), *calls, dtype=dtype, dynamic_shapes=shapes) == ["linear"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_may_be_inputs_and_inputs_may_be_strided(dtype):
    def function(x, w, b):
        return F.linear(x.transpose(0, 1)[..., 3:], w[:, ::2], b), F.linear(x, w.T[:, :22])

    inputs = torch.randn(4, 7, 22), torch.randn(35, 38), torch.randn(35)
    assert "linear" in check(function, inputs, dtype=dtype)


def test_what_follows_a_linear_layer_joins_its_step():
    endings = [
        lambda y, r, c: F.gelu(y),
        lambda y, r, c: F.silu(y * 0.3) + r,
        lambda y, r, c: F.relu(r + (y * c + c)),
        lambda y, r, c: torch.sigmoid(y) * r,
        lambda y, r, c: F.leaky_relu(y + r, 0.2),
        lambda y, r, c: F.hardswish(y + 1),
    ]

    def function(xs, r, c, layer):
        return tuple(ending(layer(x), r, c) for x, ending in zip(xs, endings, strict=True))

    inputs = torch.randn(len(endings), 9, 24), torch.randn(9, 40), torch.randn(40)
    assert check(Fn(function, layer=nn.Linear(24, 40)), inputs) == ["linear"] * len(endings)


def test_what_only_looks_like_an_epilogue_is_right():
    def function(x, row, batch, layer):
        shared, doubled = layer(x[0]), layer(x[1])
        return shared, shared.relu(), doubled + doubled, layer(x[2]) + row, layer(x[3]) * batch

    inputs = torch.randn(4, 8, 8), torch.randn(8, 1), torch.randn(3, 8, 8)
    check(Fn(function, layer=nn.Linear(8, 8)), inputs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_siblings_share_a_step(dtype):
    layers = nn.ModuleList(nn.Linear(32, width) for width in (48, 17, 17, 5, 9))
    module = Fn(lambda x, layers: tuple(layer(x) * 0.5 for layer in layers), layers=layers)
    assert check(module, (torch.randn(2, 9, 32),), dtype=dtype) == ["linear"] * 2


def test_a_sibling_may_be_added_to_another():
    module = Fn(lambda x, a, b: a(x) + b(x).tanh(), a=nn.Linear(8, 9), b=nn.Linear(8, 9))
    check(module, (torch.randn(3, 8),))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gated_pair_is_one_step(dtype):
    def function(x, y, gate, up):
        return F.silu(gate(x)) * up(x), up(y) * F.gelu(gate(y))

    module = Fn(function, gate=nn.Linear(600, 150), up=nn.Linear(600, 150, bias=False))
    inputs = torch.randn(1, 600), torch.randn(70, 600)
    assert check(module, inputs, dtype=dtype) == ["linear"] * 2


@pytest.mark.parametrize("dtype", DTYPES)
def test_matrix_products_broadcast_and_take_any_strides(dtype):
    def function(a, b, c):
        return a @ b, a @ c.mT, a.mT @ a, b.mT[:, ::2] @ a[0, 0].T, a[..., :0] @ b[:, :0]

    inputs = torch.randn(2, 1, 13, 20), torch.randn(3, 20, 37), torch.randn(2, 3, 18, 20)
    assert "matmul" in check(function, inputs, dtype=dtype)


CONVOLUTIONS = [
    ("conv", lambda: nn.Conv1d(5, 18, 4, stride=2, padding=3, dilation=2), (2, 5, 31)),
    ("conv", lambda: nn.Conv2d(3, 20, 7, stride=2, padding=3), (1, 3, 20, 23)),
    ("conv", lambda: nn.Conv2d(3, 20, 4, stride=4), (2, 3, 9, 13)),
    ("conv", lambda: nn.Conv2d(48, 40, 3, padding=1), (2, 48, 15, 12)),
    ("conv", lambda: nn.Conv2d(12, 18, (1, 3), padding=(2, 0), groups=3), (1, 12, 5, 6)),
    ("conv", lambda: nn.Conv3d(4, 9, (2, 3, 3), stride=(1, 2, 1), padding=1), (1, 4, 4, 7, 5)),
    ("conv", lambda: nn.ConvTranspose1d(6, 7, 2, 3, output_padding=2), (2, 6, 9)),
    ("conv", lambda: nn.ConvTranspose2d(6, 10, 4, 2, 1, 1, groups=2, dilation=3), (1, 6, 5, 4)),
    ("depthwise", lambda: nn.Conv1d(21, 21, 4, padding=3, groups=21), (2, 21, 50)),
    ("depthwise", lambda: nn.Conv2d(72, 72, 5, stride=2, padding=2, groups=72), (2, 72, 9, 11)),
    ("depthwise", lambda: nn.Conv2d(6, 18, 3, groups=6), (1, 6, 5, 6)),
    ("depthwise", lambda: nn.Conv2d(32, 32, 3, padding=1, groups=8), (1, 32, 5, 6)),
    ("depthwise", lambda: nn.ConvTranspose2d(9, 9, 4, 2, 1, groups=9), (1, 9, 5, 6)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolutions(dtype):
    def function(*arguments):
        *inputs, layers = arguments
        return tuple(layer(x) for layer, x in zip(layers, inputs, strict=True))

    module = Fn(function, layers=nn.ModuleList(make() for _, make, _ in CONVOLUTIONS))
    inputs = [torch.randn(shape) for _, _, shape in CONVOLUTIONS]
    assert sorted(check(module, inputs, dtype=dtype)) == [kernel for kernel, _, _ in CONVOLUTIONS]


def test_a_convolutions_weight_may_be_an_input():
    def function(x, w, d):
        return F.conv2d(x, w, padding=1, groups=2), F.conv2d(x, d, groups=8)

    inputs = torch.randn(2, 8, 6, 7), torch.randn(6, 4, 3, 3), torch.randn(8, 1, 3, 3)
    assert sorted(check(function, inputs)) == ["conv", "depthwise"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_residual_block_is_one_step_at_any_size(dtype):
    def function(x, conv, norm):
        return F.relu(norm(conv(x)) + x)

    module = Fn(function, conv=nn.Conv2d(64, 64, 3, padding=1), norm=batch_norm(64))
    calls = [(torch.randn(1, 64, height, width),) for height, width in ((16, 17), (2, 2), (30, 5))]
    shapes = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    assert check(module, *calls, dtype=dtype, dynamic_shapes=shapes) == ["conv"]


def test_special_values_stay_in_their_windows():
    x = torch.randn(1, 64, 16, 16)
    x[0, 3, 2, 2], x[0, 5, 9, 13] = torch.inf, torch.nan
    check(nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), (x,))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tied_table_is_read_from_the_packed_weight(dtype):
    module = Fn(lambda i, table: F.linear(table(i), table.weight), table=nn.Embedding(37, 12))
    tokens = torch.tensor([[0, 15, 16, 36]])
    assert check(module, (tokens,), dtype=dtype) == ["tied_embedding", "linear"]
    lowered = lower(export(module, (tokens,)), engines=ENGINES)
    for index in (37, -1):
        with pytest.raises(Exception, match="out of range"):
            lowered(torch.full_like(tokens, index))
