"""Notices when weights that a model has packed are changed."""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lanewise._compat import after_loading, has_storage, is_traceable_wrapper_subclass, write_count

# Weights up to these sizes in bytes are compared in full.
_WHOLE = 4096
_WHOLE_VECTOR = 1 << 20
_SAMPLES = 16

# When each watched storage was last written by an optimizer or a state dict.
_written: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()
_clock = itertools.count(1)
_last_write = 0
# A step under torch.compile can say no more than that it happened, without breaking its graph.
_has_traced_step = False
_last_traced_step = 0


def _is_compared_whole(tensor: torch.Tensor) -> bool:
    is_vector = tensor.dim() == 1 and tensor.is_floating_point()
    return tensor.nbytes <= (_WHOLE_VECTOR if is_vector else _WHOLE)


def _sample(tensor: torch.Tensor) -> memoryview:
    """A live view of some of the tensor's bytes."""
    span = sum(
        (dim - 1) * stride for dim, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    size = (span + 1) * tensor.element_size() if tensor.numel() else 0
    if size <= _WHOLE or _is_compared_whole(tensor):
        return memoryview((ctypes.c_char * size).from_address(tensor.data_ptr()))
    words = memoryview((ctypes.c_uint64 * (size // 8)).from_address(tensor.data_ptr()))
    return words[:: (len(words) - 1) // (_SAMPLES - 1)]


def hides_writes(tensor: torch.Tensor) -> bool:
    """Whether an ordinary write to part of the tensor can escape a Watch."""
    return tensor.is_inference() and not _is_compared_whole(tensor)


class Watch:
    """Torch counts most writes. For the rest, this samples the contents, and listens."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        if tensors:
            _listen()
        for tensor in tensors:
            _written.setdefault(tensor.untyped_storage(), 0)
        self._unwritten_at = _now()
        self._probes = [(i, not t.is_inference(), _sample(t)) for i, t in enumerate(tensors)]
        self._marks = self._mark(tensors)

    def changed(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Which of the tensors differ. They must lie where the first ones did."""
        marks, now = self._mark(tensors), _now()
        if marks == self._marks and now == self._unwritten_at:
            return []
        found = [
            index
            for index, (tensor, mark) in enumerate(zip(tensors, marks, strict=True))
            if mark != self._marks[index]
            or _written.get(tensor.untyped_storage(), 0) > self._unwritten_at
            or (tensor.requires_grad and _last_traced_step > self._unwritten_at)
        ]
        if not found:
            self._unwritten_at = now
        return found

    def _mark(self, tensors: Sequence[torch.Tensor]) -> list[tuple[int, bytes]]:
        return [
            (counted and write_count(tensors[index]), sample.tobytes())
            for index, counted, sample in self._probes
        ]


def _now() -> int:
    """When the last write was reported."""
    global _has_traced_step, _last_traced_step, _last_write
    if _has_traced_step:
        _last_traced_step = _last_write = next(_clock)
        _has_traced_step = False
    return _last_write


def _report(tensors: Iterable[torch.Tensor]) -> None:
    global _last_write
    for tensor in tensors:
        if is_traceable_wrapper_subclass(tensor):
            parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            _report(part for part in parts if isinstance(part, torch.Tensor))
        elif not torch.nn.parameter.is_lazy(tensor) and has_storage(tensor):
            storage = tensor.untyped_storage()
            if storage in _written:
                _written[storage] = _last_write = next(_clock)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    global _has_traced_step
    if torch.compiler.is_compiling():
        _has_traced_step = True
    elif _written:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        _report(p for p in parameters if p.requires_grad or p.grad is not None)


@functools.cache
def _listen() -> None:
    """Torch counts no write by a fused optimizer, nor to an inference tensor or a subclass's parts.

    It has no global hook for loading, and a hook on a module would end up in the module's pickles.
    """
    register_optimizer_step_post_hook(_after_step)
    after_loading(_report)
