"""Results as Markdown."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks import hide, targets
from benchmarks.cases import (
    ALL,
    CORE,
    DECODE_TOKENS,
    DECODERS,
    FIXED_THREADS,
    FLOATS,
    FURTHER,
    IN_PLUGIN,
    ONE_BY_ONE,
    PEERS,
    PREFILL_TOKENS,
    TRANSFORMERS,
    Case,
    select,
)
from benchmarks.results import FailedError, Result, Results, name_of

Column = tuple[str, Callable[[Result], str]]


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    if not body:
        return ""
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * width for width in widths]
    lines = (" | ".join(map(str.ljust, row, widths)) for row in (head, rule, *body))
    return "\n".join(f"| {line} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _columns(columns: Sequence[Column], results: Iterable[Result]) -> str:
    def cell(show: Callable[[Result], str], result: Result) -> str:
        try:
            return show(result)
        except KeyError:
            return ""

    rows = ([cell(show, result) for _, show in columns] for result in results)
    return _table([title for title, _ in columns], rows)


def _scaled(field: str, scale: float = 1) -> Callable[[Result], str]:
    return lambda result: _number(result[field] * scale)


def _timing(phase: str, convert: Callable[[float], float]) -> Callable[[Result], str]:
    def show(result: Result) -> str:
        if "failure" in result:
            return str(result["failure"])
        timing = result[phase]
        spread = f"±{timing['spread'] / 2:.0%}" if timing["samples"] > 1 else "(once)"
        return f"{_number(convert(timing['median']))} {spread}"

    return show


_MILLISECONDS = _timing("call", lambda seconds: seconds * 1e3)
_CASE: list[Column] = [
    ("model", "{0[model]}".format),
    ("format", "{0[format]}".format),
    ("runtime", "{0[runtime]}".format),
]
_COSTS: list[Column] = [
    ("delegates + host ops", "{0[delegate_calls]} + {0[host_operators]}".format),
    ("lowering, CPU s", _scaled("lowering_cpu_seconds")),
    ("load, ms", _scaled("load_seconds", 1e3)),
    ("first call, ms", _scaled("first_call_seconds", 1e3)),
    ("peak MB", _scaled("peak_bytes", 1e-6)),
    ("file MB", _scaled("file_bytes", 1e-6)),
]


def in_order(run: Results, decoders: bool) -> list[Result]:
    """By model and format as the suite lists them, with Lanewise first."""
    models, formats = [case.model for case in ALL], [case.format for case in ALL]
    return sorted(
        (result for result in run.models if (result["model"] in DECODERS) == decoders),
        key=lambda result: (
            models.index(result["model"]),
            formats.index(result["format"]),
            not result["runtime"].startswith("lanewise"),
        ),
    )


def _machine(run: Results) -> str:
    template = "{cpu}, {kernels} kernels, {threads} threads, {system}, with {versions}."
    return template.format(**run.machine)


def _targets(run: Results) -> str:
    parts = {"measured": run} | ({hide.LABEL: run.hidden} if run.hidden else {})

    def cells(target: targets.Target, value: float | None) -> list[str]:
        if value is None:
            return ["", ""]
        figure = "a case failed" if math.isnan(value) else _number(value)
        return [figure, "yes" if target.is_met(value) else "**no**"]

    rows = []
    for target in targets.every():
        goal = f"≥ {target.at_least:g}" if target.at_least else f"≤ {target.at_most:g}"
        figures = [cell for part in parts.values() for cell in cells(target, target.value(part))]
        if any(figures):
            rows.append([target.label, goal, *figures])
    return _table(["figure", "goal", *(word for name in parts for word in (name, "met"))], rows)


def _times(run: Results) -> str:
    variants = (*FIXED_THREADS, ONE_BY_ONE)
    results = [r for r in in_order(run, decoders=False) if r["runtime"] not in variants]
    cells = {name_of(result): _MILLISECONDS(result).split(" ±")[0] for result in results}
    runtimes = list(dict.fromkeys(result["runtime"] for result in results))
    rows = (
        [model, name, *(cells.get(f"{model}/{name}/{runtime}", "") for runtime in runtimes)]
        for model, name in dict.fromkeys((r["model"], r["format"]) for r in results)
    )
    return _table(["model", "format", *runtimes], rows)


def _models(run: Results) -> str:
    columns: list[Column] = [
        ("ms", _MILLISECONDS),
        ("error", "{0[error]:.1e}".format),
        ("eager's error", "{0[eager_error]:.1e}".format),
    ]
    return _columns([*_CASE, *columns, *_COSTS], in_order(run, decoders=False))


def _decoders(run: Results) -> str:
    columns: list[Column] = [
        ("prefill, tokens/s", _timing("prefill", lambda seconds: PREFILL_TOKENS / seconds)),
        ("decode, tokens/s", _timing("decode", lambda seconds: DECODE_TOKENS / seconds)),
        ("divergence", "{0[divergence]:.2g}".format),
        ("loaded MB", _scaled("loaded_bytes", 1e-6)),
    ]
    return _columns([*_CASE, *columns, *_COSTS], in_order(run, decoders=True))


def _kernels(run: Results) -> str:
    def show(kernel: Result) -> str:
        in_operations = kernel["ceiling"] in ("fp32", "bf16", "int8")
        rate, unit = ("gops", "GOP/s") if in_operations else ("gbps", "GB/s")
        return f"{_number(kernel[rate])} {unit}, {kernel['share']:.0%}"

    cells = {(kernel["case"], kernel["variant"]): show(kernel) for kernel in run.kernels}
    variants = list(dict.fromkeys(variant for _, variant in cells))
    ceilings: dict[str, list[str]] = {}
    for case, ceiling in dict.fromkeys((k["case"], k["ceiling"]) for k in run.kernels):
        ceilings.setdefault(case, []).append(ceiling)
    rows = (
        [case, ", ".join(names), *(cells.get((case, variant), "") for variant in variants)]
        for case, names in ceilings.items()
    )
    return _table(["kernel", "ceiling", *variants], rows)


def _fp6_conversion(run: Results) -> str:
    columns: list[Column] = [
        ("job", "{0[job]}".format),
        ("by", "{0[runtime]}".format),
        ("ms", _scaled("seconds", 1e3)),
    ]
    return _columns(columns, run.fp6_conversion)


def _weights(run: Results) -> str:
    def speed(position: int) -> Callable[[Result], str]:
        return lambda row: _number(1 / row[f"seconds_at_{position}"])

    columns: list[Column] = [
        *_CASE,
        ("file MB", _scaled("file_bytes", 1e-6)),
        ("divergence", "{0[divergence]:.2g}".format),
        ("tokens/s at 128", speed(128)),
        ("at 4,000", speed(4000)),
        ("read ceiling at 128, GB/s", _scaled("ceiling_at_128", 1e-9)),
        ("export, s", _scaled("export_seconds")),
        ("export, peak MB", _scaled("export_peak_bytes", 1e-6)),
    ]
    return _columns(columns, run.weights)


def _serving(run: Results) -> str:
    """Each pair is a median and a 99th percentile, in milliseconds."""

    def pair(name: str) -> Callable[[Result], str]:
        return lambda row: " / ".join(_number(row[f"{name}_{p}"] * 1e3) for p in ("median", "p99"))

    columns: list[Column] = [
        ("runtime", "{0[runtime]}".format),
        ("short, idle", pair("idle")),
        ("beside a long call", pair("same")),
        ("beside another model's", pair("other")),
        ("mixed: requests/s", _scaled("rate")),
        ("short", pair("short")),
        ("long", pair("long")),
    ]
    return _columns(columns, run.serving)


def _verdict(result: Result) -> str:
    low, high = result.get("interval", (0, 0))
    return "faster" if low > 1 else "slower" if high < 1 else "tie"


def _plugin_file(row: Result) -> str:
    label = IN_PLUGIN[Case(row["model"], row["format"], "onnxruntime")]
    return f"{label} ({row['failure']})" if "failure" in row else label


def _plugin(run: Results) -> str:
    def pair(field: str, scale: float) -> Callable[[Result], str]:
        sides = _scaled(f"lanewise_{field}", scale), _scaled(f"cpu_{field}", scale)
        return lambda row: " / ".join(side(row) for side in sides)

    columns: list[Column] = [
        ("file", _plugin_file),
        ("speed-up", lambda row: f"{row['cpu_seconds'] / row['lanewise_seconds']:.2f}"),
        ("call, ms", pair("seconds", 1e3)),
        ("creating the session, ms", pair("load_seconds", 1e3)),
        ("memory then, MiB", pair("bytes", 2**-20)),
        ("after a call", pair("bytes_in_use", 2**-20)),
    ]
    return _columns(columns, run.plugin)


def _plugin_answers(run: Results) -> str:
    columns: list[Column] = [
        ("file", _plugin_file),
        ("Lanewise from the CPU provider", "{0[distance]:.1e}".format),
        ("the CPU provider from itself", "{0[cpu_distance]:.1e}".format),
        ("each from fp32", "{0[lanewise_error]:.3f} / {0[cpu_error]:.3f}".format),
        ("with a fixed source", "{0[fixed_distance]:.1e}".format),
    ]
    return _columns(columns, run.plugin)


def operators(results: list[Result]) -> str:
    """The cases in which Lanewise gains least come first."""
    rows = [
        [r["case"], "", "", r["failure"], "", "", ""]
        if "failure" in r
        else [
            r["case"],
            *(f"{r[side] * 1e6:.0f}" for side in ("lanewise_seconds", "eager_seconds")),
            f"{r['speedup']:.2f}",
            "{:.2f} to {:.2f}".format(*r["interval"]),
            _verdict(r),
            " ".join(r["kernels"]),
        ]
        for r in sorted(results, key=lambda r: r.get("speedup", 0))
    ]
    head = ["op", "Lanewise, µs", "eager, µs", "speed-up", "interval", "verdict", "kernels"]
    return _table(head, rows)


def _operators(run: Results) -> str:
    return operators(run.operators)


def _operator_summary(run: Results) -> str:
    speedups = np.array([result.get("speedup", 0) for result in run.operators])
    if not speedups.size:
        return ""
    counts = np.histogram(speedups, [0, 0.8, 0.95, 1.05, 2, np.inf])[0]
    head = ["cases", "median speed-up", "under 0.8", "to 0.95", "to 1.05", "to 2", "more"]
    row = [str(speedups.size), f"{np.median(speedups):.2f}", *map(str, counts)]
    verdicts, found = ["slower", "tie", "faster"], list(map(_verdict, run.operators))
    return _table(head + verdicts, [row + [str(found.count(verdict)) for verdict in verdicts]])


def _slow_operators(run: Results) -> str:
    return operators([result for result in run.operators if result.get("speedup", 0) < 1])


def _baseline(run: Results) -> str:
    """The two take each turn one after the other, so a turn's ratio is free of slower drift."""
    ours = {name_of(result): result for result in run.models}
    rows = []
    for theirs in run.baseline:
        name = name_of(theirs)
        failures = [r["failure"] for r in (ours.get(name, {}), theirs) if "failure" in r]
        if failures:
            rows.append([name, "", failures[0], "", "", ""])
            continue
        for phase in ("call", "prefill", "decode"):
            if phase in theirs and name in ours:
                pairs = zip(ours[name][phase]["turns"], theirs[phase]["turns"], strict=False)
                ratios = [new / old for new, old in pairs]
                low, median, high = np.percentile(ratios, [25, 50, 75])
                times = f"{median:.2f}", f"{low:.2f} to {high:.2f}", str(len(ratios))
                load = ours[name]["load_seconds"] / theirs["load_seconds"]
                rows.append([name, phase, *times, f"{load:.2f}"])
    head = ["case", "phase", "time over the baseline's", "quartiles", "turns", "load time over its"]
    return _table(head, rows)


