"""torch.compile takes what torch.export takes, and runs it on the same kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8DynamicActivationIntxWeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)

import lanewise
from helpers import Fn, export, kernels

pytestmark = [
    pytest.mark.usefixtures("models"),
    pytest.mark.filterwarnings("error:Lanewise leaves"),
]

IMAGE, TOKENS, ROWS = (2, 8, 6, 6), (2, 5, 32), (6, 32)


def check_against_export(module, inputs, tolerance=2e-5, **options):
    module = (module if isinstance(module, nn.Module) else Fn(module)).eval()
    run = torch.compile(module, backend="lanewise", fullgraph=True, options=options)
    assert_close(run(*inputs), module(*inputs), rtol=tolerance, atol=tolerance)
    assert kernels(run) == kernels(lanewise.compile(export(module, inputs), **options))


def with_statistics(module):
    for buffer in module.buffers():
        buffer.copy_(torch.rand(buffer.shape) + 0.5)
    return module


def resize(mode, **arguments):
    return lambda x: F.interpolate(x, scale_factor=2, mode=mode, **arguments)


class Projections(nn.Module):
    """Three layers with one input, as in BERT's attention."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        x = self.norm(x)
        q, k, v = (layer(x).view(2, 5, 4, 8).transpose(1, 2) for layer in self.layers)
        return F.scaled_dot_product_attention(q, k, v)


