"""Times a model step by step."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lanewise._inspect.inputs import Arguments
from lanewise._library import Event
from lanewise._runtime import Model
from lanewise._text import counted, printable, table


@dataclass(frozen=True)
class Row:
    op: str
    engine: str
    kernel: str
    name: str
    steps: int
    ms: float
    bytes: int
    flops: int

    def rates(self) -> dict[str, float]:
        ns = max(self.ms * 1e6, 1)
        return {"gb_per_s": self.bytes / ns, "gflop_per_s": self.flops / ns}


@dataclass(frozen=True)
class Profile:
    """Of one delegate. Each time is the median of the runs."""

    name: str
    inputs: list[str]
    runs: int
    ms: float  # of a whole call, with profiling off
    rows: list[Row]

    def by_operator(self) -> list[Row]:
        groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row.op, row.engine].append(row)
        return _slowest_first(
            Row(
                op,
                engine,
                ", ".join(dict.fromkeys(row.kernel for row in rows)),
                "",
                len(rows),
                sum(row.ms for row in rows),
                sum(row.bytes for row in rows),
                sum(row.flops for row in rows),
            )
            for (op, engine), rows in groups.items()
        )

    def lines(self, top: int) -> list[str]:
        total = sum(row.ms for row in self.rows) or 1

        def figures(row: Row) -> list[str]:
            rates = (f"{rate:.1f}" for rate in row.rates().values())
            return [f"{row.ms:.3f}", f"{100 * row.ms / total:.1f}", *rates]

        header = ["ms", "%", "GB/s", "GFLOP/s"]
        operators = ([*figures(r), r.steps, r.op, r.engine] for r in self.by_operator())
        slowest = _slowest_first(self.rows)[:top]
        nodes = ([*figures(r), r.op, r.kernel, r.name] for r in slowest)
        return [
            f"{printable(self.name)}({', '.join(self.inputs)}): {self.ms:.3f} ms a call, "
            f"the median of {counted(self.runs, 'run')}",
            "",
            "By operator:",
            *table([*header, "steps", "op", "engine"], operators, numbers=5),
            "",
            f"By node, the slowest {len(slowest)} of {len(self.rows)}:",
            *table([*header, "op", "kernel", "source"], nodes, numbers=4),
        ]

    def to_dict(self) -> dict[str, Any]:
        rows = {"operators": self.by_operator(), "nodes": self.rows}
        summary = {"name": self.name, "inputs": self.inputs, "runs": self.runs, "ms": self.ms}
        return summary | {
            key: [asdict(r) | r.rates() for r in group] for key, group in rows.items()
        }


def _slowest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.ms)


def measure(name: str, model: Model, arguments: Arguments, runs: int) -> Profile:
    arguments.run()
    calls = []
    for _ in range(runs):
        start = time.perf_counter()
        arguments.run()
        calls.append((time.perf_counter() - start) * 1e3)
    events: dict[int, list[Event]] = defaultdict(list)
    model.observe(lambda event: events[event.node].append(Event.from_buffer_copy(event)))
    try:
        for _ in range(runs):
            arguments.run()
    finally:
        model.observe(None)
    nodes, rows = model.nodes(), []
    for index, step in events.items():
        node, each = nodes[index], max(len(step) // runs, 1)  # a loop's steps repeat in a call
        totals = (sum(e.duration_ns for e in step[i : i + each]) for i in range(0, len(step), each))
        ms = statistics.median(totals) / 1e6
        work = (sum(e.bytes for e in step[:each]), sum(e.flops for e in step[:each]))
        rows.append(Row(node.op, node.engine, node.kernel, node.name, 1, ms, *work))
    return Profile(name, arguments.describe(), runs, statistics.median(calls), rows)


def trace(profiles: Sequence[Profile]) -> dict[str, Any]:
    """Chrome's trace format, which Perfetto opens: each delegate's steps, end to end."""
    events: list[dict[str, Any]] = []
    for index, profile in enumerate(profiles):
        track = {"pid": 1, "tid": index + 1}
        events.append({"name": "thread_name", "ph": "M", "args": {"name": profile.name}} | track)
        start = 0.0
        for row in profile.rows:
            details = {"source": row.name, "kernel": row.kernel} | row.rates()
            timing = {"ph": "X", "ts": start, "dur": row.ms * 1e3}
            events.append({"name": row.op, "cat": row.engine, "args": details} | timing | track)
            start += row.ms * 1e3
    return {"traceEvents": events}
