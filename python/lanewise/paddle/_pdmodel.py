"""Reads the older, protobuf format."""

from typing import Any

from lanewise.paddle._program import Operator, Program, Variable, in_order, reading
from lanewise.paddle._protobuf import dtype_numbered, parse

_OBSERVER = "InAccum InState"
_BOUNDS = "StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*"
_REDUCTIONS = ("mean", "sum", "max", "min", "prod", "any", "all")
_NORMS = ("layer", "group", "instance")
_BINARY = (
    *("bmm", "mul", "elementwise_pow", "equal", "not_equal"),
    *("less_than", "less_equal", "greater_than", "greater_equal"),
    *(f"{kind}_{fn}" for kind in ("logical", "bitwise") for fn in ("and", "or", "xor")),
)
# An operator's name in the .json format, its inputs, and its outputs. A * marks a list, and a |
# alternatives. Operators that are left out keep their name, and take X to Out.
_SIGNATURES = {
    "arg_max": ("argmax", "X", "Out"),
    "arg_min": ("argmin", "X", "Out"),
    "assign_value": ("assign_value", "", "Out"),
    "batch_norm": ("batch_norm", "X Mean Variance Scale Bias", "Y"),
    "clip": ("clip", "X Min Max", "Out"),
    "concat": ("concat", "X* AxisTensor", "Out"),
    "conv2d": ("conv2d", "Input Filter", "Output"),
    "conv2d_transpose": ("conv2d_transpose", "Input Filter", "Output"),
    "deformable_conv": ("deformable_conv", "Input Offset Filter Mask", "Output"),
    "deformable_conv_v1": ("deformable_conv", "Input Offset Filter", "Output"),
    "depthwise_conv2d": ("conv2d", "Input Filter", "Output"),
    "depthwise_conv2d_transpose": ("conv2d_transpose", "Input Filter", "Output"),
    "dequantize_linear": ("dequantize_linear", f"X Scale ZeroPoint {_OBSERVER}", "Y"),
    "dropout": ("dropout", "X Seed", "Out"),
    "elementwise_add": ("add", "X Y", "Out"),
    "elementwise_div": ("divide", "X Y", "Out"),
    "elementwise_floordiv": ("floor_divide", "X Y", "Out"),
    "elementwise_max": ("maximum", "X Y", "Out"),
    "elementwise_min": ("minimum", "X Y", "Out"),
    "elementwise_mod": ("remainder", "X Y", "Out"),
    "elementwise_mul": ("multiply", "X Y", "Out"),
    "elementwise_sub": ("subtract", "X Y", "Out"),
    "expand": ("tile", "X ExpandTimes|expand_times_tensor*", "Out"),
    "expand_as_v2": ("expand_as", "X Y", "Out"),
    "expand_v2": ("expand", "X Shape|expand_shapes_tensor*", "Out"),
    "fill_any_like": ("full_like", "X", "Out"),
    "fill_constant": ("full", "ValueTensor ShapeTensor|ShapeTensorList*", "Out"),
    "fill_constant_batch_size_like": ("full_batch_size_like", "Input", "Out"),
    "fill_zeros_like": ("full_like", "X", "Out"),
    "flatten": ("flatten2", "X", "Out"),
    "flatten_contiguous_range": ("flatten", "X", "Out"),
    "gather": ("gather", "X Index Axis", "Out"),
    "gather_nd": ("gather_nd", "X Index", "Out"),
    "grid_sampler": ("grid_sample", "X Grid", "Output"),
    "hard_sigmoid": ("hardsigmoid", "X", "Out"),
    "hard_swish": ("hardswish", "X", "Out"),
    "index_select": ("index_select", "X Index", "Out"),
    "lookup_table_v2": ("embedding", "Ids W", "Out"),
    "matmul": ("matmul", "X Y", "Out"),
    "matmul_v2": ("matmul", "X Y", "Out"),
    "max_pool2d_with_index": ("max_pool2d_with_index", "X", "Out Mask"),
    "moving_average_abs_max_scale": (
        "moving_average_abs_max_scale",
        f"X {_OBSERVER}",
        "Out OutScale OutState OutAccum",
    ),
    "one_hot": ("one_hot of version 1", "X", "Out"),
    "one_hot_v2": ("one_hot", "X depth_tensor", "Out"),
    "pad2d": ("pad2d", "X Paddings", "Out"),
    "pad3d": ("pad3d", "X Paddings", "Out"),
    "pow": ("pow", "X FactorTensor", "Out"),
    "prelu": ("prelu", "X Alpha", "Out"),
    "quantize_linear": (
        "quantize_linear",
        f"X Scale ZeroPoint {_OBSERVER}",
        "Y OutState OutAccum OutScale",
    ),
    "range": ("arange", "Start End Step", "Out"),
    "reshape2": ("reshape", "X ShapeTensor*|Shape", "Out"),
    "rnn": ("rnn", "Input PreState* WeightList* SequenceLength", "Out DropoutState State*"),
    "roll": ("roll", "X ShiftsTensor", "Out"),
    "scale": ("scale", "X ScaleTensor", "Out"),
    "set_value": (
        "set_value",
        "Input StartsTensorList* EndsTensorList* StepsTensorList* ValueTensor",
        "Out",
    ),
    "shape": ("shape", "Input", "Out"),
    "shuffle_channel": ("channel_shuffle", "X", "Out"),
    "size": ("numel", "Input", "Out"),
    "slice": ("slice", f"Input {_BOUNDS}", "Out"),
    "split": ("split", "X SectionsTensorList* AxisTensor", "Out*"),
    "squeeze2": ("squeeze", "X", "Out"),
    "stack": ("stack", "X*", "Y"),
    "strided_slice": ("strided_slice", f"Input {_BOUNDS} StridesTensor|StridesTensorList*", "Out"),
    "sum": ("add_n", "X*", "Out"),
    "tile": ("tile", "X RepeatTimes|repeat_times_tensor*", "Out"),
    "top_k_v2": ("topk", "X K", "Out Indices"),
    "transpose2": ("transpose", "X", "Out"),
    "unbind": ("unbind", "X", "Out*"),
    "unsqueeze2": ("unsqueeze", "X AxesTensor|AxesTensorList*", "Out"),
    "unstack": ("unstack", "X", "Y*"),
    "where": ("where", "Condition X Y", "Out"),
    **{f"reduce_{fn}": (fn, "X", "Out") for fn in _REDUCTIONS},
    **{name: (name, "X Y", "Out") for name in _BINARY},
    **{f"{kind}_norm": (f"{kind}_norm", "X Scale Bias", "Y") for kind in _NORMS},
    **{
        f"{fn}_interp{version}": (f"{fn}_interp", "X OutSize SizeTensor* Scale", "Out")
        for fn in ("nearest", "bilinear", "bicubic")
        for version in ("", "_v2")
    },
}
_ATTRIBUTE_FIELDS = {0: "int", 1: "float", 2: "string", 6: "bool", 9: "long", 15: "double"}
_LIST_FIELDS = {3: "ints", 4: "floats", 7: "bools", 11: "longs", 12: "doubles"}
_SCALAR, _SCALARS = 16, 17


def _scalar(scalar: Any) -> Any:
    return next((value for _, value in scalar.ListFields()), {"type": "a complex number"})


def _attribute(attribute: Any) -> Any:
    """One of a type that no translation reads becomes a mapping, and is refused if one does."""
    if attribute.type in _ATTRIBUTE_FIELDS:
        return getattr(attribute, _ATTRIBUTE_FIELDS[attribute.type])
    if attribute.type in _LIST_FIELDS:
        return list(getattr(attribute, _LIST_FIELDS[attribute.type]))
    if attribute.type == _SCALARS:
        return [_scalar(scalar) for scalar in attribute.scalars]
    return _scalar(attribute.scalar) if attribute.type == _SCALAR else {"type": attribute.type}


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
