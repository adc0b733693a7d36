"""Notices when weights that a model has packed are changed."""

import ctypes
from collections.abc import Sequence

import torch

_WHOLE = 4096  # bytes: smaller weights are compared in full
_SAMPLES = 16


def _sample(tensor: torch.Tensor) -> memoryview:
    """A live view of some of the tensor's bytes."""
    span = sum(
        (dim - 1) * stride for dim, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    size = (span + 1) * tensor.element_size() if tensor.numel() else 0
    if size <= _WHOLE:
        return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()))
    words = memoryview((ctypes.c_uint64 * (size // 8)).from_address(tensor.data_ptr()))
    return words[:: (len(words) - 1) // (_SAMPLES - 1)]


def hides_writes(tensor: torch.Tensor) -> bool:
    """Whether an ordinary write to part of the tensor can escape a Watch."""
    return tensor.is_inference() and tensor.nbytes > _WHOLE


class Watch:
    """Torch counts writes, but not those through `.data`, so this samples the contents too."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._samples = [_sample(tensor) for tensor in tensors]
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._marks = self._mark(tensors)

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Which of the tensors differ. They must lie where the first ones did."""
        marks = self._mark(tensors)
        if marks == self._marks:
            return []
        return [index for index, mark in enumerate(marks) if mark != self._marks[index]]

    def _mark(self, tensors: Sequence[torch.Tensor]) -> list[tuple[int, bytes]]:
        return [
            (counted and tensor._version, sample.tobytes())
            for tensor, counted, sample in zip(tensors, self._counted, self._samples, strict=True)
        ]
