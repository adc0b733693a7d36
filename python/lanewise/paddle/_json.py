"""Reads the .json format, which Paddle has written since 3.0."""

import json
import operator
from typing import Any

from lanewise.paddle._program import Operator, Program, Variable, dtype_named, in_order, reading

_DTYPES = {
    "0.t_f32": "float32",
    "0.t_f16": "float16",
    "0.t_bf16": "bfloat16",
    "0.t_f64": "float64",
    "0.t_i64": "int64",
    "0.t_i32": "int32",
    "0.t_i16": "int16",
    "0.t_i8": "int8",
    "0.t_ui8": "uint8",
    "0.t_bool": "bool",
}
_SPECIAL_FLOATS = {"NaN": "nan", "INF": "inf", "-INF": "-inf"}


def _attribute(attribute: Any) -> Any:
    if attribute["#"] == "0.a_array":
        return [_attribute(item) for item in attribute["D"]]
    if "VD" in attribute:  # a float that JSON has no number for
        return float(_SPECIAL_FLOATS[attribute["VD"]])
    return attribute.get("D")


def _name(value: Any) -> str | None:
    return f"%{operator.index(value['%'])}" if value["%"] else None


def _variable(name: Any, value: Any) -> Variable:
    kind, dims = value["TT"]["D"][:2]
    dtype = dtype_named(_DTYPES.get(kind["#"], kind["#"]))
    return Variable(str(name), dtype, tuple(dims))


def _add(program: Program, fetches: list[tuple[object, str]], entry: Any) -> None:
    if entry["#"] == "p":
        variable = _variable(entry["A"][3], entry["O"])
        if not variable.name.endswith("__non_persistable"):  # which Paddle does not save
            program.parameters[str(_name(entry["O"]))] = variable
        return
    name = entry["#"].split(".", 1)[-1]  # after the dialect's number
    attributes = {item["N"]: _attribute(item["AT"]) for item in entry.get("A", [])}
    inputs: list[str | list[str] | None] = [_name(value) for value in entry.get("I", [])]
    outputs: list[str | list[str] | None] = [_name(value) for value in entry.get("O", [])]
    if entry["#"] in ("0.split", "0.slice"):  # of a list, where the others' are of a tensor
        name = f"builtin.{name}"
    if name.rstrip("_") == "rnn":  # the rest is the state of its dropout
        del inputs[4:]
    if name in ("data", "feed"):
        program.inputs[str(outputs[0])] = _variable(attributes["name"], entry["O"][0])
    elif name == "fetch":
        fetches.append((attributes["col"], str(inputs[0])))
    else:  # a trailing underscore only says that it may work in place
        program.operators.append(Operator(name, name.rstrip("_"), inputs, outputs, attributes))


def read_json(data: bytes) -> Program:
    with reading("its JSON"):
        entries = list(json.loads(data)["program"]["regions"][0]["blocks"][0]["ops"])
    program = Program()
    fetches: list[tuple[object, str]] = []
    for index, entry in enumerate(entries):
        with reading(f"entry {index} of its ops"):
            _add(program, fetches, entry)
    program.outputs = in_order(fetches, "outputs")
    return program
