"""The benchmarks give each peer its best set-up, and let none of them report home."""

import functools
import importlib.util
import os
import signal
import subprocess
import sys
import tomllib

import pytest
import torch
import torch._inductor.compile_fx
import transformers
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from packaging.requirements import Requirement

from benchmarks import cache, export, hide, runtimes, zoo
from benchmarks.cases import Case


def test_stock_executorch_delegates_every_product_in_bf16(tmp_path, monkeypatch):
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    inputs = (torch.randn(1, 3, 224, 224),)
    monkeypatch.setitem(zoo._ZOO, "small", (lambda: transformers.ViTModel(config), lambda: inputs))
    monkeypatch.setattr(cache, "directory", lambda: tmp_path)
    case = Case("small", "bf16", "stock")
    export.make(case)

    plan = deserialize_pte_binary(cache.file(case).read_bytes()).program.execution_plan[0]
    left = {operator.name.removeprefix("aten::") for operator in plan.operators}
    assert "native_layer_norm" in left
    assert not left & {"addmm", "mm", "bmm", "linear", "convolution", "any"}
    (output,) = Runtime.get().load_program(cache.file(case)).load_method("forward").execute(inputs)
    expected = zoo.load("small", torch.float32)(*inputs)
    assert (output - expected).norm() < 0.02 * expected.norm()


def test_inductor_gets_the_weights_as_constants(monkeypatch):
    def compile_inner(graph, inputs, **_):
        seen.append((len(graph.graph.find_nodes(op="placeholder")), config.max_autotune))
        return lambda arguments: graph(*arguments)

    seen, config, compile_fx = [], torch._inductor.config, torch._inductor.compile_fx
    # Generating C++ takes half a minute, so the graph is run as Inductor would receive it.
    stopping_short = functools.partial(compile_fx.compile_fx, inner_compile=compile_inner)
    monkeypatch.setattr(compile_fx, "compile_fx", stopping_short)
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    with torch.no_grad(), config.patch(freezing=False):
        torch.testing.assert_close(runtimes.with_inductor(model)(x), model(x))
    assert seen == [(1, True)]


@pytest.mark.parametrize(
    ("module", "question", "answer"),
    [
        ("lanewise._runtime", "module.Context('').describe()['kernels']", "avx2"),
        ("torch", "module.backends.cpu.get_cpu_capability()", "AVX2"),
        (
            "openvino",
            "'BF16' in module.Core().get_property('CPU', 'OPTIMIZATION_CAPABILITIES')",
            "False",
        ),
    ],
)
def test_avx512_is_hidden_from_each_library(module, question, answer):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    try:
        with hide.avx512():
            code = f"import {module} as module; print({question})"
            assert (
                subprocess.check_output([sys.executable, "-c", code], text=True).strip() == answer
            )
    except hide.CannotHideError as error:
        pytest.skip(str(error))


def test_a_real_fault_still_ends_a_process_with_avx512_hidden():
    try:
        with hide.avx512():
            crash = [sys.executable, "-c", "import ctypes; ctypes.string_at(8)"]
            assert subprocess.run(crash, timeout=60).returncode == -signal.SIGSEGV
    except hide.CannotHideError as error:
        pytest.skip(str(error))


def test_openvino_is_installed_without_its_telemetry():
    settings = tomllib.loads((cache.ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    overrides = map(Requirement, settings["override-dependencies"])
    assert not next(r for r in overrides if r.name == "openvino-telemetry").marker.evaluate()


# Stops at the first import of the library, before any of it runs, and prints its switch.
WATCH = """
import os, runpy, sys
library, switch, code = sys.argv[1:]
class Watch:
    def find_spec(self, name, *_):
        if name == library:
            print(os.environ.get(switch), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Watch())
exec(code)
"""
ONNX_RUNTIME = "onnxruntime", "ORT_DISABLE_TELEMETRY"
HUB = "huggingface_hub", "HF_HUB_DISABLE_TELEMETRY"


@pytest.mark.parametrize(
    ("library", "switch", "code"),
    [
        (*ONNX_RUNTIME, "from benchmarks import runtimes; runtimes._onnxruntime(None, 1)"),
        (*HUB, "import benchmarks.zoo"),
        (*HUB, "runpy.run_path('examples/demo.py')"),
        (*HUB, "from lanewise._cli import main; main(['chat', 'a-model'])"),
        (*HUB, "sys.modules['ray'] = sys; runpy.run_path('examples/ray_data.py')"),
    ],
)
def test_telemetry_is_off_before_the_import(library, switch, code):
    environment = {name: value for name, value in os.environ.items() if name != switch}
    command = [sys.executable, "-c", WATCH, library, switch, code]
    assert subprocess.check_output(command, cwd=cache.ROOT, env=environment, text=True) == "1\n"
