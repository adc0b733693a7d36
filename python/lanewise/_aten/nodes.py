"""What torch records about an FX node, and its types in Lanewise's terms."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lanewise._aten import registry
from lanewise._aten.registry import Unsupported
from lanewise._aten.symbols import Symbolic
from lanewise._graph import DType, Number

TORCH_TYPES = {
    DType.F32: torch.float32,
    DType.F16: torch.float16,
    DType.BF16: torch.bfloat16,
    DType.F64: torch.float64,
    DType.I64: torch.int64,
    DType.I32: torch.int32,
    DType.I16: torch.int16,
    DType.I8: torch.int8,
    DType.U8: torch.uint8,
    DType.BOOL: torch.bool,
    DType.FP8_E4M3FN: torch.float8_e4m3fn,
    DType.FP8_E5M2: torch.float8_e5m2,
    DType.FP8_E4M3FNUZ: torch.float8_e4m3fnuz,
    DType.FP8_E5M2FNUZ: torch.float8_e5m2fnuz,
}
# Types that a graph holds as others: complex numbers as pairs, and powers of two as their codes.
HELD_AS = {torch.complex64: DType.F32, torch.complex128: DType.F64, torch.float8_e8m0fnu: DType.U8}
FROM_TORCH = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()} | HELD_AS

_TENSOR_ASSERTIONS = {"aten._assert_async", "aten._assert_async.msg"}
_NUMBER_ASSERTIONS = {
    "aten._assert_scalar",
    "aten.sym_constrain_range",
    "aten.sym_constrain_range_for_size",
}
# The last is about types, which are the same in every call.
_ASSERTIONS = {*_TENSOR_ASSERTIONS, *_NUMBER_ASSERTIONS, "aten._assert_tensor_metadata"}
_CONTROL_FLOW = {"cond", "while_loop", "map_impl", "scan", "associative_scan"}
_READS_CODES = re.compile(r"\.(to\.|_to_|type_as|copy|convert_|view(_copy)?\.dtype|new_)|_like")
READS = {"aten.item", "aten._local_scalar_dense"}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in FROM_TORCH:
        raise Unsupported(f"Lanewise has no {dtype}", "use a signed or float type, or uint8")
    return FROM_TORCH[dtype]


def check_exponents(name: str, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """E8M0 is held as its codes, which only a move, a cast or a view as bytes may read."""

    def has_exponents(values: Sequence[Any]) -> bool:
        return any(getattr(value, "dtype", None) == torch.float8_e8m0fnu for value in values)

    if has_exponents(operands) and not has_exponents(results) and not _READS_CODES.search(name):
        raise Unsupported("it computes in float8_e8m0fnu", "cast to float32 first")


def held_shape(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its shape in a graph."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def example(node: Any) -> Any:
    """What torch recorded for a node: fake tensors and symbolic numbers."""
    return node.meta.get("val")


def is_control_flow(node: fx.Node) -> bool:
    return node.op == "call_function" and registry.operator_name(node.target) in _CONTROL_FLOW


def is_assertion(node: fx.Node) -> bool:
    return registry.operator_name(node.target) in _ASSERTIONS


def asserts_tensor(node: fx.Node) -> bool:
    return registry.operator_name(node.target) in _TENSOR_ASSERTIONS


def asserts_numbers(node: fx.Node) -> bool:
    return registry.operator_name(node.target) in _NUMBER_ASSERTIONS


def is_arithmetic(node: fx.Node) -> bool:
    """Whether the node is a number that follows from its symbolic expression alone."""
    return (
        node.op == "call_function"
        and isinstance(example(node), Symbolic | Number)
        and not node.meta.get("unbacked_bindings")
        and registry.operator_name(node.target) not in READS
    )


def reads_layout(node: fx.Node) -> bool:
    return registry.operator_name(node.target).startswith(("aten.sym_stride", "aten.sym_storage"))


def source_name(node: fx.Node) -> str:
    """Such as "encoder.layers.0.mlp/linear_3": the innermost module's path, then the node."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    # Dynamo also lists modules that it reached through a global.
    path = next((path for path in reversed(paths) if not path.startswith("G[")), "")
    path = re.sub(r"^L\['\w+'\](\[\d+\])?", "", path).strip(".")  # Dynamo's name for the root
    return f"{path}/{node.name}" if path else node.name


def check_tensor(tensor: torch.Tensor) -> DType:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.is_nested:
        raise Unsupported("a tensor is not a dense one on the CPU", "use dense CPU tensors")
    return dtype_of(tensor.dtype)


def is_channels_last(value: object, layout: torch.memory_format = torch.channels_last) -> bool:
    """Whether torch's example is laid out so, and is not row-major as well."""
    if not isinstance(value, torch.Tensor):
        return False
    strides = [s if isinstance(s, int) else s.node.hint or 0 for s in value.stride()]
    sizes = [s if isinstance(s, int) else s.node.hint or 0 for s in value.shape]
    probe = torch.empty_strided(sizes, strides, device="meta")
    return probe.is_contiguous(memory_format=layout) and not probe.is_contiguous()
