"""How a model is exported for ExecuTorch's stock XNNPACK backend, to run at its best."""

import copy
from typing import Any

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import (
    get_transform_passes,
    get_xnnpack_edge_compile_config,
)
from torch import nn


def adapt(module: nn.Module) -> nn.Module:
    """A copy that avoids what the backend would leave to ExecuTorch's portable operators."""
    module = copy.deepcopy(module)
    layer: Any
    for layer in module.modules():
        if isinstance(layer, transformers.PreTrainedModel):
            # SDPA decomposes into a search for masked rows, which the backend cannot take.
            layer.set_attn_implementation("eager")
        elif isinstance(layer, nn.Conv1d | nn.Conv2d) and layer.weight.dtype == torch.bfloat16:
            # XNNPACK has no convolution in bf16.
            layer.float()
            layer.register_forward_pre_hook(lambda _, x: x[0].float())
            layer.register_forward_hook(lambda _, x, y: y.bfloat16())
    return module


def lowering_options() -> dict[str, Any]:
    """For `to_edge_transform_and_lower`."""
    return {
        "partitioner": [XnnpackPartitioner(enable_bf16=True)],
        "transform_passes": get_transform_passes(),
        "compile_config": get_xnnpack_edge_compile_config(),
    }
