"""Quantizes the weights of a transformers model, a layer at a time.

`recipes` says which weights get which format, `rotation` evens them out, `rounding` chooses scales
and codes by the inputs' `moments`, and `weights` holds the result. `stand_ins` runs a model without
holding its weights, for `writing`, in which it writes its own calibration text, and for
`calibration`, which rounds each layer as that reaches it.
"""

from typing import Any

import torch
from torch import Tensor

from lanewise._quantizer.calibration import Calibration, as_batch
from lanewise._quantizer.recipes import RECIPES, find_matrices
from lanewise._quantizer.stand_ins import Progress, Read, StandInModel
from lanewise._quantizer.weights import QuantizedWeight
from lanewise._quantizer.writing import write

__all__ = ["RECIPES", "QuantizedWeight", "quantize"]


@torch.no_grad()
def quantize(
    model: Any,
    weights: str,
    read: Read | None = None,
    tokens: Tensor | None = None,
    progress: Progress | None = None,
) -> dict[str, QuantizedWeight]:
    """The weights that the recipe quantizes, by name. Tied names share an object.

    `read` gives a parameter by its name, so the model's own may be on the meta device. A decoder is
    calibrated on `tokens`, or else on text that it writes. The model is left as it was.
    """
    if weights not in RECIPES:
        raise ValueError(f"unknown weights {weights!r}: use one of {', '.join(RECIPES)}")
    read, progress = read or model.get_parameter, progress or (lambda *_: None)
    matrices = find_matrices(model, RECIPES[weights])
    progress("Quantizing", 0, len(matrices))
    calibration = Calibration(matrices, read, progress)
    if _is_decoder(model) and any(matrix.format.group for matrix in matrices):
        runner = StandInModel(model, matrices, read)
        calibration.run(
            runner, write(runner, progress) if tokens is None else as_batch(model, tokens)
        )
    elif tokens is not None:
        raise ValueError("only a decoder in int4, int5 or mixed weights takes calibration text")
    return calibration.finish()


def _is_decoder(model: Any) -> bool:
    return bool(
        model.can_generate()
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )
