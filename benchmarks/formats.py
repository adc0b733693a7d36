"""How each number format is applied to a model, with torchao's own recipes."""

from collections.abc import Iterable
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import Tensor, nn
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

_INT4 = torch.int4  # type: ignore[attr-defined]


def dtype(name: str) -> torch.dtype:
    return {"fp16": torch.float16, "bf16": torch.bfloat16}.get(name, torch.float32)


def _linear_config(name: str) -> Any:
    if name.startswith("fp6"):
        from lanewise.fp6 import Fp6WeightOnlyConfig

        return Fp6WeightOnlyConfig("e3m2" if name == "fp6-e3m2" else "e2m3", scaling="row")
    dynamic, weight_only = Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig
    return {
        "8da8w": dynamic(weight_dtype=torch.int8, weight_granularity=PerAxis(0)),
        "8da4w": dynamic(weight_dtype=_INT4, weight_granularity=PerGroup(32)),
        "int8": weight_only(weight_dtype=torch.int8, granularity=PerAxis(0)),
        "int4": weight_only(weight_dtype=_INT4, granularity=PerGroup(32)),
    }[name]


def quantize_linears(model: nn.Module, name: str) -> None:
    quantize_(model, _linear_config(name))


def quantize_embeddings(model: nn.Module) -> None:
    quantize_(model, _linear_config("int8"), lambda module, _: isinstance(module, nn.Embedding))


def quantize_statically(model: nn.Module, samples: Iterable[Tensor], example: Tensor) -> nn.Module:
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(True))
    observed = prepare_pt2e(torch.export.export(model, (example,)).module(), quantizer)
    for sample in samples:
        observed(sample)
    converted: nn.Module = convert_pt2e(observed)
    return converted
