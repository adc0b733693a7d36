"""torchvision's detectors, in a form that torch.export can trace."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torchvision
from torch import Tensor, nn


def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """As torchvision's, which cannot be traced because it branches on the number of boxes."""
    extent = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    kept: Tensor = torchvision.ops.nms(boxes + classes[:, None] * extent, scores, threshold)
    return kept


def _length(x: Any) -> Any:
    """Python's len wants a plain number, which a size from data is not."""
    return x.shape[0] if isinstance(x, Tensor) else len(x)


@contextmanager
def traceable() -> Iterator[None]:
    with (
        mock.patch("torchvision.ops.boxes.batched_nms", batched_nms),
        mock.patch("torchvision.ops.poolers.len", _length, create=True),
    ):
        yield


class Detector(nn.Module):
    """Takes one image, and gives scores, boxes and labels. Eager runs torchvision's own code."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        with traceable() if torch.compiler.is_exporting() else nullcontext():
            (found,) = self.inner([image])
        return found.pop("scores"), *found.values()
