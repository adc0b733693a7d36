"""Runs Paddle inference models, float and quantized, without Paddle. See docs/paddle.md."""

import os
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from lanewise._runtime import Option
from lanewise.paddle._model import PaddleModel

__all__ = ["load"]


def load(path: str | os.PathLike[str], **options: Option) -> Callable[..., list[NDArray[Any]]]:
    """Loads a .json or .pdmodel file, and the .pdiparams file of the same name.

    `path` may also be their folder, or their name without the suffix.

    The result takes a NumPy array for each of the model's inputs, and returns a list of arrays.
    """
    return PaddleModel(path, options)
