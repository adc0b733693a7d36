"""torchao's int8 configs that apply their scales after an integer product."""

import pytest
import torch
from torch import nn
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    Int8StaticActivationInt8WeightConfig,
    MappingType,
    PerRow,
    PerTensor,
    quantize_,
)

from helpers import check, check_compiled

ROWS = 9


def static(granularity, shape, asymmetric=False):
    return Int8StaticActivationInt8WeightConfig(
        act_quant_scale=0.02 + torch.rand(shape) / 50,
        act_quant_zero_point=torch.randint(-9, 9, shape, dtype=torch.int8) if asymmetric else None,
        act_mapping_type=MappingType.ASYMMETRIC if asymmetric else MappingType.SYMMETRIC,
        granularity=granularity,
    )


CONFIGS = {
    "tensor": lambda: static(PerTensor(), (1, 1, 1)),
    "tensor-asymmetric": lambda: static([PerTensor(), PerRow()], (1, 1, 1), asymmetric=True),
    "rows": lambda: static(PerRow(), (1, ROWS, 1)),
    "rows-asymmetric": lambda: static(PerRow(), (1, ROWS, 1), asymmetric=True),
    "dynamic-asymmetric": lambda: Int8DynamicActivationInt8WeightConfig(
        act_mapping_type=MappingType.ASYMMETRIC
    ),
}


@pytest.fixture(autouse=True)
def _without_onednn():
    """Its int8 products saturate on a CPU without VNNI."""
    with torch.backends.mkldnn.flags(enabled=False):
        yield


def layer(name, depth, dtype=torch.float32):
    module = nn.Sequential(nn.Linear(depth, 200, dtype=dtype))
    quantize_(module, CONFIGS[name]())
    return module, (torch.randn(1, ROWS, depth, dtype=dtype) + 0.5,)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    ("route", "depth", "dtype"),
    [("compile", 800, torch.float32), ("executorch", 40, torch.bfloat16)],
    ids=str,
)
def test_the_product_runs_on_an_int8_kernel(name, route, depth, dtype):
    error = max(2 * torch.finfo(dtype).eps, 2e-5)
    options = {"route": route, "engines": "simd,fallback", "rtol": error, "atol": error}
    lowered = check(*layer(name, depth, dtype), **options)
    lowered.assert_ran("linear", "simd", "int8.dynamic" if "dynamic" in name else "int8.static")
    assert {step.engine for step in lowered.steps if step.op != "dequantize"} == {"simd"}


@pytest.mark.parametrize("name", ["tensor-asymmetric", "dynamic-asymmetric"])
def test_torch_compile_does_the_same(name):
    kernels = check_compiled(*layer(name, 40), rtol=2e-5, atol=2e-5)
    assert any(op == "linear" and engine != "fallback" for op, engine, _ in kernels)