def _loading(run: Results) -> str:
    def megabytes(count: int | None) -> str:
        return "" if count is None else f"{count / 1e6:.0f}"

    def row(result: Result) -> list[str]:
        plain, cold, warm = (result[f"{name}_seconds"] for name in ("plain", "cold", "warm"))
        return [
            result["model"],
            *(f"{1e3 * seconds:.1f}" for seconds in (plain, cold, warm)),
            f"{warm / plain:.2f}",
            *(megabytes(result[f"{name}_bytes"]) for name in ("plain", "warm", "shared")),
            f"{result['call_ratio']:.2f}",
        ]

    loads = "no cache, ms", "cold, ms", "warm, ms", "warm over no cache"
    memory = "private MB, no cache", "private MB, warm", "shared MB"
    return _table(["model", *loads, *memory, "call, mapped over private"], map(row, run.loading))


_HEADLINE_PEERS = {
    "stock ExecuTorch": ("stock", "export_llm"),
    "ONNX Runtime": ("onnxruntime",),
    "OpenVINO": ("openvino",),
    "eager PyTorch": ("eager",),
    "llama.cpp": ("llama.cpp",),
}
_HEADLINES = (
    *((f"transformers, {name}", TRANSFORMERS, name, "call") for name in FLOATS),
    ("transformers, int8", TRANSFORMERS, "8da8w", "call"),
    ("ViT-base, `precision=int8` over fp32", ["vit"], "fp32+int8", "call"),
    ("16 padded texts, fp32", ["padded"], "fp32", "call"),
    ("ResNet-50, fp32", ["resnet"], "fp32", "call"),
    ("ResNet-50, static int8", ["resnet"], "static-int8", "call"),
    ("MobileNetV3, fp32", ["mobilenet"], "fp32", "call"),
    ("EfficientNet-B0, fp32", ["efficientnet"], "fp32", "call"),
    ("HiFi-GAN, fp32", ["vocoder"], "fp32", "call"),
    ("SmolLM2-135M at 4 bits, prefill", ["smollm2"], "8da4w", "prefill"),
    ("SmolLM2-135M at 4 bits, decode", ["smollm2"], "8da4w", "decode"),
)


