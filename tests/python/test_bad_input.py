"""Bad data and damaged programs are errors on each PyTorch route, and the model lives on."""

import random

import pytest
import torch
import torch.nn.functional as F
from executorch.runtime import Runtime
from torch import nn
from torch.testing import assert_close

import lanewise
from helpers import export, lower

# Each takes a 4 x 5 matrix and two integers, of which the second may be the bad one.
FAULTS = [
    (lambda x, i: F.embedding(i, x), -1, "index -1 is out of range for axis 0, of size 4"),
    (lambda x, i: x[:, i], 5, "index 5 is out of range for axis 1, of size 5"),
    (lambda x, i: x.index_put((i,), x[0]), -5, "index -5 is out of range"),
    (lambda x, i: x.index_add(0, i, x[:2]), -(2**63), f"index {-(2**63)} is out of range"),
    (lambda x, i: x.gather(0, i[None]), 2**40, f"index {2**40} is out of range"),
    (lambda x, i: x.scatter(1, i[None], 1.0), 7, "index 7 is out of range"),
    (lambda x, i: x.long()[:, :2] % i, 0, "integer division by zero"),
    (lambda x, i: x.long()[:, :2].fmod(i), 0, "integer division by zero"),
    (lambda x, i: x.int()[:, :2] // i.int(), 0, "integer division by zero"),
    (lambda x, i: torch.div(9, i, rounding_mode="trunc"), 0, "integer division by zero"),
]


def every_fault(x, *integers):
    return [function(x, i) for (function, _, _), i in zip(FAULTS, integers, strict=True)]


@pytest.mark.parametrize("route", ["compile", "executorch", "dynamo"])
def test_bad_data_is_an_error_and_the_model_lives(route):
    x, good = torch.randn(4, 5) * 9, [torch.tensor([1, 2]) for _ in FAULTS]
    if route == "dynamo":
        run = torch.compile(every_fault, backend="lanewise", fullgraph=True)
    else:
        run = lower(export(every_fault, (x, *good)), route)
    error = RuntimeError if route == "executorch" else lanewise.Error
    for place, (_, bad, message) in enumerate(FAULTS):
        with pytest.raises(error, match=message):
            run(x, *good[:place], torch.tensor([1, bad]), *good[place + 1 :])
        assert_close(run(x, *good), every_fault(x, *good), rtol=0, atol=0)


@pytest.fixture(scope="module")
def lowered():
    """A program's bytes, where its stored graph lies in them, and a check of a copy's result."""
    module, x = nn.Sequential(nn.Linear(32, 16), nn.GELU()), torch.randn(2, 32)
    data = bytes(lower(export(module, (x,)), "executorch").program.buffer)
    start = data.index(b"LANEWISE")
    length = int.from_bytes(data[start + 16 : start + 24], "little")

    def check(copy):
        program = Runtime.get().load_program(bytes(copy))
        assert_close(program.load_method("forward").execute([x])[0], module(x))

    return data, range(start, start + length), check


@pytest.mark.parametrize(
    ("offset", "patch", "cause"),
    [(0, b"l", "not a"), (8, b"\x63", "version 99"), (18, b"\1", "truncated")],
)
def test_a_damaged_header_is_named(lowered, offset, patch, cause):
    data, graph, check = lowered
    at = graph[offset]
    with pytest.raises(RuntimeError, match=f"Lanewise: .*{cause}"):
        check(data[:at] + patch + data[at + 1 :])
    check(data)


def test_a_flipped_bit_in_the_graph_is_refused_or_harmless(lowered):
    data, graph, check = lowered
    chance, refused = random.Random(0), 0
    for at in graph:
        copy = bytearray(data)
        copy[at] ^= 1 << chance.randrange(8)
        try:
            check(copy)
        except RuntimeError as error:
            assert "Lanewise: " in str(error)
            refused += 1
    assert refused > 0.9 * len(graph)  # the rest is padding
    check(data)


def test_a_lost_or_damaged_weight_is_named(lowered):
    data, _, check = lowered
    assert data.count(b"lw.") == 1
    with pytest.raises(RuntimeError, match="Lanewise: .*weight"):
        check(data.replace(b"lw.", b"xx."))
    with pytest.raises(RuntimeError, match=r"weight lw\.\w+ is damaged"):
        check(data[:-1] + bytes([data[-1] ^ 1]))
    check(data)
