"""Makes the tensors that a call writes its results to."""

import math
from collections.abc import Callable
from functools import partial

import torch

from lanewise._compat import empty_strided_cpu, reinterpret_tensor, storage_address, storage_users

# malloc recycles smaller blocks well, and larger ones are too much to hold between calls.
_RECYCLED_BYTES = range(64 << 10, (64 << 20) + 1)

Allocate = Callable[[], torch.Tensor]


def allocator(
    dims: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, recycles: bool
) -> Allocate:
    if recycles and math.prod(dims) * dtype.itemsize in _RECYCLED_BYTES:
        return _Recycler(dims, strides, dtype).allocate
    return partial(empty_strided_cpu, dims, strides, dtype)


class _Recycler:
    """Gives out the memory of an earlier result again, once nothing else refers to it.

    A large block from malloc is often out of the cache, or has yet to be paged in. Two are kept,
    because in `y = run(x)` the last result outlives the call.
    """

    def __init__(self, dims: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
        self._dims, self._strides, self._dtype = dims, strides, dtype
        self._kept: list[tuple[torch.Tensor, int, int]] = []

    def allocate(self) -> torch.Tensor:
        for block, storage, data in self._kept:
            # The data moves if it is resized, or shared with another process.
            if storage_users(storage) == 1 and block.data_ptr() == data:
                break
        else:
            block = empty_strided_cpu(self._dims, self._strides, self._dtype)
            self._kept = [(block, storage_address(block), block.data_ptr()), *self._kept[:1]]
        # Unlike a view, this has no base, and a version and an inference mode of its own.
        result: torch.Tensor = reinterpret_tensor(block, self._dims, self._strides, 0)
        return result
