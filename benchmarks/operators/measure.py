"""Checks a case's answer, and times it in turns with eager."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import lanewise
from benchmarks.operators.case import Case
from lanewise._compat import pytree

_TURNS = 5
# A case under this speed-up, or that has lost a turn, is timed again, in other memory for each
# turn. Only those turns count, since the first were picked for being low.
_CLOSE, _FURTHER_TURNS = 1.1, 15
_CONFIDENCE = 0.9
# Idle threads spin, OpenMP's for some milliseconds and ours for one, and would take the other
# side's cores. So a pause follows each turn, and several cases share a turn to share the pause.
_PAUSE_SECONDS = 0.015
_CASES_IN_A_TURN = 12
# A thread that wakes may share its waker's core until the system moves it, which would slow the
# first case of each turn.
_WAKING_SECONDS = 0.01
# Of the largest element. Sums are taken in another order, and eager rounds some of them to bf16.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

Result = dict[str, Any]


@dataclass
class Contest:
    result: Result
    sides: dict[str, Callable[..., object]] = field(default_factory=dict)
    inputs: Sequence[Tensor] = ()

    def call(self, side: str) -> Callable[[], object]:
        return partial(self.sides[side], *self.inputs)

    def move(self) -> None:
        """Gives the tensors other memory. Where they lie can cost either side a tenth."""
        self.inputs = [x.clone() for x in self.inputs]
        # While the results that it would recycle are in use, Lanewise allocates another.
        _in_use = [self.call("lanewise")() for _ in range(3)]


def _agree(ours: Tensor, eager: Tensor) -> bool:
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return False
    if eager.dtype not in _TOLERANCES:
        return torch.equal(ours, eager)
    return bool((ours - eager).abs().max() <= _TOLERANCES[eager.dtype] * eager.abs().max())


def prepare(case: Case, **options: Any) -> Contest:
    """A case that fails gets no sides."""
    module, inputs = case.build()
    try:
        compiled = lanewise.compile(torch.export.export(module, inputs), **case.options, **options)
        ours = pytree.tree_leaves(compiled(*inputs))
    except lanewise.Error as error:
        return Contest({"case": case.name, "failure": " ".join(str(error).split())})
    nodes = compiled._call.model.nodes()
    kernels = [node.kernel or node.op for node in nodes if not node.fused and node.engine != "view"]
    result = {"case": case.name, "kernels": list(dict.fromkeys(kernels))}
    if not all(map(_agree, ours, pytree.tree_leaves(module(*inputs)))):
        return Contest(result | {"failure": "wrong output"})
    if case.op not in {node.op for node in nodes}:
        return Contest(result | {"failure": f"it has no {case.op}"})
    return Contest(result, {"eager": module, "lanewise": compiled}, inputs)


def _take_turn(call: Callable[[], object], seconds: float) -> float:
    call()  # fills the caches
    samples: list[float] = []
    while sum(samples) < seconds:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def interval(ratios: Sequence[float]) -> tuple[float, float]:
    """The sign test's, for the median: each ratio falls below that as a coin falls heads."""
    count, ordered = len(ratios), sorted(ratios)
    rare = (1 - _CONFIDENCE) / 2 * 2**count
    left_out = 0  # at each end
    while sum(math.comb(count, heads) for heads in range(left_out + 2)) <= rare:
        left_out += 1
    return ordered[left_out], ordered[-1 - left_out]


def compete(contests: Sequence[Contest], seconds: float, again: bool = False) -> None:
    """Adds each side's median time to the results, and the median of the turns' ratios."""
    ready = [contest for contest in contests if contest.sides]
    if not ready:
        return
    turns: dict[str, list[list[float]]] = {"eager": [], "lanewise": []}
    for _ in range(_FURTHER_TURNS if again else _TURNS):
        for contest in ready if again else ():
            contest.move()
        for side, taken in turns.items():
            time.sleep(_PAUSE_SECONDS)
            _take_turn(ready[0].call(side), _WAKING_SECONDS)
            taken.append([_take_turn(c.call(side), seconds / _TURNS / 2) for c in ready])
    for index, contest in enumerate(ready):
        eager, ours = ([turn[index] for turn in taken] for taken in turns.values())
        ratios = [a / b for a, b in zip(eager, ours, strict=True)]
        contest.result |= {
            "eager_seconds": statistics.median(eager),
            "lanewise_seconds": statistics.median(ours),
            "speedup": statistics.median(ratios),
            "interval": interval(ratios),
        }


def _is_close(result: Result) -> bool:
    return bool(result["speedup"] < _CLOSE or result["interval"][0] <= 1)


def measure(cases: Sequence[Case], threads: int, seconds: float) -> list[Result]:
    torch.set_num_threads(threads)
    results: list[Result] = []
    close: list[Contest] = []
    for first in range(0, len(cases), _CASES_IN_A_TURN):
        contests = [prepare(c, threads=threads) for c in cases[first : first + _CASES_IN_A_TURN]]
        compete(contests, seconds)
        results += [contest.result for contest in contests]
        close += [c for c in contests if c.sides and _is_close(c.result)]
        if len(close) >= _CASES_IN_A_TURN or len(results) == len(cases):
            compete(close, seconds, again=True)
            close = []
    return results
