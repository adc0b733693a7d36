"""Exports the stored models that the tests in this folder run: make_fixtures.py FOLDER.

The files in format1/ show that what an old release stored still loads, so they are not to be made
again. A new version of the format gets a new folder.

NAME.calls is little-endian int64 words: the number of calls and of inputs, then each call's inputs
and eager PyTorch's output. A tensor is its lw_dtype, rank, dims, and data padded to a whole word.
"""

import struct
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lanewise
from lanewise import fp6

WIDTH, HEAD, SLOTS = 32, 16, 24
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int64: 4}
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
CONFIGS = {
    "int8": Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0)),
    "int4": Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)),
    "int4w": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "fp6": fp6.Fp6WeightOnlyConfig("e2m3", scaling="mx"),
}


def heads(x):
    return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 7)
        self.shapes = ({1: torch.export.Dim("length", min=2, max=64)},)
        self.calls = [(torch.randn(1, length, WIDTH),) for length in (5, 19, 2)]

    def forward(self, x):
        mixed = F.scaled_dot_product_attention(*(heads(f(x)) for f in (self.q, self.k, self.v)))
        x = self.norms[0](x + self.o(mixed.transpose(1, 2).flatten(2)))
        return self.head(self.norms[1](x + self.mlp(x)))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.widen = nn.Sequential(nn.Conv2d(8, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.head = nn.Linear(32, 21)
        self.shapes = ({0: torch.export.Dim("batch", min=1, max=8)},)
        self.calls = [(torch.randn(batch, 3, 11, 13),) for batch in (2, 1)]

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.widen(x + self.depthwise(x)).flatten(1))


class Decoder(nn.Module):
    """One layer with rotary positions, grouped heads, a gated MLP and a cache."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(23, WIDTH)
        self.q, self.k, self.v, self.o = (
            nn.Linear(WIDTH, size, bias=False) for size in (WIDTH, HEAD, HEAD, WIDTH)
        )
        self.gate, self.up = (nn.Linear(WIDTH, 64, bias=False) for _ in range(2))
        self.down, self.head = nn.Linear(64, WIDTH, bias=False), nn.Linear(WIDTH, 23, bias=False)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, eps=1e-5) for _ in range(3))
        angles = torch.arange(SLOTS)[:, None] * 100 ** -torch.linspace(0, 1, HEAD // 2).repeat(2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("keys", torch.zeros(1, 1, SLOTS, HEAD))
        self.register_buffer("values", torch.zeros(1, 1, SLOTS, HEAD))
        length = torch.export.Dim("length", min=1, max=SLOTS - 1)
        self.shapes = ({1: length}, {0: length})
        spans = (torch.arange(9), torch.tensor([9]), torch.tensor([10]))
        self.calls = [(torch.randint(23, (1, len(span))), span) for span in spans]

    def rotate(self, x, positions):
        turned = torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
        return x * self.cos[positions] + turned * self.sin[positions]

    def forward(self, tokens, positions):
        x = self.embed(tokens)
        q, k, v = (heads(f(self.norms[0](x))) for f in (self.q, self.k, self.v))
        self.keys.index_copy_(2, positions, self.rotate(k, positions))
        self.values.index_copy_(2, positions, v)
        mask = torch.arange(SLOTS) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(
            self.rotate(q, positions), self.keys, self.values, mask, enable_gqa=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        y = self.norms[1](x)
        return self.head(self.norms[2](x + self.down(F.silu(self.gate(y)) * self.up(y))))


def quantize_statically(model):
    module = torch.export.export(model, model.calls[0], dynamic_shapes=model.shapes).module()
    config = get_symmetric_quantization_config(is_per_channel=True)
    observed = prepare_pt2e(module, XNNPACKQuantizer().set_global(config))
    for inputs in model.calls:
        observed(*inputs)
    return convert_pt2e(observed)


def encode(tensor):
    data = tensor.contiguous().view(torch.uint8).numpy().tobytes()
    header = struct.pack(f"<{2 + tensor.dim()}q", DTYPES[tensor.dtype], tensor.dim(), *tensor.shape)
    return header + data + bytes(-len(data) % 8)


def cast(inputs, dtype):
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def make(folder, architecture, name):
    torch.manual_seed(0)
    model = architecture().eval()
    dtype = HALVES.get(name, torch.float32)
    shapes, calls = model.shapes, [cast(inputs, dtype) for inputs in model.calls]
    if architecture is Cnn and name == "int8":
        model = quantize_statically(model)
    elif name in CONFIGS:
        quantize_(model, CONFIGS[name])
    else:
        model.to(dtype)
    path = folder / f"{architecture.__name__.lower()}-{name}.lw"
    lanewise.compile(torch.export.export(model, calls[0], dynamic_shapes=shapes)).save(path)

    # The answers are those of the rounded weights and inputs, in fp32 arithmetic.
    reference = model.float() if name in HALVES else model
    record = struct.pack("<2q", len(calls), len(calls[0]))
    for inputs in calls:
        record += b"".join(map(encode, (*inputs, reference(*cast(inputs, torch.float32)))))
    path.with_suffix(".calls").write_bytes(record)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for architecture in (Transformer, Cnn, Decoder):
        for name in ("fp32", *HALVES, *CONFIGS):
            make(Path(sys.argv[1]), architecture, name)
