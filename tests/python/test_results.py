"""What one call of a compiled program leaves for the next: descriptions, and results' memory."""

import pytest
import torch
from torch.utils import dlpack

import lanewise
from helpers import Fn, export

X = torch.arange(256 * 256.0).view(256, 256)


@pytest.fixture(name="run")
def negation():
    return lanewise.compile(export(Fn(torch.neg), (X,)))


def test_a_loop_takes_turns_between_two_blocks(run):
    addresses, others = set(), []
    for step in range(6):
        y = run(X + step)
        others.append(torch.empty_like(X))  # would take a block that was freed
        addresses.add(y.data_ptr())
        assert torch.equal(y, -(X + step))
    assert len(addresses) == 2


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda y: y, lambda y: y),
        (torch.Tensor.detach, lambda y: y),
        (lambda y: y.T, lambda y: y.T),
        (torch.Tensor.numpy, torch.from_numpy),
        (dlpack.to_dlpack, dlpack.from_dlpack),
        (torch.Tensor.untyped_storage, lambda s: torch.empty(0).set_(s).view_as(X)),
        (lambda y: (y * torch.ones_like(y).requires_grad_()).grad_fn, lambda f: f._saved_self),
    ],
)
def test_a_result_that_is_held_is_not_overwritten(run, hold, read):
    held = hold(run(X))
    for step in range(1, 4):
        run(X + step)
    assert torch.equal(read(held), -X)


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.share_memory_,
        torch.Tensor.requires_grad_,
        torch.Tensor.t_,
        lambda y: y.resize_(1 << 20),
        lambda y: y.untyped_storage().resize_(0),
    ],
)
def test_a_change_to_one_result_does_not_reach_the_next(run, change):
    change(run(X))
    y = run(X)
    assert torch.equal(y, -X)
    assert y.is_contiguous()
    assert (y.is_shared(), y.requires_grad, y._version, y._base) == (False, False, 0, None)
    assert y.untyped_storage().nbytes() == X.nbytes


def test_a_result_is_of_the_mode_of_its_own_call(run):
    for inference in (True, False, True):
        with torch.inference_mode(inference):
            assert run(X).is_inference() == inference


def test_an_input_that_differs_from_the_last_is_described_again(run):
    for x in (X, X.T, X[:1].expand_as(X), torch.nn.Parameter(X), X):
        assert torch.equal(run(x), -x)
    for x in (X.double(), X[1:], X.to("meta"), X.to_sparse(), torch._neg_view(X), 3, None):
        run(X)
        with pytest.raises(lanewise.Error):
            run(x)
