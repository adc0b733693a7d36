"""Results as SVG charts."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.cases import DECODE_TOKENS
from benchmarks.results import Results
from benchmarks.tables import in_order

_PEER_MARKERS = {"stock": "o", "onnxruntime": "s", "openvino": "v", "eager": "^", "inductor": "D"}
_LEAST_DIVERGENCE = 1e-4  # the axis is linear below this, so that fp32 has a place on it


def _save(figure: Any, path: Path) -> None:
    # Text stays text, and equal results give equal files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lanewise"}):
        figure.savefig(path, metadata={"Date": None})


def _speedups(run: Results, path: Path) -> None:
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for result in in_order(run, decoders=False):
        if "call" in result:
            times["{model} {format}".format(**result)][result["runtime"]] = result["call"]["median"]
    rows = {k: row for k, row in times.items() if "lanewise" in row and row.keys() & _PEER_MARKERS}
    if not rows:
        return
    figure = Figure(figsize=(8, 1.4 + 0.26 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="The peer's time over Lanewise's")
    for peer, marker in _PEER_MARKERS.items():
        ratios = [row.get(peer, float("nan")) / row["lanewise"] for row in rows.values()]
        axes.plot(ratios, list(rows), marker, label=peer, alpha=0.8)
    axes.axvline(1, color="black", linewidth=1)
    axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(_PEER_MARKERS))
    _save(figure, path)


def _weight_formats(run: Results, path: Path) -> None:
    results = [r for r in run.models if r["model"] == "smollm2" and "decode" in r]
    if not results:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="KL divergence from fp32, nats", ylabel="Decode, tokens/s")
    for result in results:
        ours = result["runtime"] == "lanewise"
        point = result["divergence"], DECODE_TOKENS / result["decode"]["median"]
        axes.plot(*point, "oC0" if ours else "sC1")
        label = result["format"] if ours else "{runtime} {format}".format(**result)
        axes.annotate(label, point, xytext=(6, -3), textcoords="offset points", fontsize=8)
    axes.set_xscale("symlog", linthresh=_LEAST_DIVERGENCE, linscale=0.3)
    axes.set(xlim=(-_LEAST_DIVERGENCE / 2, 3), ylim=(0, None))
    axes.set_title("SmolLM2-135M: Lanewise (circles) and its peers (squares)")
    axes.grid(alpha=0.3)
    _save(figure, path)


def _divergence_by_size(run: Results, path: Path) -> None:
    rows = sorted((r for r in run.weights if r["model"] == "135M"), key=lambda r: r["file_bytes"])
    if not rows:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(
        xlabel="File, MB", ylabel="KL divergence from fp32, nats", yscale="log"
    )
    for runtime, style in (("lanewise", "o-C0"), ("llama.cpp", "s-C1")):
        own = [row for row in rows if row["runtime"] == runtime]
        points = [(row["file_bytes"] / 1e6, row["divergence"]) for row in own]
        axes.plot(*zip(*points, strict=True), style, label=runtime, linewidth=0.7)
        for row, point in zip(own, points, strict=True):
            axes.annotate(
                row["format"], point, xytext=(6, 2), textcoords="offset points", fontsize=8
            )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title("SmolLM2-135M: error against size")
    axes.legend()
    axes.grid(alpha=0.3, which="both")
    _save(figure, path)


def draw(run: Results, folder: Path) -> None:
    _speedups(run, folder / "speedups.svg")
    _weight_formats(run, folder / "weight-formats.svg")
    _divergence_by_size(run, folder / "divergence-by-size.svg")
