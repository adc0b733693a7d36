"""The recipes of `weights=` beside llama.cpp's formats: divergence, size and speed. Prints JSON.

python -m benchmarks.weights THREADS
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import cache, decoder, runtimes, zoo
from benchmarks.cases import DECODER_NAME
from benchmarks.measure import progress
from benchmarks.results import Result
from benchmarks.worker import Array, divergence
from lanewise import _library
from lanewise._pretrained.folder import Saved
from lanewise._pretrained.loading import options_for
from lanewise._runtime import Model, shared_context
from lanewise._torch.call import Call

MODELS = {"135M": DECODER_NAME, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
RECIPES = {"135M": ("int4", "mixed", "int5", "fp6", "int8"), "360M": ("int4", "mixed")}
GGUF_FORMATS = {"135M": ("q4_0", "iq4_nl", "q4_k_m", "q5_0", "q8_0"), "360M": ("q4_0",)}
# llama.cpp is given the fastest of these at each position. Type 8 is Q8_0.
SETTINGS: dict[str, dict[str, int]] = {
    "flash attention": {"flash_attn_type": 1},
    "plain attention": {"flash_attn_type": 0},
    "flash attention, Q8_0 cache": {"flash_attn_type": 1, "type_k": 8, "type_v": 8},
}
POSITIONS = (128, 4000)
DEEP = 3900  # where decoding takes turns with that at the first position
CONTEXT, CHUNK = 4096, 512
CHECKED_TOKENS = 1024
TURNS, TOKENS_A_TURN = 25, 5  # short, because shared memory changes speed within a second


def text_tokens(name: str) -> Array:
    """Prose that no recipe is calibrated on, repeated to fill the context."""
    text = f"{zoo.TEXT}\n{Path(__file__).with_name('prose.txt').read_text()}"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert len(tokens) >= CHECKED_TOKENS
    return np.resize(np.array(tokens), CONTEXT)


def _export(name: str, weights: str, folder: Path) -> Result:
    """As a user's first export, in a process of its own. The figures are kept with the folder."""
    record = folder.with_suffix(".json")
    if not (folder.exists() and record.exists() and json.loads(record.read_text())):
        progress(f"Exporting {name} in {weights}")
        command = [sys.executable, "-m", "lanewise", "export", name, "--weights", weights]
        with tempfile.TemporaryDirectory(dir=folder.parent) as empty:
            # transformers finds its own cache through the same variable.
            hub = os.path.dirname(transformers.utils.hub.constants.HF_HUB_CACHE)
            environment = {"HF_HOME": hub, **os.environ, "XDG_CACHE_HOME": empty}
            start = time.perf_counter()
            child = subprocess.Popen([*command, "-o", folder], stdout=sys.stderr, env=environment)
            _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            raise RuntimeError(f"{name} was not exported in {weights}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = time.perf_counter() - start
        record.write_text(json.dumps({"export_seconds": seconds, "export_peak_bytes": peak}))
    figures: Result = json.loads(record.read_text())
    return figures | {"file_bytes": sum(file.stat().st_size for file in folder.glob("*.lw"))}


def lanewise_runner(folder: Path, threads: int) -> runtimes.Runner:
    """Calls the graph itself, as llama.cpp is called through its C API."""
    saved = Saved(folder)
    options = options_for(saved.manifest, {"threads": threads, "context": CONTEXT})
    step = Call(Model(saved.graph("decoder"), options), [None])
    mask, sources = torch.ones(1, CONTEXT, dtype=torch.bool), torch.arange(1)
    lasts = torch.arange(CHUNK).split(1)

    def run(tokens: Array, positions: Array) -> Array:
        ids, rows, slots = map(torch.from_numpy, (tokens, positions[None], positions))
        logits: Array = step([ids, rows, slots, mask, sources, lasts[len(positions) - 1]])[
            0
        ].numpy()
        return logits

    return run


def feed(run: runtimes.Runner, tokens: Array, start: int, stop: int) -> Array:
    for at in range(start, stop, CHUNK):
        end = min(at + CHUNK, stop)
        logits = run(tokens[None, at:end], np.arange(at, end))
    return logits.reshape(-1)


def mean_divergence(run: runtimes.Runner, tokens: Array, expected: Array) -> float:
    rows = enumerate(expected)
    return statistics.mean(divergence(feed(run, tokens, at, at + 1), row) for at, row in rows)


def read_ceiling(threads: int) -> Callable[[], float]:
    """A function that measures it, in bytes a second."""
    context, memory = shared_context(threads), np.ones(512 << 20, np.uint8)

    def measure() -> float:
        done, start = ctypes.c_double(), time.perf_counter()
        arguments = b"read", b"scalar", memory.ctypes.data, memory.nbytes, ctypes.byref(done)
        _library.call("lw_private_run_ceiling", context.handle, *arguments)
        return done.value / (time.perf_counter() - start)

    return measure


def time_turn(run: runtimes.Runner, tokens: Array, position: int) -> list[float]:
    time.sleep(0.02)  # until the last one's threads have stopped spinning
    feed(run, tokens, position, position + 1)  # wakes its threads, and warms the caches
    samples = []
    for at in range(position + 1, position + 1 + TOKENS_A_TURN):
        start = time.perf_counter()
        feed(run, tokens, at, at + 1)
        samples.append(time.perf_counter() - start)
    return samples


def speed_kept(short: runtimes.Runner, filled: runtimes.Runner, tokens: Array) -> float:
    """The speed at DEEP over that at the first position: the median of turns."""
    feed(short, tokens, 0, POSITIONS[0])
    sides = (short, POSITIONS[0]), (filled, DEEP)
    turns = (
        [statistics.median(time_turn(run, tokens, at)) for run, at in sides] for _ in range(TURNS)
    )
    return statistics.median(near / far for near, far in turns)


def time_decoding(
    runners: dict[str, runtimes.Runner], tokens: Array, position: int, ceiling: Callable[[], float]
) -> dict[str, float]:
    """Each runner's seconds for a token, and the read ceiling meanwhile. They take turns."""
    samples = defaultdict(list)
    for _ in range(TURNS):
        time.sleep(0.02)
        ceiling()
        samples["ceiling"].append(ceiling())
        for name, run in runners.items():
            samples[name] += time_turn(run, tokens, position)
    return {name: statistics.median(values) for name, values in samples.items()}


def _add_speeds(ours: Result, theirs: Result, paths: tuple[Path, Path], threads: int) -> None:
    name = MODELS[ours["model"]]
    config, tokens = transformers.AutoConfig.from_pretrained(name), text_tokens(name)
    cached_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    runners = {"lanewise": lanewise_runner(paths[0], threads)}
    for label, settings in SETTINGS.items():
        runners[label] = runtimes.llama_cpp_runner(paths[1], CONTEXT, threads, **settings)
    for start, position in zip((0, *POSITIONS), POSITIONS, strict=False):
        progress(f"Timing {name} at {position} tokens")
        for run in runners.values():
            feed(run, tokens, start, position)
        found = time_decoding(runners, tokens, position, read_ceiling(threads))
        best = min(SETTINGS, key=found.__getitem__)
        theirs |= {f"seconds_at_{position}": found[best], f"settings_at_{position}": best}
        rate = (ours["file_bytes"] + position * cached_bytes) / found["lanewise"]
        ours[f"seconds_at_{position}"] = found["lanewise"]
        ours[f"ceiling_at_{position}"] = found["ceiling"]
        ours[f"share_at_{position}"] = rate / found["ceiling"]
    ours["speed_kept"] = speed_kept(lanewise_runner(paths[0], threads), runners["lanewise"], tokens)


def _folders(model: str) -> dict[str, Path]:
    digest = cache.source_digest(cache.ROOT)
    return {w: cache.directory() / f"weights_{model}_{w}_{digest}" for w in RECIPES[model]}


def _measure(model: str, rows: dict[str, Result], threads: int) -> list[Result]:
    """`rows` has those of the exports."""
    name, folders = MODELS[model], _folders(model)
    files = {f: cache.directory() / f"weights_{model}_{f}.gguf" for f in GGUF_FORMATS[model]}
    if missing := {f: path for f, path in files.items() if not path.exists()}:
        decoder.write_gguf(missing, name)
    rows |= {f: {"file_bytes": path.stat().st_size} for f, path in files.items()}
    tokens = text_tokens(name)
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = eager(torch.from_numpy(tokens[None, :CHECKED_TOKENS])).logits[0].numpy()
    del eager
    for format_name, row in rows.items():
        progress(f"Checking {name} in {format_name}")
        if format_name in folders:
            runtime, run = "lanewise", lanewise_runner(folders[format_name], threads)
        else:
            runtime = "llama.cpp"
            run = runtimes.llama_cpp_runner(files[format_name], CONTEXT, threads)
        row |= {"model": model, "format": format_name, "runtime": runtime}
        row["divergence"] = mean_divergence(run, tokens, expected)
    _add_speeds(rows["int4"], rows["q4_0"], (folders["int4"], files["q4_0"]), threads)
    return list(rows.values())


def main(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for the exports
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    # A child's peak memory starts at its parent's, so they all come before any model is loaded.
    exports = {
        model: {w: _export(name, w, folder) for w, folder in _folders(model).items()}
        for model, name in MODELS.items()
    }
    rows = [row for model in MODELS for row in _measure(model, exports[model], threads)]
    print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main(int(sys.argv[1]))
