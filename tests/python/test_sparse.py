"""A convolution after a ReLU skips the zeros of its input."""

import math
import platform

import pytest
import torch
from torch import nn

from helpers import check

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has the method")
OURS = {"engines": "simd,fallback", "rtol": 1e-5, "atol": 1e-5}


def is_sparse(lowered):
    return [".sparse." in node.kernel for node in lowered.nodes if node.op == "conv"]


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.widen = nn.Conv2d(250, 128, 1), nn.Conv2d(128, 250, 1)
        self.middle = nn.Conv2d(128, 128, 3, stride=2, padding=1)
        self.shortcut = nn.Conv2d(250, 250, 1, stride=2)

    def forward(self, x):
        x = x.relu()
        return (self.widen(self.middle(self.narrow(x).relu()).relu()) + self.shortcut(x)).relu()


def test_any_share_of_zeros_is_right():
    x = torch.randn(2, 250, 9, 11)
    spoiled = x.clone()
    spoiled[0, 3, 4, 4] = math.nan
    calls = [(x,), (x + 9,), (x - 9,), (spoiled,)]
    assert is_sparse(check(Bottleneck(), *calls, **OURS)) == [True] * 4


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_zero_times_a_weight_that_is_not_finite_is_nan(value):
    layer = nn.Conv2d(64, 128, 1).requires_grad_(False)
    layer.weight[127, 63] = value
    lowered = check(nn.Sequential(nn.ReLU(), layer), (torch.randn(1, 64, 8, 8),), **OURS)
    assert is_sparse(lowered) == [False]