class WrittenOut(nn.Module):
    """GPT-2's layers, a layer scale, an offset norm weight, a mask and Swin's position bias."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32) / 6)
        self.bias, self.scale, self.gain = (nn.Parameter(torch.randn(32)) for _ in range(3))
        self.register_buffer("mask", torch.ones(1, 64, 64).tril())
        self.table = nn.Parameter(torch.randn(9))
        self.register_buffer("offsets", torch.arange(25) % 9)

    def forward(self, x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + self.gain)
        y = F.gelu(torch.addmm(self.bias, x.view(-1, 32), self.weight).view(x.shape))
        scores = y @ x.mT / 6 + self.table[self.offsets].view(5, 5)
        scores = scores.masked_fill(self.mask[:, :5, :5] == 0, -torch.inf)
        return x + (scores.softmax(-1) @ y @ self.weight) * self.scale


# Each is a function or a module's maker, and the shapes of its inputs.
FUNCTIONS = {
    "lerp": (lambda x: torch.lerp(x, x * 2, 0.3), ROWS),
    "logit": (lambda x: torch.logit(x.sigmoid(), 0.01), ROWS),
    "nan_to_num": (lambda x: torch.nan_to_num(x.log(), 1.0), ROWS),
    "hardshrink": (F.hardshrink, ROWS),
    "softshrink": (F.softshrink, ROWS),
    "logaddexp": (torch.logaddexp, ROWS, ROWS),
    "xlogy": (lambda x: torch.xlogy(x, x.abs()), ROWS),
    "cross": (torch.linalg.cross, (4, 3), (4, 3)),
    "rot90": (torch.rot90, ROWS),
    "eye": (lambda x: x + torch.eye(6, 32), ROWS),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2) + 1, IMAGE),
    "pixel_unshuffle": (lambda x: F.pixel_unshuffle(x, 2) + 1, IMAGE),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 2) + 1, IMAGE),
    "unfold": (lambda x: F.unfold(x, 3, padding=1), IMAGE),
    "fold": (lambda x: F.fold(x, 4, 2), (1, 8, 9)),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        IMAGE,
        (2, 3, 3, 2),
    ),
    "cdist": (torch.cdist, ROWS, (7, 32)),
    "cdist of many rows": (torch.cdist, (30, 8), (40, 8)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), TOKENS, TOKENS),
    "matmul": (lambda a, b: a @ b.mT, TOKENS, ROWS),
    "normalize": (F.normalize, ROWS),
    "cosine_similarity": (F.cosine_similarity, ROWS, ROWS),
    "local_response_norm": (lambda x: F.local_response_norm(x, 3), IMAGE),
    "nearest": (resize("nearest"), IMAGE),
    "nearest-exact": (resize("nearest-exact"), IMAGE),
    "linear": (resize("linear"), TOKENS),
    "bilinear": (resize("bilinear"), IMAGE),
    "antialiased": (resize("bilinear", antialias=True), IMAGE),
    "bicubic": (resize("bicubic", align_corners=True), IMAGE),
    "trilinear": (resize("trilinear"), (1, 2, 3, 3, 3)),
    "reflect": (lambda x: F.pad(x, (1, 2, 2, 1), "reflect"), IMAGE),
    "circular": (lambda x: F.pad(x, (1, 2, 2, 1), "circular"), IMAGE),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), TOKENS),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2), IMAGE),
    "adaptive pools": (lambda x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_max_pool2d(x, 2)), IMAGE),
    "activations": (lambda x: (F.logsigmoid(x), F.relu6(x), F.mish(x), F.glu(x), F.selu(x)), ROWS),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1)), TOKENS),
    "reductions": (lambda x: (x.std(-1), x.logsumexp(0), x.norm(dim=1), x.cumsum(1)), ROWS),
    "rearranging": (lambda x: (x.roll(1, 0), x.tile(2, 1), x.repeat_interleave(2, 1)), ROWS),
    "attention": (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), IMAGE),
    "attention of rank 3": (F.scaled_dot_product_attention, TOKENS, TOKENS, (2, 5, 8)),
    "masked attention": (
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask > -1),
        IMAGE,
        (6, 6),
    ),
    "grouped attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        IMAGE,
        (2, 2, 6, 6),
    ),
}
MODULES = {
    "Bilinear": (lambda: nn.Bilinear(32, 32, 4), ROWS, ROWS),
    "LayerNorm": (lambda: nn.LayerNorm(32), TOKENS),
    "RMSNorm": (lambda: nn.RMSNorm(32), TOKENS),
    "GroupNorm": (lambda: nn.GroupNorm(2, 8), IMAGE),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(8, affine=True), IMAGE),
    "BatchNorm2d": (
        lambda: with_statistics(nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU())),
        IMAGE,
    ),
    "PReLU": (lambda: nn.PReLU(8), IMAGE),
    "Conv1d": (lambda: nn.Conv1d(5, 16, 4, padding="same"), TOKENS),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(8, 16, 2, 2), IMAGE),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 16)), ROWS),
    "LSTM": (lambda: nn.LSTM(32, 16, batch_first=True, bidirectional=True), TOKENS),
    "GRU": (lambda: nn.GRU(32, 16), TOKENS),
    "RNN": (lambda: nn.RNN(32, 16), TOKENS),
    "LSTMCell": (lambda: nn.LSTMCell(32, 16), ROWS),
    "Projections": (Projections, TOKENS),
    "WrittenOut": (WrittenOut, TOKENS),
    "TransformerDecoderLayer": (lambda: nn.TransformerDecoderLayer(32, 4, 48), TOKENS, TOKENS),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    function, *shapes = FUNCTIONS[name]
    check_against_export(function, [torch.randn(shape) for shape in shapes])


@pytest.mark.full
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_dynamic_shapes(models, name):
    function, *shapes = FUNCTIONS[name]
    inputs = [torch.randn(shape) for shape in shapes]
    for x in inputs:
        torch._dynamo.mark_static(x, 1)  # channels
    run = torch.compile(Fn(function), backend="lanewise", fullgraph=True, dynamic=True)
    assert_close(run(*inputs), function(*inputs), rtol=2e-5, atol=2e-5)
    assert len(models) == 1


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    make, *shapes = MODULES[name]
    check_against_export(make(), [torch.randn(shape) for shape in shapes])


@pytest.mark.parametrize("name", ["BatchNorm2d", "PReLU", "Projections"])
def test_xnnpack_gets_the_constants_that_it_needs(name):
    make, shape = MODULES[name]
    check_against_export(make(), [torch.randn(shape)], engines="xnnpack,fallback")


@pytest.mark.parametrize(
    "config",
    [
        Int8DynamicActivationInt8WeightConfig(),
        Int8WeightOnlyConfig(),
        Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)),
        IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    ],
    ids=lambda config: type(config).__name__,
)
def test_quantized_layers_that_share_an_input(config):
    module = Projections()
    quantize_(module, config)
    with torch.backends.mkldnn.flags(enabled=False):  # its int8 products saturate without VNNI
        check_against_export(module, [torch.randn(TOKENS)], tolerance=1e-4)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_resizing_stays_whole_in_other_modes(mode):
    module, x = nn.Sequential(nn.Conv2d(8, 8, 1), Fn(resize("bilinear"))), torch.randn(IMAGE)
    run = torch.compile(module, backend="lanewise")
    with mode():
        assert_close(run(x), module(x), rtol=0, atol=2e-2)
    assert {op.partition(".")[0] for op, *_ in kernels(run)} - {"cast"} == {"conv", "resample"}


def test_distances_between_many_rows_are_a_product():
    """The differences of all pairs would take 128 times the result's memory."""
    run, a, b = torch.compile(torch.cdist, backend="lanewise"), *torch.randn(2, 3, 40, 128)
    assert_close(run(a, b[0]).double(), torch.cdist(a.double(), b[0].double()), rtol=1e-5, atol=0)
    assert "matmul" in [op for op, *_ in kernels(run)]


