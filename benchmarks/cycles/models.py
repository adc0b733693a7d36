"""Exports the models whose cycles are counted: python -m benchmarks.cycles.models FOLDER NAME...

NAME.lw is the graph, NAME.input its input's bytes, and NAME.expected eager PyTorch's output, from
fp32 arithmetic on the rounded weights.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lanewise
from benchmarks import formats

_WIDTH, _HEADS = 384, 12
_LINEAR_FORMATS = {
    "int8": "8da8w",
    "int4": "8da4w",
    "int8w": "int8",
    "int4w": "int4",
    "fp6": "fp6-e2m3",
}


class _Encoder(nn.Module):
    """One layer of MiniLM."""

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH), nn.Linear(4 * _WIDTH, _WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            f(x).unflatten(-1, (_HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = self.first_norm(x + self.o(mixed))
        y: Tensor = self.second_norm(x + self.down(F.gelu(self.up(x))))
        return y


class _Convolution(nn.Module):
    """Takes and gives channels last, as within a network, so that no transposition is counted."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x.permute(0, 3, 1, 2))
        return y.permute(0, 2, 3, 1)


def _export(folder: Path, name: str) -> None:
    architecture, format_ = name.split("-")
    torch.manual_seed(0)
    shapes = {"encoder": (1, 64, _WIDTH), "row": (1, 1, _WIDTH), "conv": (1, 56, 56, 64)}
    dtype = formats.dtype(format_)
    x = torch.randn(shapes[architecture]).to(dtype)
    model: nn.Module = (_Convolution() if architecture == "conv" else _Encoder()).eval().to(dtype)
    if name == "conv-int8":
        model = formats.quantize_statically(model, [x], x)
    elif format_ in _LINEAR_FORMATS:
        formats.quantize_linears(model, _LINEAR_FORMATS[format_])
    compiled = lanewise.compile(torch.export.export(model, (x,)))
    (folder / f"{name}.input").write_bytes(x.view(torch.uint8).numpy().tobytes())
    expected = (model if dtype == torch.float32 else model.float())(x.float())
    (folder / f"{name}.expected").write_bytes(expected.numpy().tobytes())
    compiled.save(folder / f"{name}.lw")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for model_name in sys.argv[2:]:
        _export(Path(sys.argv[1]), model_name)
