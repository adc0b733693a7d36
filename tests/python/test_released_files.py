"""Files of each stored format keep opening. Running this module writes such files to a folder."""

import pickle
import sys
from pathlib import Path

import pytest
import torch
from executorch.runtime import Runtime
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.testing import assert_close
from torchao.quantization import quantize_

import lanewise
import lanewise.executorch
from helpers import Fn, export, lower
from lanewise.fp6 import Fp6WeightOnlyConfig

FILES = Path(__file__).with_name("release_0_1")
FORMAT_2 = Path(__file__).with_name("format_2")
# E2M3 holds these exactly, and they are enough to be stored apart from the graph.
WEIGHT = torch.tensor([7.5, -1, 0.125, 2, 0]).repeat(64).view(10, 32)
X = torch.arange(128.0).view(4, 32)


def forward(x, weight):
    return (x @ weight.T).relu() if x.shape[0] % 2 == 0 else x


def guarded(x):
    torch._assert_async((x >= 0).all(), "nothing may be negative")
    return x[: torch.sym_int(x.shape[0] * 0.7)] * 2 if x.shape[0] % 2 == 0 else x


def looping(x, weight, layer):
    def step(i, y):
        return i + 1, torch.cond(i > 0, lambda y: y @ weight.T @ weight / 4096, torch.neg, (y,))

    y = torch.while_loop(lambda i, _: i < 3, step, (torch.zeros((), dtype=torch.int64), x / 99))[1]
    return scan(lambda total, row: (total + row, total * 2), y[0].clone(), layer(y)[0])[1]


def looping_module():
    layer = nn.LSTM(32, 16, bidirectional=True).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) % 7 / 8 - 0.375)
    return Fn(looping, weight=nn.Buffer(WEIGHT), layer=layer)


def write(folder):
    compiled = lanewise.compile(export(looping_module(), (X,)), threads=1)
    (folder / "looping.pickle").write_bytes(pickle.dumps(compiled))
    exported = export(guarded, (X,), ({0: Dim.AUTO},))
    (folder / "guarded.pickle").write_bytes(pickle.dumps(lanewise.compile(exported, threads=1)))
    exported = export(Fn(forward, weight=nn.Buffer(WEIGHT)), (X,), ({0: Dim.AUTO},))
    (folder / "compiled.pickle").write_bytes(pickle.dumps(lanewise.compile(exported, threads=1)))
    exported = export(Fn(forward, weight=nn.Buffer(WEIGHT)), (X,))
    lower(exported, "executorch", threads=1).program.save(str(folder / "program.pte"))
    layer = nn.Linear(32, 10, bias=False)
    layer.weight.data = WEIGHT
    quantize_(layer, Fp6WeightOnlyConfig("e2m3"))
    torch.save(layer.state_dict(), folder / "fp6.pt")


def test_a_pickle():
    compiled = pickle.loads((FILES / "compiled.pickle").read_bytes())
    assert_close(compiled(X[:2]), forward(X[:2], WEIGHT))
    with pytest.raises(lanewise.Error, match="exported on the condition"):
        compiled(X[:3])


def test_a_pickle_whose_graph_has_guards():
    compiled, x = pickle.loads((FORMAT_2 / "guarded.pickle").read_bytes()), torch.ones(90, 32)
    assert_close(compiled(x), guarded(x))
    with pytest.raises(lanewise.Error, match="exported on the condition"):
        compiled(x[:5])
    with pytest.raises(lanewise.Error, match="nothing may be negative"):
        compiled(-x)


def test_a_pickle_whose_graph_has_bodies():
    compiled = pickle.loads((FORMAT_2 / "looping.pickle").read_bytes())
    with torch.compiler.set_stance("force_eager"):
        assert_close(compiled(X), looping_module()(X))


def test_an_executorch_program():
    program = Runtime.get().load_program(FILES / "program.pte")
    assert_close(program.load_method("forward").execute([X]), [forward(X, WEIGHT)])


def test_an_fp6_checkpoint():
    assert torch.equal(torch.load(FILES / "fp6.pt")["weight"].dequantize(), WEIGHT)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
