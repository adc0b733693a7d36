"""The messages of Paddle's framework.proto, with only the fields that inference reads."""

from typing import Any

import numpy as np

from lanewise.paddle._program import dtype_named

try:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    from google.protobuf.message import DecodeError
except ModuleNotFoundError:  # Python would only say that "google" is missing
    raise ImportError("protobuf is missing: pip install 'lanewise[paddle]'") from None

# Fields by number: a type, with [] if it repeats, and a name. Enumerations are read as int32.
_MESSAGES = {
    "Program": {1: "Block[] blocks"},
    "Block": {3: "Variable[] variables", 4: "Operator[] operators"},
    "Variable": {1: "string name", 2: "Type type", 3: "bool persistable"},
    "Type": {3: "Dense dense"},
    "Dense": {1: "Tensor tensor"},
    "Tensor": {1: "int32 dtype", 2: "int64[] dims"},
    "Operator": {
        1: "Slot[] inputs",
        2: "Slot[] outputs",
        3: "string type",
        4: "Attribute[] attributes",
    },
    "Slot": {1: "string name", 2: "string[] variables"},
    "Attribute": {
        1: "string name",
        2: "int32 type",
        3: "int32 int",
        4: "float float",
        5: "string string",
        6: "int32[] ints",
        7: "float[] floats",
        10: "bool bool",
        11: "bool[] bools",
        13: "int64 long",
        15: "int64[] longs",
        16: "double[] doubles",
        19: "double double",
        20: "Scalar scalar",
        21: "Scalar[] scalars",
    },
    "Scalar": {2: "bool bool", 3: "int64 long", 4: "double double"},
}
_DTYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
}


def _make_pool() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            kind, name = declaration.split()
            label = field.LABEL_REPEATED if kind.endswith("[]") else field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=number, label=label)
            kind = kind.removesuffix("[]")
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _make_pool()


def parse(message: str, data: bytes) -> Any:
    try:
        return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(message)).FromString(
            data
        )
    except DecodeError as error:
        raise ValueError("its protobuf data is cut short or malformed") from error


def dtype_numbered(number: int) -> np.dtype[Any]:
    return dtype_named(_DTYPES.get(number, f"numbered {number}"))
