"""Walks a functional FX graph, and calls each operator's translation."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from lanewise._aten import assertions, autocast, pairs, registry, short_slices
from lanewise._aten.decompose import decompose
from lanewise._aten.nodes import (
    READS,
    TORCH_TYPES,
    check_exponents,
    check_tensor,
    dtype_of,
    example,
    held_shape,
    is_arithmetic,
    is_assertion,
    source_name,
)
from lanewise._aten.registry import Unsupported
from lanewise._aten.symbols import Symbolic, Symbols, is_data
from lanewise._compat import aten_original, is_composite, is_fake, pytree, schema_of
from lanewise._graph import Dim, DType, Graph, Number, Size, Value
from lanewise._library import Error, Status

Operand: TypeAlias = Value | Size | Number

# Arguments that say where or how a tensor is stored, which is the library's business.
_STORAGE = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "dim_order"}
# A schema gives a default dtype as its position here.
_SCALAR_TYPES = (
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.float32,
    torch.float64,
)


class Translator(Graph):
    """A graph that takes ATen operators. Translations get it as their first argument."""

    def __init__(self) -> None:
        super().__init__()
        self.symbols = Symbols(self)
        self.values: dict[fx.Node, Any] = {}
        # Of the operator being translated: its arguments and results as torch's fake tensors.
        self.examples: list[Any] = []
        self.results: list[Any] = []
        self.current: fx.Node | None = None
        self.true_shapes: dict[fx.Node, short_slices.Shapes] = {}  # where torch's may be wrong
        self.places: dict[Value, Value] = {}  # where each mask is true
        self._data: dict[Value, torch.Tensor] = {}
        self._mutations: dict[Value, Value] = {}
        self._expanding: list[str] = []

    @property
    def dtype(self) -> DType:
        """Of the operator's first result."""
        return dtype_of(self.results[0].dtype)

    @property
    def shape(self) -> list[Dim]:
        """Of the operator's first result."""
        return self.shape_of(0)

    def shape_of(self, result: int) -> list[Dim]:
        return list(map(self.symbols.dim, short_slices.result_shape(self, result)))

    def promoted(self, a: Operand, b: Operand) -> DType:
        """The type in which torch would combine the two."""

        def stand_in(x: Operand) -> Any:
            if isinstance(x, Value):
                return torch.empty([0] * min(x.rank, 1), dtype=TORCH_TYPES[x.dtype], device="meta")
            return 0 if isinstance(x, Size) else x

        return dtype_of(torch.result_type(stand_in(a), stand_in(b)))

    def constant(
        self, tensor: torch.Tensor, dtype: DType | None = None, shape: Sequence[int] | None = None
    ) -> Value:
        """With `dtype` and `shape`, the tensor holds just the bytes. It may be fake."""
        kind = check_tensor(tensor) if dtype is None else dtype
        dims = [int(dim) for dim in (held_shape(tensor) if shape is None else shape)]

        def add() -> int:
            if is_fake(tensor):
                return self.borrow(kind, dims, None, int(tensor.nbytes), None)
            # An empty tensor has no address, which would say that the data is unknown.
            plain = tensor.detach().resolve_conj().resolve_neg()
            dense = plain.contiguous() if tensor.numel() else torch.empty(1)
            return self.borrow(kind, dims, dense.data_ptr(), tensor.nbytes, dense)

        value = Value(add, kind, dims)
        self._data[value] = tensor
        return value

    def constant_like(self, value: Value, owner: "Translator") -> Value | None:
        """Another graph's constant, or a permutation of one, in this graph."""
        source, order = value.permutes or (value, range(value.rank))
        if (tensor := owner._data.get(source)) is None:
            return None
        return self.permute(
            self.constant(tensor, source.dtype, list(map(int, source.shape))), order
        )

    def data(self, value: Value) -> torch.Tensor | None:
        """The tensor behind a constant. It is fake if the host only asks what is supported."""
        return self._data.get(value)

    def mutate(self, argument: Value, content: Value) -> None:
        """For an operator that writes to `argument`: says what it holds afterwards."""
        self._mutations[argument] = content

    def call(self, name: str, *arguments: object) -> Any:
        """Runs another translation. `dtype` and `shape` still describe the current operator."""
        return registry.TRANSLATIONS[name].function(self, *arguments)

    def translate(self, node: fx.Node) -> None:
        """Adds a call_function node, whose inputs are in `values`, or raises Unsupported."""
        if not self._expanding:
            self.name = source_name(node)
        try:
            if is_arithmetic(node):
                assertions.require_rounding(self, node)
            elif is_assertion(node):
                assertions.require(self, node)
            else:
                self.current = node
                self.values[node] = self._dispatch(node)
        except Error as error:
            if error._status == Status.NO_MEMORY:
                raise
            lowered = autocast.lowered_type(fx.node.map_arg(node.args, example), example(node))
            remedy = autocast.REMEDY if lowered else registry.REWRITE
            raise Unsupported(str(error), remedy) from error

    def operand(self, argument: Any) -> Any:
        """An FX argument as translations see it."""
        if isinstance(argument, fx.Node):
            if argument not in self.values or is_arithmetic(argument):
                return self.operand(example(argument))
            argument = self.values[argument]
        if isinstance(argument, Unsupported):
            raise argument
        if isinstance(argument, list | tuple):
            return [self.operand(item) for item in argument]
        if isinstance(argument, Symbolic):
            return self.symbols.number(argument)
        return dtype_of(argument) if isinstance(argument, torch.dtype) else argument

    def as_sizes(self, argument: Any, traced: Any) -> Any:
        """An operand in which the integers that were read from tensors have become sizes."""
        if isinstance(argument, list):
            return list(map(self.as_sizes, argument, traced))
        return self.symbols.dim(traced) if isinstance(argument, Value) else argument

    def _dispatch(self, node: fx.Node) -> Any:
        name = registry.operator_name(node.target)
        if node.target is operator.getitem:
            source, index = node.args
            return self.operand(self.values[source][index])  # type: ignore[index]
        if name in READS:
            return self._read(node)
        if name in ("auto_functionalized", "auto_functionalized_v2"):
            return self._functionalized(node)
        if not schema_of(node.target):
            raise Unsupported("Lanewise has no such operator")
        target = aten_original(node.target)
        result = self._apply(target, node.args, node.kwargs, example(node))
        if result is NotImplemented and _is_random(target):
            raise Unsupported(
                "random numbers come from the host's generator",
                "export in eval() mode, or pass the noise as an input",
            )
        if result is NotImplemented:
            result = self._expand(target, node)
            self.current = node
        return self._checked(result, example(node), node not in self.true_shapes)

    def _apply(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        self.results = pytree.tree_leaves(result)
        for tensor in self.results:
            if isinstance(tensor, torch.Tensor):
                check_tensor(tensor)
        name = registry.operator_name(target)
        operands = pytree.tree_leaves(fx.node.map_arg((args, kwargs), example))
        is_complex = any(map(pairs.is_complex, (*operands, *self.results)))
        translation = registry.find(name, is_complex)
        if translation is None:
            return NotImplemented
        check_exponents(name, operands, self.results)
        arguments, self.examples = [], []
        for index, formal in enumerate(schema_of(target).arguments):
            if formal.name in _STORAGE:
                continue
            given = args[index] if index < len(args) else kwargs.get(formal.name, _default(formal))
            argument = self.operand(given)
            self.examples.append(fx.node.map_arg(given, example))
            if "int" in str(formal.type) and not translation.data_ints:
                argument = self.as_sizes(argument, self.examples[-1])
            arguments.append(argument)
        if dtype := autocast.operand_type(target, self.examples, self.results):
            arguments = pytree.tree_map_only(Value, lambda x: self._autocast(x, dtype), arguments)
        if not is_complex:
            return translation.function(self, *arguments)
        arguments = pairs.as_parts(self, arguments, self.examples)
        return pairs.as_pairs(self, translation.function(self, *arguments))

    def _autocast(self, x: Value, dtype: torch.dtype) -> Value:
        return self.cast(x, dtype_of(dtype)) if x.dtype.is_half or x.dtype == DType.F32 else x

    def _read(self, node: fx.Node) -> Operand:
        number, x = example(node), self.operand(node.args[0])
        if pairs.is_complex(example(node.args[0])):
            raise Unsupported("it reads a complex number", "read its real and imaginary parts")
        wide = DType.F64 if x.dtype.is_float else DType.BOOL if x.dtype == DType.BOOL else DType.I64
        value = self.cast(self.reshape(x, []), wide)
        if is_data(number):  # unless an assertion has told torch what it is
            self.symbols.data[number.node.expr] = value
        return value

    def _functionalized(self, node: fx.Node) -> list[Any]:
        """An operator that mutates, wrapped so as to return the new tensors after its results."""
        target: Any = node.args[0]
        if not schema_of(target):
            raise Unsupported("its body writes to an operand", "have it return the new tensor")
        kwargs: dict[str, Any] = dict(node.kwargs)
        written = [
            f.name for f in schema_of(target).arguments if f.alias_info and f.alias_info.is_write
        ]
        bases = kwargs.get("_all_bases")
        if bases is None:
            bases = [kwargs[name] for name in written]
        else:
            for name in written:
                if any(k.startswith(f"_{name}_") and "base_index" not in k for k in kwargs):
                    raise Unsupported("it writes to a view", "pass it a whole tensor")
                kwargs[name] = bases[kwargs[f"_{name}_base_index"]]
        self._mutations = {}
        expected = example(node)
        result = self._apply(target, (), kwargs, expected[: -len(bases)])
        if result is NotImplemented:
            raise Unsupported(f"Lanewise has no {registry.operator_name(target)}")
        results = list(result) if isinstance(result, Sequence) else [result]
        updated = [self._mutations.get(base, base) for base in self.operand(bases)]
        return list(self._checked(results + updated, expected))

    def _expand(self, target: Any, node: fx.Node) -> Any:
        name = registry.operator_name(target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example)
        try:
            if name in self._expanding:
                raise Unsupported("Lanewise has no such operator")
            module = decompose(target, args, dict(kwargs), example(node))
        except Unsupported as error:
            if pairs.any_complex((args, kwargs, example(node))):
                raise Unsupported("Lanewise has no such operator on complex numbers") from error
            raise
        sources = [
            leaf for leaf in pytree.tree_leaves((node.args, node.kwargs)) if _is_tensor(leaf)
        ]
        placeholders = module.graph.find_nodes(op="placeholder")
        operands = (short_slices.as_traced(self, source) for source in sources)
        self.values.update(zip(placeholders, operands, strict=False))
        self._expanding.append(name)
        try:
            return self._inline(module)
        finally:
            self._expanding.pop()

    def _inline(self, module: fx.GraphModule) -> Any:
        module.graph.eliminate_dead_code()
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self.values[node] = self.constant(getattr(module, node.target))
            elif node.op == "call_function":
                try:
                    self.translate(node)
                except Unsupported as error:
                    name = registry.operator_name(node.target)
                    if name in self._expanding or error.reason.startswith("it needs"):
                        raise
                    raise Unsupported(f"it needs {name}: {error.reason}", error.remedy) from error
        return self.operand(module.graph.output_node().args[0])

    def _checked(self, result: Any, expected: Any, as_traced: bool = True) -> Any:
        """Refuses a result whose type or shape is not torch's. A part that is None is refused."""
        if isinstance(expected, list | tuple):
            missing = Unsupported("Lanewise does not compute this result of the operator")
            return [
                missing
                if part is None and wanted is not None
                else self._checked(part, wanted, as_traced)
                for part, wanted in zip(result, expected, strict=True)
            ]
        if not isinstance(expected, torch.Tensor) or not as_traced:
            return result
        shape = held_shape(expected)
        if (
            result.dtype != dtype_of(expected.dtype)
            or result.rank != len(shape)
            or any(
                isinstance(ours, int) and isinstance(theirs, int) and ours != theirs
                for ours, theirs in zip(result.shape, shape, strict=True)
            )
        ):
            lowered = result.dtype == DType.F32 and dtype_of(expected.dtype).is_half
            raise Unsupported(
                f"its translation gives {result}, but torch {expected.dtype}{list(expected.shape)}",
                autocast.REMEDY if lowered else "please report this as a fault in Lanewise",
            )
        binds = self.current is not None and self.current.meta.get("unbacked_bindings")
        if binds or any(map(is_data, expected.shape)):
            # An assertion may have told torch that a size from data equals another.
            text = assertions.failure(self.name, f"its result has the shape {list(expected.shape)}")
            dims = zip(shape, result.shape, strict=True)
            return self.reshape(result, [self.symbols.adopt(*pair, text) for pair in dims])
        for ours, theirs in zip(result.shape, shape, strict=True):
            if isinstance(theirs, torch.SymInt):
                self.symbols.sizes.setdefault(theirs.node.expr, ours)
        if all(isinstance(dim, int) for dim in shape):
            return self.reshape(result, shape)  # torch may know a size to be fixed
        return result


def _default(formal: Any) -> Any:
    value = formal.default_value
    if isinstance(value, int) and "ScalarType" in str(formal.real_type):
        return _SCALAR_TYPES[value]
    return value


def _is_random(target: Any) -> bool:
    """A composite, such as an LSTM with no dropout, has the tag for what it might call."""
    return torch.Tag.nondeterministic_seeded in target.tags and not is_composite(target)


def _is_tensor(argument: object) -> bool:
    return isinstance(argument, fx.Node) and isinstance(example(argument), torch.Tensor)