def _headlines(run: Results) -> str:
    """A peer that is slow in a 16-bit type gets its time in fp32, which its users would pick.

    A figure in brackets is from the run with AVX-512 hidden.
    """

    def speedup(
        run: Results, model: str, format_name: str, phase: str, runtimes: Sequence[str]
    ) -> float:
        stored = Case(model, format_name, "lanewise").file_format
        formats = {stored, "fp32" if stored in FLOATS else "q4_0"}
        peers = [c for c in ALL if c.model == model and c.runtime in runtimes]
        times = [run.seconds(case.name, phase) for case in peers if case.format in formats]
        if not times:
            raise KeyError(model)
        return min(times) / run.seconds(f"{model}/{format_name}/lanewise", phase)

    def figure(run: Results, models: Sequence[str], *how: Any) -> str:
        try:
            return f"{geometric_mean(speedup(run, model, *how) for model in models):.2f}"
        except KeyError:
            return ""
        except FailedError:
            return "a case failed"

    def cell(*what: Any) -> str:
        hidden = figure(run.hidden, *what) if run.hidden else ""
        return f"{figure(run, *what)} ({hidden})".lstrip() if hidden else figure(run, *what)

    rows = (
        [label, *(cell(models, name, phase, runtimes) for runtimes in _HEADLINE_PEERS.values())]
        for label, models, name, phase in _HEADLINES
    )
    filled = [row for row in rows if any(row[1:])]
    columns = zip(["model", *_HEADLINE_PEERS], *filled, strict=True)
    head, *body = zip(*(c for i, c in enumerate(columns) if i == 0 or any(c[1:])), strict=True)
    return _table(head, body)


