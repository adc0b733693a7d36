"""Times cases in turn, each in its own process, with the others stopped."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import numpy as np
import psutil

from benchmarks import cache, runtimes, worker
from benchmarks.cases import FLOATS, Case
from benchmarks.results import Result

# Many short turns, because a shared machine changes speed within seconds.
_TURNS = 21
# A case gets no more turns once it has had this many times its share of time.
_PATIENCE = 2
# A first call this long is taken as the only sample: warming up would not show in it.
_SLOW_CALL_SECONDS = 3
_LOADS = 3


# Importing PyTorch takes seconds, so the workers that need it fork from a process that has.
multiprocessing.set_forkserver_preload(["benchmarks.zoo", "benchmarks.formats"])


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _context(case: Case) -> Any:
    return multiprocessing.get_context("forkserver" if runtimes.needs_torch(case) else "spawn")


def _time_load(case: Case, threads: int) -> float:
    with ProcessPoolExecutor(1, _context(case)) as process:
        return process.submit(worker.time_load, case, threads).result()


class _Contestant:
    def __init__(self, case: Case, threads: int) -> None:
        self.case = case
        self.result: Result = asdict(case)
        self.turns: dict[str, list[list[float]]] = defaultdict(list)  # each phase's samples
        self.spent = 0.0
        self.threads = threads
        context = _context(case)

        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=worker.serve, args=(case, threads, theirs))
        self.process.start()
        theirs.close()
        self.result |= self._receive()
        if not self.result.pop("right", True):
            self.result["failure"] = "wrong output"
        first_call = self.result.get("first_call_seconds", 0)
        if first_call > _SLOW_CALL_SECONDS and not (case.is_decoder or case.is_compiled):
            self.turns["call"].append([first_call])
            self.spent = np.inf

    def _receive(self) -> dict[str, Any]:
        try:
            answer: dict[str, Any] = self.connection.recv()
        except EOFError:
            self.result["failure"] = "did not run"
            return {}
        # Idle thread pools spin, and would take cores from the next case.
        psutil.Process(self.process.pid).suspend()
        return answer

    def repeat_load(self) -> None:
        """A first load mostly measures the disk, and a virtual machine's host finding memory."""
        if "failure" in self.result:
            return
        try:
            loads = [_time_load(self.case, self.threads) for _ in range(_LOADS)]
            self.result["load_seconds"] = float(np.median(loads))
        except Exception:
            traceback.print_exc()
            self.result["failure"] = "did not load again"

    def take_turn(self, seconds: float) -> None:
        if "failure" in self.result or self.spent > _PATIENCE * seconds:
            return
        start = time.perf_counter()
        psutil.Process(self.process.pid).resume()
        self.connection.send(seconds / _TURNS)
        for name, samples in self._receive().items():
            self.turns[name].append(samples)
        self.spent += time.perf_counter() - start

    def summary(self) -> Result:
        if "failure" in self.result:
            return self.result
        timings = {name: _summarize(turns) for name, turns in self.turns.items()}
        size = {"file_bytes": cache.file_bytes(self.case.loaded)}
        return self.result | timings | size | (cache.read_record(self.case) or {})

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def _summarize(turns: Sequence[Sequence[float]]) -> dict[str, Any]:
    samples = np.concatenate(turns)
    low, median, high = np.percentile(samples, [25, 50, 75])
    return {
        "median": median,
        "spread": (high - low) / median,
        "samples": len(samples),
        "turns": [np.median(turn) for turn in turns],
    }


def _compile_from_cold(case: Case, threads: int) -> None:
    """Fills Inductor's cache, and records what that cost."""
    progress(f"Compiling {case.name}")
    shutil.rmtree(cache.file(case), ignore_errors=True)
    with closing(_Contestant(case, threads)) as contestant:
        if "failure" not in contestant.result:
            seconds = contestant.result["start_cpu_seconds"]
            cache.write_record(case, {"lowering_cpu_seconds": seconds})


def _files(case: Case) -> list[Case]:
    return [case.truth, case.reference, case.loaded]


def is_cached(case: Case) -> bool:
    return all(map(cache.read_record, _files(case) + [case] * (case.runtime == "inductor")))


def export(cases: Sequence[Case], threads: int) -> list[Case]:
    """Brings the cache up to date for the cases, and returns those for which that failed."""
    needed = dict.fromkeys(file for case in cases for file in _files(case))
    missing = [file for file in needed if not cache.is_current(file)]
    for baseline in sorted({file.baseline for file in missing}):
        files = [file for file in missing if file.baseline == baseline]
        command = [sys.executable, "-m", "benchmarks.export", f"--baseline={baseline}"]
        environment = os.environ | {"PYTHONPATH": str(cache.checkout(files[0]) / "python")}
        command += [file.name for file in files]
        subprocess.run(command, cwd=cache.ROOT, env=environment, check=False)
    ready = [case for case in cases if all(map(cache.is_current, _files(case)))]
    for case in ready:
        if case.runtime == "inductor" and not cache.read_record(case):
            _compile_from_cold(case, threads)
    return [case for case in cases if case not in ready or not is_cached(case)]


def _groups(cases: Iterable[Case]) -> list[list[Case]]:
    """Cases that the targets compare share a group. All of a group are in memory at once."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.family, case.is_decoder or case.file_format in FLOATS].append(case)
    return list(groups.values())


def measure(cases: Iterable[Case], threads: int, seconds: float) -> Iterator[list[Result]]:
    """Yields the results of one group after another."""
    for group in _groups(cases):
        with ExitStack() as stack:
            contestants = []
            for case in group:
                progress(f"Checking {case.label}")
                contestants.append(stack.enter_context(closing(_Contestant(case, threads))))
                contestants[-1].repeat_load()
            progress(f"Timing {group[0].family}")
            for _ in range(_TURNS):
                for contestant in contestants:
                    contestant.take_turn(seconds)
            yield [contestant.summary() for contestant in contestants]