def test_derivatives_within_an_inference_graph():
    def slopes(x, weight):
        def energy(x):
            return F.linear(x, weight).softmax(-1)[:, 0].sum()

        return torch.func.grad(energy)(x), torch.func.jvp(energy, (x,), (x,))[1]

    inputs = torch.randn(ROWS), torch.randn(4, 32)
    assert_close(torch.compile(slopes, backend="lanewise")(*inputs), slopes(*inputs))


@pytest.mark.parametrize(
    ("kind", "batch_first"), [(nn.GRU, True), (nn.LSTM, True), (nn.RNN, False)]
)
def test_a_recurrent_layer_is_not_compiled_for_each_length(models, kind, batch_first):
    module = Fn(
        lambda x, layer, head: head(layer(x.tanh())[0]),
        layer=kind(8, 8, batch_first=batch_first),
        head=nn.Linear(8, 4),
    )
    run, builds = torch.compile(module, backend="lanewise"), []
    for length in range(3, 9):
        x = torch.randn((2, length, 8) if batch_first else (length, 2, 8))
        assert_close(run(x), module(x))
        builds.append(len(models))
    assert builds[0] == 1 and builds[3] == builds[-1]


def test_other_backends_keep_their_view_of_recurrent_layers():
    layer, x = nn.GRU(32, 16), torch.randn(TOKENS)
    torch.compile(lambda x: layer(x), backend="lanewise", fullgraph=True)(x)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda y: layer(y), backend="eager", fullgraph=True)(x)


# Without gradients, torch's own attention layers are single operators.

CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
BY_HEAD = CAUSAL & (torch.arange(8) % 3 > 0).view(8, 1, 1)


def check_attention(module, *inputs, dynamic=None, **arguments):
    run = torch.compile(module.eval(), backend="lanewise", dynamic=dynamic)
    assert_close(run(*inputs, **arguments), module(*inputs, **arguments), equal_nan=True)
    return [op for op, *_ in kernels(run).elements()]


@pytest.mark.parametrize(
    ("settings", "arguments"),
    [
        ({}, {}),
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        ({}, {"src_mask": nn.Transformer.generate_square_subsequent_mask(5), "is_causal": True}),
        ({"norm_first": True}, {"src_mask": BY_HEAD, "src_key_padding_mask": PADDING}),
        ({}, {"src_mask": CAUSAL * -0.5}),  # eager takes this for a mask, and not for a bias
        ({}, {"src_key_padding_mask": PADDING | PADDING[:, -1:]}),  # one has no keys, and is NaN
    ],
)
def test_encoder_layer(settings, arguments):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, **settings)
    ops = check_attention(layer, torch.randn(TOKENS), **arguments)
    assert (ops.count("attention"), ops.count("linear")) == (1, 4)


@pytest.mark.parametrize("arguments", [{"src_key_padding_mask": PADDING}, {"mask": CAUSAL}])
def test_encoder(arguments):
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    assert "attention" in check_attention(encoder, torch.randn(TOKENS), dynamic=True, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"need_weights": False, "key_padding_mask": PADDING},
        {"average_attn_weights": False, "attn_mask": BY_HEAD, "key_padding_mask": PADDING},
        {"need_weights": False, "attn_mask": CAUSAL, "is_causal": True},
        {"attn_mask": CAUSAL * -0.5},
    ],
)
def test_multi_head_attention(arguments):
    x = torch.randn(TOKENS)
    ops = check_attention(nn.MultiheadAttention(32, 4, batch_first=True), x, x, x, **arguments)
    assert ops.count("linear") == 2


def test_the_fused_attention_operator_with_three_inputs():
    def function(q, k, v, *weights):
        return torch._native_multi_head_attention(q, k, v, 32, 4, *weights)

    shapes = [TOKENS] * 3 + [(96, 32), (96,), (32, 32), (32,)]
    check_attention(Fn(function), *(torch.randn(shape) / 3 for shape in shapes))
