"""Programs that are exported under autocast, or that use it themselves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lanewise
from helpers import Fn, export, lower


def island(x, layer):
    y = layer(x)
    with torch.autocast("cpu", enabled=False):
        return y, layer(y.float())


def own_block(x, layer):
    with torch.autocast("cpu", torch.float16):
        return layer(x)


MODULES = {
    "layers": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(6, 4)),
    "back to fp32": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReflectionPad2d(1)),
    "attention": lambda: Fn(lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0])),
    "composite": lambda: Fn(lambda x: torch.einsum("bcij,bckj->bik", x, x) / 24),
    "expanded": lambda: Fn(lambda x: F.grid_sample(x @ x.mT / 8, x[..., :2], align_corners=True)),
    "fp32 island": lambda: Fn(island, layer=nn.Linear(8, 8)),
    "own block": lambda: Fn(own_block, layer=nn.Linear(8, 8)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODULES)
@torch.no_grad()
def test_the_casts_are_eagers(name, dtype):
    module, x = MODULES[name]().eval(), torch.randn(2, 3, 8, 8)
    with torch.autocast("cpu", dtype):
        exported, expected = export(module, (x,)), module(x)
    error = 2 * torch.finfo(dtype).eps
    assert_close(lanewise.compile(exported)(x), expected, rtol=error, atol=error)


def test_a_weight_is_cast_once():
    layer, x = nn.Linear(64, 64), torch.randn(2, 64)
    with torch.autocast("cpu"):
        exported = export(layer, (x,))
    lowered = lower(exported, engines="simd,fallback")
    lowered.assert_ran("linear", "simd", "bf16")
    assert [step.op for step in lowered.steps] == ["cast", "linear"]


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_what_cannot_be_restored_names_autocast(given):
    with torch.autocast("cpu"):
        exported = export(nn.RNN(8, 8), (torch.randn(3, 2, 8, dtype=given),))
    with pytest.raises(lanewise.Error, match="exported under torch.autocast"):
        lanewise.compile(exported)
