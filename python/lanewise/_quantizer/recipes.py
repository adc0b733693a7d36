"""Which of a model's parameters are quantized, and to what."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lanewise._quantizer import rotation
from lanewise._quantizer.weights import FP6, INT4, INT5, INT6, INT8, Format

_LEAST_OUTPUTS = 16  # a layer with fewer, such as a classifier, would be mostly padding
_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Recipe:
    widening: Format  # layers with at least twice as many outputs as inputs: an MLP's first
    narrowing: Format  # the reverse, back to the model's width: an MLP's last
    other: Format
    table: Format  # the tokens' embedding, and the output layer
    rotated_output: Format | None = None  # in its place, for an output layer that is rotated
    most_blocks: int = 1  # in a group of any other rotated layer


RECIPES = {
    "int8": Recipe(INT8, INT8, INT8, INT8),
    "fp6": Recipe(FP6, FP6, FP6, INT8),
    "int5": Recipe(INT5, INT6, INT5, INT6),
    "mixed": Recipe(INT4, INT5, INT5, INT6),
    "int4": Recipe(INT4, INT4, INT4, INT6, rotated_output=INT5, most_blocks=4),
}


@dataclass(frozen=True, eq=False)
class Matrix:
    """A parameter to quantize: one layer's weight, or one for each of some experts."""

    names: list[str]
    shape: tuple[int, ...]
    transposed: bool  # the last axis is the outputs
    format: Format
    rotated_format: Format | None  # if calibration reaches it, and so rotates it
    is_output: bool  # it gives the logits

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    def stacked(self, parameter: Tensor) -> Tensor:
        """As [experts, outputs, inputs]."""
        return (parameter.mT if self.transposed else parameter).detach()[
            (None,) * (3 - parameter.ndim)
        ]


def _layer_weights(model: nn.Module) -> Iterator[tuple[Tensor, bool]]:
    """Each with whether it is transposed. A router's choices are too easily changed to round it."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "gate" or "router" in name:
            continue
        if isinstance(module, nn.Linear | Conv1D):
            yield module.weight, isinstance(module, Conv1D)
        for own_name, parameter in module.named_parameters(recurse=False):
            if own_name in _EXPERTS and parameter.ndim == 3 and hasattr(module, "is_transposed"):
                yield parameter, bool(module.is_transposed)


def _token_tables(model: Any) -> list[Tensor]:
    """An encoder-decoder may have two. Tables of positions stay floats."""
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return [table.weight for table in tables if table.num_embeddings == vocabulary]


def _in_blocks(format: Format, inputs: int, most_blocks: int) -> Format | None:
    """With the largest groups that divide a row, or None if that cannot be rotated."""
    sizes = (blocks * rotation.BLOCK for blocks in range(most_blocks, 0, -1))
    group = next((size for size in sizes if inputs % size == 0), None)
    return replace(format, group=group) if group and format.group else None


def find_matrices(model: Any, recipe: Recipe) -> list[Matrix]:
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    output = getattr(model.get_output_embeddings(), "weight", None)
    tables = dict.fromkeys(_token_tables(model), False)
    width = getattr(model.config.get_text_config(), "hidden_size", None)
    matrices = []
    for weight, transposed in (tables | dict(_layer_weights(model))).items():
        outputs, inputs = (weight.mT if transposed else weight).shape[-2:]
        if weight not in names or outputs < _LEAST_OUTPUTS or inputs == 0:
            continue
        if weight in tables or weight is output:
            format = recipe.table
        elif outputs == width and inputs >= 2 * outputs:
            format = recipe.narrowing
        else:
            format = recipe.widening if outputs >= 2 * inputs else recipe.other
        if weight is output:
            rotated = _in_blocks(recipe.rotated_output or format, inputs, 1)
        else:  # experts are stacked as one matrix, so they cannot each have a rotation
            rotated = _in_blocks(format, inputs, recipe.most_blocks) if weight.ndim == 2 else None
        shape = tuple(weight.shape)
        matrices.append(Matrix(names[weight], shape, transposed, format, rotated, weight is output))
    return matrices