def _decoding(run: Results) -> str:
    seconds = {(row["model"], row["format"]): row for row in run.weights}
    fields = "seconds_at_128", "seconds_at_4000"
    rows = (
        [f"SmolLM2-{model}", *(f"{theirs[field] / ours[field]:.2f}" for field in fields)]
        for (model, name), ours in seconds.items()
        if name == "int4" and (theirs := seconds.get((model, "q4_0")))
    )
    return _table(["decoding in `int4`, over llama.cpp's Q4_0", "at 128 tokens", "at 4,000"], rows)


_COMPARED: dict[str, Callable[[Result], float]] = {
    "time of a call": lambda result: result["call"]["median"],
    "load time": lambda result: result["load_seconds"],
    "peak memory": lambda result: result["peak_bytes"],
}


def _losses(run: Results) -> str:
    """Sets each of Lanewise's cases beside the best of its peers in the same format."""
    rows = []
    for label, measure in _COMPARED.items():
        figures: dict[str, dict[str, float]] = defaultdict(dict)
        for result in run.models:
            with suppress(KeyError):
                figures["{model} in {format}".format(**result)][result["runtime"]] = measure(result)
        ratios = [
            max((own["lanewise"] / own[peer], peer, case) for peer in peers)
            for case, own in figures.items()
            if "lanewise" in own and (peers := [peer for peer in PEERS if own.get(peer, 0) > 0])
        ]
        if ratios:
            lost = f"{sum(ratio > 1 for ratio, _, _ in ratios)} of {len(ratios)} models"
            rows.append([label, lost, "{:.2f} of {}'s, on {}".format(*max(ratios))])
    return _table(["measure", "some peer does better in", "Lanewise at its worst"], rows)


