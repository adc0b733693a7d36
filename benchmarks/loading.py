"""Times loads with and without `weight_cache`, each in a new process, and prints JSON.

python -m benchmarks.loading THREADS [GRAPH.lw ...]
"""

import json
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import cache
from benchmarks.cases import DECODER_NAME
from benchmarks.results import Result
from lanewise._graph import NUMPY_TYPES
from lanewise._runtime import Model, Options, shared_context
from lanewise._stored import StoredGraph

_MODELS = {"minilm": "MiniLM", "vit": "ViT-base", "resnet": "ResNet-50"}
_DECODER = "SmolLM2-135M in int4"
_DECODER_OPTIONS: Options = {"int8_activations": True, "kv_cache": "fp16"}  # from_pretrained's
_ROUNDS = 5
_CALL_SECONDS = 0.8


def _export(folder: Path) -> None:
    import torch

    import lanewise
    from benchmarks import zoo

    for name in _MODELS:
        exported = torch.export.export(zoo.load(name, torch.float32), zoo.inputs(name))
        lanewise.compile(exported).save(folder / f"{name}.lw")
    lanewise.from_pretrained(DECODER_NAME, "int4").save_pretrained(folder)


def _private_bytes() -> int | None:
    rollup = Path("/proc/self/smaps_rollup")
    if not rollup.exists():
        return None
    return int(rollup.read_text().partition("Anonymous:")[2].split()[0]) << 10


def _load(path: Path, options: Options, outcome: str) -> tuple[float, int | None]:
    """The seconds from the file's name to a model, and the private memory that this takes."""
    _context = shared_context(options["threads"])  # which the model finds while this holds it
    before, start = _private_bytes(), time.perf_counter()
    model = Model(StoredGraph(path), options)
    seconds, after = time.perf_counter() - start, _private_bytes()
    said = model.nodes()[0].weight_cache
    if not said.startswith(outcome) or "not mapped" in said:
        raise RuntimeError(f"{path}: the weight cache was {said}")
    return seconds, before and after and after - before


def _call_ratio(path: Path, plain: Options, cached: Options) -> float:
    """A call's time on mapped weights over that on private ones, in turns, at the least shapes."""
    models = [Model(StoredGraph(path), options) for options in (cached, plain)]
    random, inputs = np.random.default_rng(0), []
    for entry in models[0].inputs():
        dtype = np.dtype(NUMPY_TYPES[entry.dtype])
        values = np.ones(entry.smallest) if dtype.kind == "b" else random.random(entry.smallest)
        inputs.append(values.astype(dtype))
    mapped, private = (model(*inputs) for model in models)
    if any(a.tobytes() != b.tobytes() for a, b in zip(mapped, private, strict=True)):
        raise RuntimeError(f"{path}: mapped weights give another answer")

    def seconds(model: Model) -> float:
        start = time.perf_counter()
        model(*inputs)
        return time.perf_counter() - start

    ratios: list[float] = []
    end = time.perf_counter() + _CALL_SECONDS
    while time.perf_counter() < end or len(ratios) < _ROUNDS:
        ratios.append(seconds(models[0]) / seconds(models[1]))
    return statistics.median(ratios)


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(label: str, path: Path, options: Options) -> Result:
    # Not in /tmp, which may be in memory.
    with tempfile.TemporaryDirectory(dir=cache.directory()) as folder:
        plain, cached = ({**options, "weight_cache": name} for name in ("", folder))
        _apart(_load, path, plain, "")  # brings the file into the page cache
        cold, _ = _apart(_load, path, cached, "written")
        turns = [
            (_apart(_load, path, plain, ""), _apart(_load, path, cached, "mapped"))
            for _ in range(_ROUNDS)
        ]
        result = {
            "model": label,
            "cold_seconds": cold,
            "shared_bytes": sum(entry.stat().st_size for entry in Path(folder).iterdir()),
            "call_ratio": _apart(_call_ratio, path, plain, cached),
        }
    for name, loads in zip(("plain", "warm"), zip(*turns, strict=True), strict=True):
        result[f"{name}_seconds"] = statistics.median(seconds for seconds, _ in loads)
        result[f"{name}_bytes"] = loads[-1][1]
    return result


def _graphs() -> dict[str, Path]:
    folder = cache.directory() / "loading"
    if not folder.exists():
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(_export, (draft,))
        draft.rename(folder)
    names = {**_MODELS, "decoder": _DECODER}
    return {label: folder / f"{name}.lw" for name, label in names.items()}


def main(threads: str, *files: str) -> None:
    graphs = {Path(file).stem: Path(file) for file in files} or _graphs()
    results = []
    for label, path in graphs.items():
        options = _DECODER_OPTIONS if path.stem == "decoder" else {}
        results.append(measure(label, path, {**options, "threads": int(threads)}))
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
