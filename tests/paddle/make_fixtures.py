"""Saves Paddle models with their inputs and Paddle's own results, for tests/python/test_paddle.py.

This runs in an environment with paddlepaddle 3.3.1, which the tests themselves do not need:

    python tests/paddle/make_fixtures.py tests/paddle/fixtures
    python tests/paddle/make_fixtures.py --full DIRECTORY    # ResNet-18 and the MobileNets
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--full", action="store_true", help="save paddle.vision's models instead")
parser.add_argument("--format", choices=["json", "pdmodel"], help="the default is both")
options = parser.parse_args()

# Paddle chooses its file format once, as it is imported.
if options.format is None:
    for name in ("json", "pdmodel"):
        subprocess.run([sys.executable, *sys.argv, "--format", name], check=True)
    sys.exit()
LEGACY = options.format == "pdmodel"
os.environ["FLAGS_enable_pir_api"] = str(int(not LEGACY))  # noqa: SIM112

import paddle  # noqa: E402
from paddle import nn  # noqa: E402
from paddle.quantization import PTQ, QuantConfig  # noqa: E402
from paddle.quantization.observers import AbsmaxObserver  # noqa: E402
from paddle.static.quantization import PostTrainingQuantization  # noqa: E402
from paddle.vision import models  # noqa: E402
from stack_traces import drop_stack_traces  # noqa: E402

DIRECTORY = options.directory / options.format
SIDE = 224 if options.full else 16
random = np.random.default_rng(0)


def small_network():
    """One of each block of paddle.vision's ResNet and MobileNets."""
    downsample = nn.Sequential(nn.Conv2D(8, 12, 1, 2, bias_attr=False), nn.BatchNorm2D(12))
    return nn.Sequential(
        nn.Conv2D(3, 8, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(8),
        nn.ReLU(),
        nn.MaxPool2D(3, 2, 1),
        models.resnet.BasicBlock(8, 12, 2, downsample),
        models.mobilenetv2.InvertedResidual(12, 12, 1, 2),
        models.mobilenetv3.InvertedResidual(12, 16, 8, 3, 1, True, nn.Hardswish, nn.BatchNorm2D),
        nn.AdaptiveAvgPool2D(1),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(8, 10),
    )


class Assorted(nn.Layer):
    """The attributes and operators that those networks leave out."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.LayerList(
            [
                nn.Conv2D(3, 4, (2, 3), 2, "SAME"),
                nn.Conv2D(3, 6, 3, padding="VALID", dilation=2, groups=3),
                nn.Conv2D(3, 2, 3, padding=[0, 1, 2, 1]),
                nn.Conv2D(SIDE, 2, 2, data_format="NHWC"),
            ]
        )

    def forward(self, x):
        f = nn.functional
        results = [
            *(convolution(x) for convolution in self.convolutions),
            f.avg_pool2d(x, 3, 2, 1, exclusive=False),
            f.avg_pool2d(x, 3, 2, 1, exclusive=True),
            f.max_pool2d(x, 3, 2, ceil_mode=True),
            f.max_pool2d(x, 3, 2, "SAME"),
            f.adaptive_avg_pool2d(x, (3, 5)),
            f.dropout(x, 0.25, training=False, mode="downscale_in_infer").mean(1) * 3 + 1,
            (f.silu(x) / (f.leaky_relu(x, 0.1) + 9)).transpose([0, 2, 3, 1]).mean(-1),
            paddle.clip(x.mean(1), -0.2, 0.3).unsqueeze(1).reshape([0, 0, -1]).squeeze(1),
            f.softmax(x, 1).mean([2, 3]),
        ]
        rows = x.reshape([x.shape[0], -1, 32])
        results.append(paddle.concat([rows[:, 2:5], rows - 1], 1).mean(1, True))
        if not LEGACY:  # Paddle can no longer write these in the older format
            results.append(paddle.matmul(rows, rows, transpose_y=True).mean(1))
            results.append((f.sigmoid(rows) - paddle.tanh(f.gelu(rows))).mean(1))
        return results


def images(count):
    return random.standard_normal((count, 3, SIDE, SIDE), np.float32)


def settled(network):
    """Gives batch norms statistics that fit, and scales of both signs, and layers a bias."""
    for layer in network.sublayers():
        if getattr(layer, "bias", None) is not None:
            layer.bias.set_value(random.uniform(-0.3, 0.3, layer.bias.shape).astype(np.float32))
        if isinstance(layer, nn.BatchNorm2D):
            count = layer.weight.shape[0]
            signs = random.choice([1, 1, 1, -1], count)
            layer.weight.set_value((random.uniform(0.5, 1, count) * signs).astype(np.float32))
            layer._momentum = 0.0
    with paddle.no_grad():
        network(paddle.to_tensor(images(4)))
    network.eval()
    return network


def save_case(name, x, outputs):
    np.savez_compressed(DIRECTORY / f"{name}.npz", x, *map(np.asarray, outputs))


def save_layer(name, network, x, batch=None):
    results = network(paddle.to_tensor(x))
    save_case(name, x, results if isinstance(results, list) else [results])
    specs = [paddle.static.InputSpec([batch, 3, SIDE, SIDE], "float32", "image")]
    paddle.jit.save(network, str(DIRECTORY / name), specs)
    (DIRECTORY / f"{name}.pdiparams.info").unlink(missing_ok=True)


def save_dynamic_ptq(name, network, x):
    """The result is eager mode's, since Paddle runs a quantized .json file wrongly."""
    ptq = PTQ(QuantConfig(activation=AbsmaxObserver(), weight=AbsmaxObserver()))
    observed = ptq.quantize(network)
    observed(paddle.to_tensor(images(4)))
    converted = ptq.convert(observed)
    converted.eval()
    save_layer(name, converted, x[:1], batch=1)  # Paddle saves no other quantized .json


def save_static_ptq(name, source, x):
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    batches = [images(2), images(2)]
    with paddle.static.scope_guard(paddle.static.Scope()), tempfile.TemporaryDirectory() as work:
        quantizer = PostTrainingQuantization(
            executor,
            str(DIRECTORY),
            model_filename=f"{source}.pdmodel",
            params_filename=f"{source}.pdiparams",
            data_loader=lambda: ({"image": batch} for batch in batches),
            batch_nums=len(batches),
            algo="abs_max",
            onnx_format=True,
        )
        quantizer.quantize()
        quantizer.save_quantized_model(work, "model.pdmodel", "model.pdiparams")
        for suffix in ("pdmodel", "pdiparams"):
            (DIRECTORY / f"{name}.{suffix}").write_bytes(Path(work, f"model.{suffix}").read_bytes())
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, inputs, outputs = paddle.static.load_inference_model(
            str(DIRECTORY / name), executor
        )
        save_case(name, x, executor.run(program, {inputs[0]: x}, outputs))
    paddle.disable_static()


def operator_cases():
    """Attributes and scales. Some attributes are left out, to take their defaults."""
    scales = {-1: [6.0], 0: [6.0, 0.37, 0.0], 1: [1.0, 127.0, 3e-31, 2.5]}
    for axis, round_type, bits in itertools.product(scales, (0, 1), (8, 4)):
        qmax = 2 ** (bits - 1) - 1
        limits = {"bit_length": bits, "qmin": -qmax - 1, "qmax": qmax}
        yield {"quant_axis": axis, "round_type": round_type, **limits}, scales[axis]
    yield {"quant_axis": -1, "only_observer": True, "qmin": -128, "qmax": 127}, scales[-1]
    yield {"qmin": -128, "qmax": 127}, scales[0]


def save_operators():
    """The results of Paddle's eager kernels, on midpoints between codes and their neighbours."""
    halves = np.float32([-128.5, -127.5, -126.5, -7.5, -6.5, -1.5, -0.5, 0.5, 1.5, 2.5, 126.5, 300])
    middles = np.outer(np.float32([6 / 127, 6 / 7, 0.37 / 127, 1]), halves).ravel()
    row = np.concatenate([middles, np.nextafter(middles, 9), np.nextafter(middles, -9), [0]])
    x = np.tile(np.append(row, -5.976377964).astype(np.float32), (3, 4, 1))
    results = {}
    for index, (attributes, scale) in enumerate(operator_cases()):
        tensors = paddle.to_tensor(scale), paddle.zeros([len(scale)])
        flat = [item for pair in attributes.items() for item in pair]
        codes = paddle._legacy_C_ops.quantize_linear(paddle.to_tensor(x), *tensors, *flat)
        values = paddle._legacy_C_ops.dequantize_linear(codes, *tensors, *flat)
        results |= {f"codes{index}": codes.numpy(), f"values{index}": values.numpy()}
    cases = json.dumps(list(operator_cases()))
    np.savez_compressed(options.directory / "operators.npz", x=x, cases=cases, **results)


def main():
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    paddle.seed(0)
    x = images(2)
    if options.full:
        for name in ("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small"):
            save_layer(name, settled(getattr(models, name)()), x)
    else:
        save_layer("assorted", settled(Assorted()), x)
    name = "resnet18" if options.full else "network"
    network = settled(models.resnet18() if options.full else small_network())
    save_layer(name, network, x)
    save_dynamic_ptq(f"{name}_ptq", network, x)
    if LEGACY:
        save_static_ptq(f"{name}_static_ptq", name, x)
    if LEGACY and not options.full:
        save_operators()
    for path in DIRECTORY.glob("*.pdmodel"):
        drop_stack_traces(path)


main()
