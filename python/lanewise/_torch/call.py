"""Runs a model on torch tensors, where they lie."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from lanewise import _locks
from lanewise._aten.nodes import FROM_TORCH, HELD_AS, TORCH_TYPES
from lanewise._graph import DType
from lanewise._library import Error, Tensor
from lanewise._runtime import Model, Options, describe, within_cpu_quota
from lanewise._torch.guards import Guard

Order = Sequence[int] | None  # a tensor's axes from outermost to innermost; None is row-major


def with_torchs_threads(options: Options) -> Options:
    """Fills in the thread count, unless the user has given one."""
    if options.get("threads") is not None:
        return options
    return {**options, "threads": within_cpu_quota(torch.get_num_threads())}


def order_of(example: torch.Tensor) -> Order:
    """How eager PyTorch lays out the tensor that `example` stands for."""
    hints = [s if isinstance(s, int) else s.node.hint for s in example.stride()]
    if any(not hint for hint in hints):
        return None
    order = sorted(range(example.dim()), key=lambda axis: -hints[axis])
    return None if order == sorted(order) else order


def held_types(examples: Sequence[object]) -> dict[int, torch.dtype]:
    """By position, the types of the tensors that a graph holds as another type."""
    types = (getattr(example, "dtype", None) for example in examples)
    return {index: dtype for index, dtype in enumerate(types) if dtype and dtype in HELD_AS}


def _as_held(index: int, argument: object, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(argument, torch.Tensor) or argument.dtype != dtype:
        found = getattr(argument, "dtype", type(argument).__name__)
        raise Error(f"input {index} is {found}, but the model takes {dtype}")
    if dtype.is_complex:
        return torch.view_as_real(argument.detach().resolve_conj())
    return argument.view(TORCH_TYPES[HELD_AS[dtype]])


def _strides(dims: Sequence[int], order: Order) -> list[int]:
    strides, step = [0] * len(dims), 1
    for axis in reversed(order or range(len(dims))):
        strides[axis], step = step, step * max(dims[axis], 1)
    return strides


class Call:
    """Describes its arguments again only when their shapes, strides or types change.

    `held` are the held_types of the inputs, and of the results.
    """

    def __init__(
        self,
        model: Model,
        orders: Sequence[Order],
        guards: Sequence[Guard] = (),
        held: Sequence[dict[int, torch.dtype]] = ({}, {}),
    ) -> None:
        self._held_inputs, self._held_results = held
        self.model = model
        self._orders = orders
        self._guards = guards
        self._ranks = [len(found.smallest) for found in model.inputs()]
        self._lock = _locks.lock()
        self._signature: object = None
        self._inputs = (Tensor * model.input_count)()
        self._input_views = list(self._inputs)
        self._integers = (ctypes.c_int64 * model.input_count)()

    def __call__(
        self, arguments: Sequence[Any], weights: Sequence[torch.Tensor] = ()
    ) -> list[torch.Tensor]:
        """`weights` are the last inputs. They are described again only when they move."""
        if self._held_inputs and len(arguments) + len(weights) == len(self._inputs):
            arguments, weights = [*arguments, *weights], ()
            for index, dtype in self._held_inputs.items():
                arguments[index] = _as_held(index, arguments[index], dtype)
        # Plain loops, because this is most of a small model's time.
        addresses, results = [], []
        signature: list[object] = []
        try:
            for index, a in enumerate(arguments):
                if isinstance(a, torch.Tensor):
                    addresses.append((index, a.data_ptr()))
                    signature.append((a.shape, a.stride(), a.dtype, a.is_cpu, a.is_neg()))
                else:
                    signature.append((type(a), a))
            if weights:
                signature += map(torch.Tensor.data_ptr, weights)
        except RuntimeError as error:
            raise Error("inputs must be dense tensors") from error
        with self._lock:
            if signature != self._signature:
                self._signature = None
                self._prepare([*arguments, *weights])
                self._signature = signature
            for index, address in addresses:
                self._input_views[index].data = address
            if self._outputs is None:
                return self.model.run_allocating(self._inputs, self._new_result)
            for view, allocate, dims, strides in self._results:
                result = allocate(dims, strides)
                view.data = result.data_ptr()
                results.append(result)
            self.model.run(self._inputs, self._outputs)
        return results

    def shapes(self) -> list[list[int]]:
        """Of the inputs in the last call, or none if they were refused."""
        with self._lock:
            views = self._input_views if self._signature is not None else []
            return [view.dims[: view.rank] for view in views]

    def _prepare(self, arguments: Sequence[Any]) -> None:
        for index, argument in enumerate(arguments):
            self._describe(index, argument)
        self._outputs = self.model.known_outputs(self._inputs)
        for guard in self._guards:
            guard.check(arguments)
        self._results = []
        for index, view in enumerate(self._outputs or ()):
            blank = torch.empty(0, dtype=self._type_of(index, view), device="cpu")
            self._results.append((view, blank.new_empty_strided, *self._lay_out(index, view)))

    def _type_of(self, index: int, view: Tensor) -> torch.dtype:
        return self._held_results.get(index, TORCH_TYPES[view.dtype])

    def _lay_out(self, index: int, view: Tensor) -> tuple[list[int], list[int]]:
        """Gives an output eager's order of axes, and returns its dims and strides."""
        is_complex = self._type_of(index, view).is_complex
        dims, order = view.dims[: view.rank - is_complex], self._orders[index]
        strides = _strides(dims, order)
        if order and is_complex:
            describe(view, view.dtype, [*dims, 2], [*(2 * stride for stride in strides), 1])
        elif order:
            describe(view, view.dtype, dims, strides)
        return dims, strides

    def _new_result(self, index: int, view: Tensor) -> torch.Tensor:
        dims, strides = self._lay_out(index, view)
        result = torch.empty_strided(dims, strides, dtype=self._type_of(index, view), device="cpu")
        view.data = result.data_ptr()
        return result

    def _describe(self, index: int, argument: object) -> None:
        view = self._input_views[index]
        if isinstance(argument, int):
            self._integers[index] = argument
            if self._integers[index] != argument:  # ctypes wraps it silently
                raise Error(f"input {index} is {argument}, which does not fit in 64 bits")
            describe(view, DType.I64, [0, argument] if self._ranks[index] == 2 else [])
            view.data = ctypes.addressof(self._integers) + index * ctypes.sizeof(ctypes.c_int64)
        elif not isinstance(argument, torch.Tensor):
            raise Error(f"input {index} is a {type(argument).__name__}, not a tensor")
        elif not argument.is_cpu:
            raise Error(f"input {index} is on {argument.device}, not on the CPU")
        elif argument.dtype in HELD_AS:
            raise Error(f"input {index} is {argument.dtype}, which the model does not take")
        elif argument.dtype not in FROM_TORCH:
            raise Error(f"input {index} is {argument.dtype}, which Lanewise does not have")
        elif argument.is_neg():
            raise Error(f"input {index} is a negated view; pass its resolve_neg()")
        else:
            strides = None if argument.is_contiguous() else argument.stride()
            describe(view, FROM_TORCH[argument.dtype], argument.shape, strides)
            view.data = argument.data_ptr()
