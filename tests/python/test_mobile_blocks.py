"""The blocks of mobile networks, as torchvision and timm write them, against float64."""

import copy

import pytest
import torch
from timm.models._efficientnet_blocks import InvertedResidual, SqueezeExcite
from torch import nn
from torch.export import Dim
from torchvision.models import efficientnet, mobilenetv3

import lanewise

BLOCKS = {
    "mobilenet": lambda: mobilenetv3.InvertedResidual(
        mobilenetv3.InvertedResidualConfig(16, 5, 72, 16, True, "HS", 1, 1, 1.0), nn.BatchNorm2d
    ),
    "efficientnet": lambda: efficientnet.MBConv(
        efficientnet.MBConvConfig(6, 3, 1, 16, 16, 1), 0.0, nn.BatchNorm2d
    ),
    "timm": lambda: InvertedResidual(16, 16, exp_ratio=3, se_layer=SqueezeExcite),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_four_steps_at_any_size(name):
    block = BLOCKS[name]().eval()
    for norm in (module for module in block.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
    sizes = {0: Dim("batch", max=8), 2: Dim("height", max=200), 3: Dim("width", max=200)}
    exported = torch.export.export(block, (torch.randn(2, 16, 9, 11),), dynamic_shapes=(sizes,))

    explained = str(lanewise.explain(exported, "avx2", nodes=True))
    assert "conv_depthwise.f32.sliding.avx2" in explained
    assert "conv.f32.scaled.direct.avx2" in explained
    assert "reduce.f32" not in explained
    assert "elementwise" not in explained

    compiled, exact = lanewise.compile(exported), copy.deepcopy(block).double()
    for shape in (1, 16, 14, 14), (3, 16, 2, 5), (1, 16, 40, 150):
        x = torch.randn(shape)
        with torch.no_grad():
            torch.testing.assert_close(
                compiled(x).double(), exact(x.double()), rtol=1e-5, atol=1e-5
            )


def test_a_block_is_fused_once_the_matrix_unit_is_turned_off(monkeypatch):
    monkeypatch.delenv("LANEWISE_TUNING")
    exported = torch.export.export(BLOCKS["timm"]().eval(), (torch.randn(1, 16, 14, 14),))
    for pick, fused in ("on", False), ("off", True):
        options = {"engines": "simd,fallback", "tuning": f"float_matrix:{pick}"}
        explained = str(lanewise.explain(exported, "apple-m4", nodes=True, **options))
        assert ("conv_depthwise" in explained, "scaled.direct" in explained) == (fused, fused)
