"""A report as Markdown, whose tables are also aligned for a terminal."""

from collections.abc import Iterable, Sequence

from lanewise._bench.measure import Report, Result


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], numbers: range) -> list[str]:
    """The columns in `numbers` are flush right."""
    cells = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if i in numbers else "<" for i in range(len(widths))]
    rule = ["-" * (w - 1) + (":" if i in numbers else "-") for i, w in enumerate(widths)]
    lines = (map("{:{}{}}".format, row, aligns, widths) for row in [header, rule, *cells[1:]])
    return [f"| {' | '.join(line)} |" for line in lines]


def _rate(rate: float, ceiling: str) -> str:
    return f"{rate / 1e9:.1f} {'GB/s' if ceiling == 'read' else 'Gop/s'}"


def _row(report: Report, result: Result, first: bool) -> list[str]:
    kinds = (result.ceiling, "fp32") if result.ceiling == "bf16" else (result.ceiling,)
    best = max((c for c in report.ceilings if c.name in kinds), key=lambda c: c.rate, default=None)
    error = "not finite" if result.error is None else f"{result.error:.0e}"
    return [
        result.case if first else "",
        result.engine,
        result.kernel + " *" * result.default,
        f"{result.seconds * 1e3:.3f}",
        _rate(result.rate, result.ceiling),
        f"{result.rate / best.rate:.0%} of {best.name} {best.unit}" if best else "",
        error if result.right else f"**WRONG: {error}**",
    ]


def markdown(report: Report) -> str:
    results = report.results
    wrong = sum(not result.right for result in results)
    ceilings = [[c.name, c.unit, _rate(c.rate, c.name)] for c in report.ceilings]
    rows = [_row(report, r, i == 0 or results[i - 1].case != r.case) for i, r in enumerate(results)]
    header = ["case", "engine", "kernel", "ms", "rate", "of the best ceiling", "error"]
    lines = [
        "## Machine",
        "",
        *(f"- {name}: {value}" for name, value in report.machine.items()),
        "",
        "## Ceilings",
        "",
        *_table(["ceiling", "unit", "rate"], ceilings, range(2, 3)),
        "",
        "## Kernels",
        "",
        *_table(header, rows, range(3, 7)),
        "",
        f"{wrong} of {len(results)} answers are wrong."
        if wrong
        else f"All {len(results)} answers are right.",
        "An error is the largest difference from float64, over the largest result.",
        "Times are the best of several, and a star marks the kernel that a model gets.",
        "Winograd's method, Accelerate, FMLAL and weights that stay in a cache can pass a ceiling.",
    ]
    for title, items in (("Choices at load", report.tuning), ("Left out", report.skipped)):
        lines += ["", f"## {title}", "", *(f"- {item}" for item in items)] if items else []
    return "\n".join(lines)