def _hidden_times(run: Results) -> str:
    return _times(run.hidden) if run.hidden else ""


_SECTIONS = {
    "machine": _machine,
    "kernels": _kernels,
    "operators": _operators,
    "operator_summary": _operator_summary,
    "slow_operators": _slow_operators,
    "fp6": _fp6_conversion,
    "models": _models,
    "times": _times,
    "hidden": _hidden_times,
    "decoders": _decoders,
    "weights": _weights,
    "loading": _loading,
    "serving": _serving,
    "plugin": _plugin,
    "plugin_answers": _plugin_answers,
    "targets": _targets,
    "headlines": _headlines,
    "decoding": _decoding,
    "losses": _losses,
    "baseline": _baseline,
}


def report(run: Results) -> str:
    repeated = "hidden", "slow_operators"
    parts = [section(run) for name, section in _SECTIONS.items() if name not in repeated]
    if run.hidden:
        details = _kernels, _operators, _fp6_conversion, _models, _times, _decoders, _baseline
        parts += [f"With {hide.LABEL}:", *(section(run.hidden) for section in details)]
    return "\n\n".join(filter(None, parts)) + "\n"


# Of some four hundred, the kernels that take most of a model's time.
_PUBLISHED_KERNELS = re.compile(
    "ceiling/|attention/(float32|bfloat16)/(plain|causal)|conv/float32|linear/float32"
    "|linear/.*16/(1x2048|197x768)|quantized/.*x2048x2048|rows/layer_norm/.*/4096"
    "|rows/(softmax|gelu|add)/float32/197"
)


def _core_of(run: Results) -> Results:
    names = {case.name for case in select(CORE)}
    models = [result for result in run.models if name_of(result) in names]
    return Results(run.machine, models, run.kernels, hidden=run.hidden and _core_of(run.hidden))


_FURTHER_NAMES = {case.name for case in select(FURTHER)}


def _is_further(result: Result) -> bool:
    return name_of(result) in _FURTHER_NAMES


def without_further(run: Results) -> Results:
    return replace(run, models=[result for result in run.models if not _is_further(result)])


def _further_of(run: Results) -> Results:
    parts = {name: getattr(run, name) for name in ("operators", "loading", "serving", "plugin")}
    return Results(run.machine, list(filter(_is_further, run.models)), **parts)


def _language_of(run: Results) -> Results:
    return Results(run.machine, weights=run.weights, pretrained=run.pretrained)


_GROUPS = {"core ": _core_of, "further ": _further_of, "language ": _language_of}
MARKER = re.compile(rf"<!-- ({'|'.join(_GROUPS)})?(?!end )(\w+) -->.*?<!-- end -->", re.DOTALL)


def _without_rows(table: str, others: str) -> str:
    """Drops the rows whose first cell is that of a row of `others`."""
    lines = table.splitlines()
    taken = {line.split("|")[1].strip() for line in others.splitlines()[2:]}
    rows = (line for line in lines[2:] if line.split("|")[1].strip() not in taken)
    return "\n".join([*lines[:2], *rows])


def fill(page: str, run: Results) -> str:
    """Rewrites what stands between each `<!-- NAME -->` and `<!-- end -->` in the page.

    A `<!-- core NAME -->` has only the cases of --core. `language` has those of from_pretrained,
    and `further` the rest of --further. A section is left alone if the run has none of its models.
    """
    run = replace(run, kernels=[k for k in run.kernels if _PUBLISHED_KERNELS.match(k["case"])])
    groups = {name: part_of(run) for name, part_of in _GROUPS.items()}
    rest = replace(without_further(run), hidden=None)
    beyond_core = replace(rest, models=[r for r in rest.models if r not in groups["core "].models])

    def rewrite(match: re.Match[str]) -> str:
        section, group = _SECTIONS[match[2]], groups.get(match[1])
        if section in (_plugin, _plugin_answers):
            if not run.plugin:
                return match[0]
        elif not (group.models or group.weights if group else beyond_core.models):
            return match[0]
        text = section(group or (beyond_core if section is _models else rest))
        if not group and section in (_targets, _headlines):
            for other in groups.values():
                text = _without_rows(text, section(other))
        return f"<!-- {match[1] or ''}{match[2]} -->\n{text}\n<!-- end -->"

    return MARKER.sub(rewrite, page)
