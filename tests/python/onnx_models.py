"""Small ONNX models, and how the plugin's answers are compared with the CPU provider's."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import lanewise
import onnx_nodes
from lanewise.onnxruntime import InferenceSession

RANDOM = np.random.default_rng(0)
f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32


def normal(*shape, scale=1.0):
    return (RANDOM.standard_normal(shape) * scale).astype(f32)


def codes(dtype, *shape):
    """Narrow enough that the CPU provider's sums never saturate, which they can without VNNI."""
    low = -60 if dtype == i8 else 70
    return RANDOM.integers(low, low + 120, shape).astype(dtype)


def model(text, opset=21, **weights):
    """`text` is a graph in ONNX's own syntax, without its name."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    made = parser.parse_model(f"{header} graph {text}")
    used = {name for node in made.graph.node for name in node.input}
    made.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name)
        for name, array in weights.items()
        if name in used
    )
    return made


def typed(body, feeds, outputs, opset=21, **weights):
    """With the inputs' types from `feeds`, and their first dimension varying."""
    made = model(f"() => ({outputs}) {{ {body} }}", opset, **weights)
    for name, array in feeds.items():
        dims = [f"n{array.shape[0]}", *array.shape[1:]] if array.ndim else []
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        made.graph.input.append(helper.make_tensor_value_info(name, element, dims))
    return made


def session(made, alone=True, **options):
    settings = onnx_nodes.settings(alone=alone, optimized=not alone)
    return InferenceSession(made.SerializeToString(), settings, **options)


def compare(made, *calls, alone=True, atol=2e-5, **options):
    ours = session(made, alone, **options)
    theirs = onnxruntime.InferenceSession(
        made.SerializeToString(), onnx_nodes.settings(alone=False)
    )
    for feeds in calls:
        for got, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(got.astype(float), expected.astype(float), 1e-4, atol)


def explained(made, folder, **options):
    onnx.save(made, folder / "model.onnx")
    return json.loads(lanewise.explain(folder / "model.onnx", **options).to_json())["methods"][0]


def kernels(method, op):
    return [node["kernel"] for node in method["nodes"] if node["op"] == op]
