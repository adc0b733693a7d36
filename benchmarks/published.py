"""ONNX files as their authors publish them. The CPU provider's answer is the reference."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.cases import Case

_FILES = {
    ("xenova", "fp32"): ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ("xenova", "8da8w"): ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    ("piper", "fp32"): (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    ),
    ("kokoro", "fp32"): ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}

# Kokoro takes the phase of bins that hold only rounding noise. So the last bit of an input changes
# the CPU provider's own waveform by 40%, and only its loudness over time can be compared.
LOUDNESS_ERROR = 0.1
_FRAME = 600


def loudness(waveform: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.sqrt(np.mean(waveform.reshape(-1, _FRAME) ** 2, axis=1)))


def _inputs(model: str) -> list[NDArray[Any]]:
    random = np.random.default_rng(0)
    if model == "xenova":
        tokens = random.integers(1000, 20000, (1, 128))
        return [tokens, np.ones_like(tokens), np.zeros_like(tokens)]
    if model == "piper":
        no_noise = np.array([0, 1, 0], np.float32)
        return [random.integers(1, 60, (1, 80)), np.array([80]), no_noise]
    letters = np.pad(random.integers(43, 69, (1, 40)), [(0, 0), (1, 1)])
    return [letters, random.normal(0, 0.1, (1, 256)).astype(np.float32), np.ones(1, np.float32)]


def write(case: Case, path: Path) -> None:
    """The file itself, or for the reference its inputs and its output."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    source = hf_hub_download(*_FILES[case.model, case.format])
    if case.runtime != "reference":
        shutil.copyfile(source, path)
        return
    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    inputs = _inputs(case.model)
    output = session.run(None, dict(zip(names, inputs, strict=True)))[0]
    np.savez(path, *inputs, output=output)
