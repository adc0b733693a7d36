"""Reads the older, protobuf format."""

from typing import Any

from lanewise.paddle._program import Operator, Program, Variable, in_order, reading
from lanewise.paddle._protobuf import dtype_numbered, parse

_OBSERVER = "InAccum InState"
# An operator's name in the .json format, its inputs, and its outputs. A * marks a list, and a |
# alternatives. Operators that are left out keep their name, and take X to Out.
_SIGNATURES = {
    "batch_norm": ("batch_norm", "X Mean Variance Scale Bias", "Y"),
    "clip": ("clip", "X Min Max", "Out"),
    "concat": ("concat", "X* AxisTensor", "Out"),
    "conv2d": ("conv2d", "Input Filter", "Output"),
    "depthwise_conv2d": ("conv2d", "Input Filter", "Output"),
    "dequantize_linear": ("dequantize_linear", f"X Scale ZeroPoint {_OBSERVER}", "Y"),
    "dropout": ("dropout", "X Seed", "Out"),
    "elementwise_add": ("add", "X Y", "Out"),
    "elementwise_div": ("divide", "X Y", "Out"),
    "elementwise_mul": ("multiply", "X Y", "Out"),
    "elementwise_sub": ("subtract", "X Y", "Out"),
    "fill_constant": ("full", "", "Out"),
    "flatten_contiguous_range": ("flatten", "X", "Out"),
    "hard_sigmoid": ("hardsigmoid", "X", "Out"),
    "hard_swish": ("hardswish", "X", "Out"),
    "matmul": ("matmul", "X Y", "Out"),
    "matmul_v2": ("matmul", "X Y", "Out"),
    "moving_average_abs_max_scale": (
        "moving_average_abs_max_scale",
        f"X {_OBSERVER}",
        "Out OutScale OutState OutAccum",
    ),
    "quantize_linear": (
        "quantize_linear",
        f"X Scale ZeroPoint {_OBSERVER}",
        "Y OutState OutAccum OutScale",
    ),
    "reduce_mean": ("mean", "X", "Out"),
    "reshape2": ("reshape", "X ShapeTensor*|Shape", "Out"),
    "scale": ("scale", "X ScaleTensor", "Out"),
    "shape": ("shape", "Input", "Out"),
    "slice": ("slice", "Input StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*", "Out"),
    "squeeze2": ("squeeze", "X", "Out"),
    "stack": ("stack", "X*", "Y"),
    "transpose2": ("transpose", "X", "Out"),
    "unsqueeze2": ("unsqueeze", "X AxesTensor|AxesTensorList*", "Out"),
}
_ATTRIBUTE_FIELDS = {0: "int", 1: "float", 2: "string", 6: "bool", 9: "long", 15: "double"}
_LIST_FIELDS = {3: "ints", 4: "floats", 11: "longs"}
_SCALAR = 16


def _attribute(attribute: Any) -> Any:
    """One of a type that no translation reads becomes a mapping, and is refused if one does."""
    if attribute.type in _ATTRIBUTE_FIELDS:
        return getattr(attribute, _ATTRIBUTE_FIELDS[attribute.type])
    if attribute.type in _LIST_FIELDS:
        return list(getattr(attribute, _LIST_FIELDS[attribute.type]))
    fields = attribute.scalar.ListFields() if attribute.type == _SCALAR else []
    return fields[0][1] if fields else {"type": attribute.type}


def _take(slots: dict[str, list[str]], choices: str) -> Any:
    found = [(choice, slots.pop(choice.rstrip("*"), None)) for choice in choices.split("|")]
    return next((names if c.endswith("*") else names[0] for c, names in found if names), None)


def _operator(operator: Any) -> Operator:
    kind, input_slots, output_slots = _SIGNATURES.get(operator.type, (operator.type, "X", "Out"))
    inputs = {slot.name: list(slot.variables) for slot in operator.inputs if slot.variables}
    outputs = {slot.name: list(slot.variables) for slot in operator.outputs}
    operands = [_take(inputs, slot) for slot in input_slots.split()]
    inputs.pop("MomentumTensor", None)  # for training only
    # An input that would be ignored makes it another operator, which is then reported as unknown.
    suffix = f" with the input {', '.join(inputs)}" if inputs else ""
    return Operator(
        operator.type + suffix,
        kind + suffix,
        operands,
        [_take(outputs, slot) for slot in output_slots.split()],
        {attribute.name: _attribute(attribute) for attribute in operator.attributes},
    )


def _variable(variable: Any) -> Variable:
    tensor = variable.type.dense.tensor
    return Variable(variable.name, dtype_numbered(tensor.dtype), tuple(tensor.dims))


def read_pdmodel(data: bytes) -> Program:
    blocks = parse("Program", data).blocks
    if not blocks:
        raise ValueError("it has no block of operators")
    dense = {v.name: v for v in blocks[0].variables if v.type.HasField("dense")}
    program = Program(parameters={name: _variable(v) for name, v in dense.items() if v.persistable})
    feeds, fetches = [], []
    for index, message in enumerate(blocks[0].operators):
        with reading(f"entry {index} of its ops"):
            operator = _operator(message)
        if operator.kind == "feed":
            feeds.append((operator.attributes.get("col"), str(operator.outputs[0])))
        elif operator.kind == "fetch":
            fetches.append((operator.attributes.get("col"), str(operator.inputs[0])))
        else:
            program.operators.append(operator)
    inputs, program.outputs = in_order(feeds, "inputs"), in_order(fetches, "outputs")
    with reading("its list of variables"):
        program.inputs = {name: _variable(dense[name]) for name in inputs}
    return program
