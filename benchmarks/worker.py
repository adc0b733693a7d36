"""One case in a process of its own. It loads and checks a model, then times it on request."""

import os
import resource
import sys
import time
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks import cache, runtimes
from benchmarks.cases import DECODE_TOKENS, DECODERS, PREFILL_TOKENS, Case
from benchmarks.results import Result

Array = NDArray[Any]


def relative_error(output: Array, expected: Array) -> float:
    """The RMS of the error over that of the expected output."""
    expected = expected.astype(np.float64)
    return float(np.sqrt(np.sum((output - expected) ** 2) / np.sum(expected**2)))


def divergence(logits: Array, expected: Array) -> float:
    """Kullback-Leibler, in nats, from the distribution that the expected logits give."""

    def log_softmax(x: Array) -> Array:
        shifted: Array = x.astype(np.float64) - x.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    log_expected = log_softmax(expected)
    return float(np.sum(np.exp(log_expected) * (log_expected - log_softmax(logits))))


class _Model:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.reference = np.load(cache.file(case.reference))
        self.inputs = [self.reference[name] for name in self.reference if name != "output"]

    def warm_up(self, run: runtimes.Runner) -> None:
        self.run = run
        self.output = run(*self.inputs)

    def check(self) -> Result:
        expected = np.load(cache.file(self.case.truth))["output"]
        eager_error = relative_error(self.reference["output"], expected)
        if "skip_padding" in self.case.options:
            expected = expected * self.inputs[1][..., None]
        error = relative_error(self.output, expected)
        # Peers may round more than eager does. The targets hold Lanewise to tighter bounds.
        right = error <= min(max(20 * eager_error, 1e-3), 0.7)
        return {"error": error, "eager_error": eager_error, "right": right}

    def time(self) -> dict[str, float]:
        start = time.perf_counter()
        self.run(*self.inputs)
        return {"call": time.perf_counter() - start}


class _Decoder:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.reference = np.load(cache.file(case.reference))
        self.tokens = self.reference["tokens"]
        self.filled = 0

    def _feed(self, tokens: Array, start: int, stop: int) -> Array:
        logits = self.run(tokens[None, start:stop], self.filled + np.arange(start, stop))
        last: Array = logits.reshape(-1, logits.shape[-1])[-1]
        return last

    def _step(self, tokens: Array, stop: int) -> Array:
        return self._feed(tokens, 0 if stop == PREFILL_TOKENS else stop - 1, stop)

    def warm_up(self, run: runtimes.Runner) -> None:
        self.run = run
        self._step(self.tokens, PREFILL_TOKENS)

    def _greedy_tokens_equal(self) -> int:
        tokens = self.reference["greedy"]
        for stop in range(PREFILL_TOKENS, len(tokens)):
            if self._step(tokens, stop).argmax() != tokens[stop]:
                return stop - PREFILL_TOKENS
        return len(tokens) - PREFILL_TOKENS

    def check(self) -> Result:
        rows = enumerate(self.reference["output"], PREFILL_TOKENS)
        mean = np.mean([divergence(self._step(self.tokens, stop), row) for stop, row in rows])
        result: Result = {"divergence": float(mean), "right": bool(mean < 1)}
        if self.case.format == "fp32":
            result["greedy_tokens_equal"] = self._greedy_tokens_equal()
        self._fill()
        return result

    def _fill(self) -> None:
        while missing := DECODERS[self.case.model].filled - self.filled:
            count = min(missing, PREFILL_TOKENS)
            self._feed(self.tokens, 0, count)
            self.filled += count

    def time(self) -> dict[str, float]:
        start = time.perf_counter()
        self._step(self.tokens, PREFILL_TOKENS)
        middle = time.perf_counter()
        for step in range(1, DECODE_TOKENS + 1):
            self._step(self.tokens, PREFILL_TOKENS + step)
        return {"prefill": middle - start, "decode": time.perf_counter() - middle}


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux that figure would start from the parent's.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _cpu_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


def _start(subject: _Model | _Decoder, threads: int) -> Result:
    load = runtimes.prepare(subject.case, threads)
    resident = psutil.Process().memory_info().rss
    start, start_cpu = time.perf_counter(), _cpu_seconds()
    run = load()
    loaded = time.perf_counter()
    loaded_bytes = psutil.Process().memory_info().rss - resident
    subject.warm_up(run)
    measured = {
        "load_seconds": loaded - start,
        "first_call_seconds": time.perf_counter() - loaded,
        "start_cpu_seconds": _cpu_seconds() - start_cpu,
        "loaded_bytes": loaded_bytes,
        "peak_bytes": _peak_bytes() - resident,
    }
    return measured | subject.check()


def time_load(case: Case, threads: int) -> float:
    load = runtimes.prepare(case, threads)
    start = time.perf_counter()
    run = load()
    seconds = time.perf_counter() - start
    del run
    return seconds


def serve(case: Case, threads: int, connection: Connection) -> None:
    """Sends what it learnt on starting, then answers each span of seconds with timings."""
    subject = _Decoder(case) if case.is_decoder else _Model(case)
    connection.send(_start(subject, threads))
    while True:
        deadline = connection.recv() + time.perf_counter()
        samples: dict[str, list[float]] = defaultdict(list)
        while not samples or time.perf_counter() < deadline:
            for name, seconds in subject.time().items():
                samples[name].append(seconds)
        connection.send(dict(samples))
