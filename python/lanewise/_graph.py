"""Builds a graph through the C API. base/attrs.h defines the ops. This needs no torch."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_double, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lanewise import _library
from lanewise._library import MAX_SIZE, Error, Status, call


class DType(enum.IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    F64 = 3
    I64 = 4
    I32 = 5
    I16 = 6
    I8 = 7
    U8 = 8
    BOOL = 9
    I4 = 10
    FP6_E2M3 = 11
    FP6_E3M2 = 12
    E8M0 = 13
    I5 = 14
    I6 = 15
    FP8_E4M3FN = 16
    FP8_E5M2 = 17
    FP8_E4M3FNUZ = 18
    FP8_E5M2FNUZ = 19

    @property
    def is_float(self) -> bool:
        return self in (DType.F32, DType.F16, DType.BF16, DType.F64)

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def is_fp8(self) -> bool:
        return self.name.startswith("FP8")


NUMPY_TYPES: dict[DType, np.dtype[Any]] = {
    DType.F32: np.dtype(np.float32),
    DType.F16: np.dtype(np.float16),
    DType.F64: np.dtype(np.float64),
    DType.I64: np.dtype(np.int64),
    DType.I32: np.dtype(np.int32),
    DType.I16: np.dtype(np.int16),
    DType.I8: np.dtype(np.int8),
    DType.U8: np.dtype(np.uint8),
    DType.BOOL: np.dtype(np.bool_),
}
FROM_NUMPY = {numpy_type: dtype for dtype, numpy_type in NUMPY_TYPES.items()}


@dataclass(frozen=True)
class Size:
    """An integer that depends on the inputs' shapes. Two that compare unequal may be equal."""

    graph: Graph
    handle: int

    def __add__(self, other: Dim) -> Dim:
        return self.graph.size("add", self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self.graph.size("sub", self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return self.graph.size("sub", other, self)

    def __mul__(self, other: Dim) -> Dim:
        return self.graph.size("mul", self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        return self.graph.size("div", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self.graph.size("div", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self.graph.size("mod", self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return self.graph.size("mod", other, self)

    def __neg__(self) -> Dim:
        return 0 - self

    __radd__ = __add__
    __rmul__ = __mul__

    def __index__(self) -> int:
        raise Error("a size that varies between calls must be fixed here", Status.UNSUPPORTED)


Dim: TypeAlias = int | Size
Number: TypeAlias = bool | int | float


class Value:
    """A tensor in a graph. Given a function for `id`, it joins the graph when first used."""

    def __init__(self, id: int | Callable[[], int], dtype: DType, shape: Sequence[Dim]) -> None:
        self._id = id
        self.dtype = dtype
        self.shape = tuple(shape)
        self.permutes: tuple[Value, Sequence[int]] | None = None  # what it is a permutation of

    @property
    def id(self) -> int:
        if callable(self._id):
            self._id = self._id()
        return self._id

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        dims = ", ".join("?" if isinstance(dim, Size) else str(dim) for dim in self.shape)
        return f"{self.dtype.name.lower()}[{dims}]"


Attribute: TypeAlias = str | Number | Size | Sequence[Number | Size] | None


def _handle(dim: Dim) -> int:
    if isinstance(dim, Size):
        return dim.handle
    if abs(dim) > MAX_SIZE:
        raise Error(f"{dim} is too large for a size", Status.UNSUPPORTED)
    return dim


def _handles(dims: Sequence[Dim]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(dims))(*map(_handle, dims))


def _attribute(name: str, value: Attribute) -> _library.Attr:
    """Fills every field that can hold `value`; the library reads the one that it needs."""
    if isinstance(value, str):
        return _library.Attr(name.encode(), value.encode())
    items: Sequence[Any] = value if isinstance(value, Sequence) else [value]
    attribute = _library.Attr(name.encode(), count=len(items))
    if any(isinstance(item, Value) for item in items):
        raise Error(f"`{name}` must not depend on a tensor's data", Status.UNSUPPORTED)
    if not any(isinstance(item, Size) for item in items):
        attribute.reals = (c_double * len(items))(*items)
    if all(isinstance(i, Size) or (not isinstance(i, float) and abs(i) <= MAX_SIZE) for i in items):
        attribute.ints = _handles(items)
    return attribute


class Graph:
    """Every method raises Error if the library refuses, and leaves the graph usable."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        self.name = ""  # given to the nodes that are added next
        self._borrowed: list[object] = []
        self._scalars: dict[tuple[DType, bytes], Value] = {}
        call("lw_graph_create", byref(self.handle))
        _library.own(self, "lw_graph_destroy", self.handle)

    def symbol(self, low: int = 0, high: int = MAX_SIZE) -> Dim:
        """A size that each call takes from the first input dimension that names it."""
        size = c_int64()
        call("lw_graph_add_symbol", self.handle, low, high, byref(size))
        return self._dim(size.value)

    def size(self, op: str, a: Dim, b: Dim) -> Dim:
        """Applies one of lw_graph_add_size's operations."""
        size = c_int64()
        call("lw_graph_add_size", self.handle, op.encode(), _handle(a), _handle(b), byref(size))
        return self._dim(size.value)

    def data_size(self, number: Value, low: Dim = 0, high: Dim = MAX_SIZE) -> Dim:
        """A size that each call takes from a tensor of one integer. Later nodes wait for it."""
        size = self.size("data", low, high)
        self.node("set_size", self.reshape(number, []), size=size)
        return size

    def require(self, relation: str, a: Dim, b: Dim, text: str) -> None:
        """Has a call fail with `text` unless the sizes are related by eq, ne or le."""
        arguments = relation.encode(), _handle(a), _handle(b), text.encode(errors="replace")
        call("lw_graph_add_guard", self.handle, *arguments)

    def require_all(self, condition: Value, text: str) -> None:
        """Has a call fail with `text` unless no element is zero."""
        self.require("all", self.cast(condition, DType.BOOL).id, 0, text)

    def input(self, name: str, dtype: DType, shape: Sequence[Dim]) -> Value:
        id = self._add("lw_graph_add_input", name.encode(), dtype, len(shape), _handles(shape))
        return Value(id, dtype, shape)

    def output(self, value: Value) -> None:
        call("lw_graph_add_output", self.handle, value.id)

    def state(self, name: str, initial: Value) -> Value:
        id = self._add("lw_graph_add_state", name.encode(), initial.id)
        return Value(id, initial.dtype, initial.shape)

    def update_state(self, state: Value, value: Value) -> None:
        call("lw_graph_update_state", self.handle, state.id, value.id)

    def borrow(
        self, dtype: DType, shape: Sequence[int], address: int | None, size: int, owner: object
    ) -> int:
        """Adds the constant of `size` dense bytes at `address`, which `owner` keeps alive."""
        self._borrowed.append(owner)
        return self._add("lw_graph_add_constant", dtype, len(shape), _handles(shape), address, size)

    def array(
        self, array: NDArray[Any], dtype: DType | None = None, shape: Sequence[int] | None = None
    ) -> Value:
        """A constant. With `dtype` and `shape`, the array holds just its bytes."""
        kind = FROM_NUMPY[array.dtype] if dtype is None else dtype
        dims = array.shape if shape is None else shape

        def add() -> int:
            dense = np.require(array, requirements=["C", "A"])
            return self.borrow(kind, dims, dense.ctypes.data, dense.nbytes, dense)

        return Value(add, kind, dims)

    def tensor(self, operand: Value | Size | Number, dtype: DType) -> Value:
        """`operand` as a tensor of `dtype`. A number or a size has rank 0."""
        if isinstance(operand, Value):
            return self.cast(operand, dtype)
        if isinstance(operand, Size):
            return self.cast(self.node("size", size=operand), dtype)
        if dtype.is_half or dtype.is_fp8:
            return self.cast(self.tensor(operand, DType.F32), dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            array = np.array(operand).astype(NUMPY_TYPES[dtype])
        return self._scalars.setdefault((dtype, array.tobytes()), self.array(array))

    def node(self, op: str, /, *inputs: Value | None, **attributes: Attribute) -> Value:
        """Adds a node with one output. None leaves out an optional input or an attribute."""
        return self.nodes(op, 1, *inputs, **attributes)[0]

    def nodes(
        self, op: str, count: int, /, *inputs: Value | None, **attributes: Attribute
    ) -> list[Value]:
        """Adds a node with `count` outputs."""
        return self._add_node("lw_graph_add_node", op, (), count, inputs, attributes)

    def control(
        self,
        op: str,
        bodies: Sequence[Graph],
        count: int,
        /,
        *inputs: Value,
        **attributes: Attribute,
    ) -> list[Value]:
        """Adds a node that runs other graphs, as they are now."""
        self._borrowed += bodies
        handles = (c_void_p * len(bodies))(*(body.handle for body in bodies)), len(bodies)
        return self._add_node("lw_graph_add_control", op, handles, count, inputs, attributes)

    def _add_node(
        self,
        function: str,
        op: str,
        bodies: Sequence[object],
        count: int,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Attribute],
    ) -> list[Value]:
        ids = [_library.NO_VALUE if value is None else value.id for value in inputs]
        given = [_attribute(name, value) for name, value in attributes.items() if value is not None]
        outputs = (c_int32 * count)()
        call(
            function,
            self.handle,
            op.encode(),
            self.name.encode(),
            *bodies,
            (c_int32 * len(ids))(*ids),
            len(ids),
            (_library.Attr * len(given))(*given),
            len(given),
            outputs,
            count,
        )
        return [self._describe(id) for id in outputs]

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.node("cast", x, dtype=dtype)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.node("reshape", x, shape=shape)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.node("broadcast", x, shape=shape)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        """Joins permutations, since the library would copy a constant to fold each one."""
        if list(order) == list(range(x.rank)):
            return x
        if x.permutes:
            source, first = x.permutes
            return self.permute(source, [first[axis] for axis in order])
        result = self.node("permute", x, order=order)
        result.permutes = x, tuple(order)
        return result

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        return self.node("slice", x, axis=axis, start=start, length=length, step=step)

    def unary(self, fn: str, x: Value, **attributes: Attribute) -> Value:
        return self.node("unary", x, fn=fn, **attributes)

    def binary(self, fn: str, a: Value, b: Value) -> Value:
        return self.node("binary", a, b, fn=fn)

    def _add(self, function: str, *arguments: object) -> int:
        value = c_int32()
        call(function, self.handle, *arguments, byref(value))
        return value.value

    def _dim(self, size: int) -> Dim:
        return size if size >= -MAX_SIZE else Size(self, size)

    def _describe(self, id: int) -> Value:
        found = _library.Tensor()
        call("lw_graph_describe", self.handle, id, byref(found))
        return Value(id, DType(found.dtype), [self._dim(dim) for dim in found.dims[: found.rank]])
