"""The project's goals, each a figure worked out from one run."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from benchmarks.cases import (
    ALL,
    CNNS,
    DECODE_TOKENS,
    DECODERS,
    EAGER_EXPERTS,
    FLOATS,
    IN_PLUGIN,
    MIXTURES,
    ONE_BY_ONE,
    PADDED,
    PEERS,
    PREFILL_TOKENS,
    TRANSFORMERS,
    Case,
)
from benchmarks.results import FailedError, Results

_BIG_FOUR = (*TRANSFORMERS, "resnet")
_HALVES = ("fp16", "bf16")
_QUANTIZED = ("8da8w", "8da4w", "int4", "fp6", "static-int8")
_DECODER_PEERS = ("smollm2/8da4w/export_llm", "smollm2/q4_0/llama.cpp")
_DECODER = "smollm2/8da4w/lanewise"


@dataclass(frozen=True)
class Target:
    label: str
    figure: Callable[[Results], float]  # raises KeyError if the run lacks a case
    at_least: float | None = None
    at_most: float | None = None

    def value(self, run: Results) -> float | None:
        """None if the run lacks one of its cases, and NaN if one failed."""
        try:
            return self.figure(run)
        except KeyError:
            return None
        except FailedError:
            return math.nan

    def is_met(self, value: float) -> bool:
        return value >= self.at_least if self.at_least else value <= (self.at_most or 0)


def _ours(models: Sequence[str], formats: Sequence[str]) -> list[str]:
    return [
        case.name
        for case in ALL
        if case.runtime == "lanewise" and case.model in models and case.format in formats
    ]


def _worst(field: str, names: Sequence[str], run: Results) -> float:
    return max(float(run.get(name)[field]) for name in names)


def _error_over_eager(names: Sequence[str], run: Results) -> float:
    return max(float(run.get(name)["error"] / run.get(name)["eager_error"]) for name in names)


def _ratio(above: str, below: str, run: Results, phase: str = "call") -> float:
    return run.seconds(above, phase) / run.seconds(below, phase)


def _field_ratio(field: str, above: str, below: str, run: Results) -> float:
    return float(run.get(above)[field] / run.get(below)[field])


def _speedup(
    models: Sequence[str],
    formats: Sequence[str],
    peer: str | None,
    run: Results,
    combine: Callable[[list[float]], float] = geometric_mean,
    ours: str = "lanewise",
) -> float:
    """Over `peer`, or the fastest peer if that is None. Peers load the file without options."""

    def over_peers(model: str, format_name: str) -> float:
        stored = Case(model, format_name, ours).file_format
        peers = [
            case.name
            for case in ALL
            if (case.model, case.format) == (model, stored)
            and case.runtime in ([peer] if peer else PEERS)
        ]
        return min(_ratio(name, f"{model}/{format_name}/{ours}", run) for name in peers)

    return combine([over_peers(model, name) for model in models for name in formats])


def _only_with(int8_dot: bool, figure: Callable[[Results], float], run: Results) -> float:
    if (run.machine["int8_dot"]) != int8_dot:
        raise KeyError("int8_dot")
    return figure(run)


def _lowering_over_stock(names: Sequence[str], run: Results) -> float:
    return max(
        _field_ratio("lowering_cpu_seconds", name, name.replace("lanewise", "stock"), run)
        for name in names
    )


def _half_over_fp32(models: Sequence[str], run: Results) -> float:
    return max(
        _ratio(f"{model}/{half}/lanewise", f"{model}/fp32/lanewise", run)
        for model in models
        for half in _HALVES
    )


def _over_decoder_peers(name: str, phase: str, run: Results) -> float:
    return min(_ratio(peer, name, run, phase) for peer in _DECODER_PEERS)


def _decode_share(run: Results) -> float:
    """A token reads the file, less its int8 embedding table, and the cache so far."""
    result = run.get(_DECODER)
    filled = (PREFILL_TOKENS + DECODE_TOKENS / 2) / DECODERS[result["model"]].cache_length
    per_token = result["file_bytes"] - result["table_elements"] + filled * result["cache_bytes"]
    return float(per_token * DECODE_TOKENS / run.seconds(_DECODER, "decode") / run.read_bandwidth())


def _decoder_memory(run: Results) -> float:
    result = run.get(_DECODER)
    return float((result["loaded_bytes"] - result["cache_bytes"]) / result["file_bytes"])


def _kernel_share(pattern: str, isa: str, run: Results) -> float:
    """The least share of its ceiling among the matching cases."""
    tiers = {"avx512": ("avx512", "avx512vnni"), "neon": ("neon", "neondot")}.get(isa, (isa,))
    kernels = (k for k in run.kernels if k["variant"] in tiers and re.fullmatch(pattern, k["case"]))
    shares = [float(kernel["share"]) for kernel in kernels]
    if not shares:
        raise KeyError(pattern)
    return min(shares)


def _conversion_over_copy(job: str, run: Results) -> float:
    seconds = {(r["job"], r["runtime"]): r["seconds"] for r in run.fp6_conversion}
    return float(seconds[job, "lanewise"] / min(seconds["copy", "torch"], seconds["copy", "numpy"]))


def _correctness() -> Iterator[Target]:
    whole = [case.name for case in ALL if case.runtime == "lanewise"]
    yield Target(
        "Most delegate calls in a model", partial(_worst, "delegate_calls", whole), None, 1
    )
    yield Target(
        "Most host operators in a model", partial(_worst, "host_operators", whole), None, 0
    )
    models = (*_BIG_FOUR, *PADDED, "mobilenet", "efficientnet", "vocoder")
    error = partial(_worst, "error", _ours(models, ["fp32", "fp32+skip"]))
    yield Target("Worst error in fp32", error, at_most=1e-4)
    error = partial(_error_over_eager, _ours(_BIG_FOUR, _HALVES))
    yield Target("Worst error over eager's, fp16 and bf16", error, at_most=1.5)
    error = partial(_error_over_eager, _ours(_BIG_FOUR, _QUANTIZED))
    yield Target("Worst error over eager's, quantized", error, at_most=1.15)


def _transformers() -> Iterator[Target]:
    for name, goal in {"fp32": 1.5, "fp16": 3, "bf16": 3, "8da8w": 2, "8da4w": 2}.items():
        speedup = partial(_speedup, TRANSFORMERS, [name], "stock")
        yield Target(f"Transformers in {name}: speed over stock", speedup, goal)
    for name, goal in {"fp32": 1.4, "fp16": 1.2, "bf16": 1.2}.items():
        speedup = partial(_speedup, TRANSFORMERS, [name], None)
        yield Target(f"Transformers in {name}: speed over the fastest peer", speedup, goal)
    speedup = partial(_speedup, TRANSFORMERS, FLOATS, None, combine=min)
    yield Target("Transformers: least speed over the fastest peer", speedup, 1)
    speedup = partial(_speedup, TRANSFORMERS, ["8da8w"], "onnxruntime")
    yield Target("Transformers in 8da8w: speed over ONNX Runtime's int8", speedup, 1.4)
    halves = partial(_half_over_fp32, TRANSFORMERS)
    yield Target("Transformers: worst time in fp16 or bf16 over fp32", halves, at_most=1.1)
    lowering = partial(_lowering_over_stock, _ours(TRANSFORMERS, [*FLOATS, "8da8w", "8da4w"]))
    yield Target("Transformers: worst lowering time over stock's", lowering, at_most=0.5)
    speedup = partial(_speedup, _BIG_FOUR, ["bf16"], "eager", ours="lanewise-compile")
    yield Target("torch.compile in bf16: speed over eager", speedup, 1.5)


def _padding() -> Iterator[Target]:
    for label, model, name in (
        ("pooled", "padded", "fp32"),
        ("with skip_padding", "padded-states", "fp32+skip"),
    ):
        speedup = partial(_speedup, [model], [name], None)
        yield Target(f"16 padded texts, {label}: speed over the fastest peer", speedup, 2.3)
    speedup = partial(_ratio, f"padded/fp32/{ONE_BY_ONE}", "padded/fp32/lanewise")
    yield Target("16 padded texts, pooled: speed over one call for each", speedup, 1)


def _precision() -> Iterator[Target]:
    for vnni, goal in ((False, 1.9), (True, 5)):
        speedup = partial(_only_with, vnni, partial(_speedup, ["vit"], ["fp32+int8"], None))
        label = f"ViT with precision=int8, {'with' if vnni else 'no'} VNNI"
        yield Target(f"{label}: speed over the fastest peer's fp32", speedup, goal)
    for name, like, goal in (("int8", "torchao's 8da8w", 1.2), ("bf16", "eager's bf16", 1.5)):
        error = partial(_error_over_eager, _ours(TRANSFORMERS, [f"fp32+{name}"]))
        yield Target(f"Worst error with precision={name} over {like}", error, at_most=goal)


def _mixtures() -> Iterator[Target]:
    for model in MIXTURES:
        family, _, tokens = model.partition("-")
        label = f"{family}, {tokens} at a time: worst speed over eager's best experts"
        yield Target(label, partial(_over_best_eager, model), 1.5)


def _over_best_eager(model: str, run: Results) -> float:
    return min(
        _ratio(case.name, f"{model}/{case.format}/lanewise", run)
        for case in ALL
        if case.model == model and case.runtime in ("eager", *EAGER_EXPERTS)
    )


def _cnns() -> Iterator[Target]:
    for model, name, peer, goal in (
        ("resnet", "fp32", None, 1.35),
        ("resnet", "static-int8", None, 1.05),
        ("mobilenet", "fp32", None, 1.25),
        ("efficientnet", "fp32", None, 1.25),
        ("vocoder", "fp32", None, 1.8),
        ("convnext", "fp32", "stock", 1),
    ):
        speedup = partial(_speedup, [model], [name], peer)
        yield Target(f"{model} in {name}: speed over {peer or 'the fastest peer'}", speedup, goal)
    halves = partial(_half_over_fp32, CNNS)
    yield Target("CNNs: worst time in fp16 or bf16 over fp32", halves, at_most=1.1)


def _decoder() -> Iterator[Target]:
    for model, logits in (("smollm2", "last"), ("smollm2-all-logits", "all")):
        for phase in ("prefill", "decode"):
            speedup = partial(_over_decoder_peers, f"{model}/8da4w/lanewise", phase)
            label = f"SmolLM2 in 8da4w, {logits} logits: {phase} speed over the faster peer"
            yield Target(label, speedup, 1.5)
    yield Target("SmolLM2 in 8da4w: decode's share of the read ceiling", _decode_share, 0.8)
    speedup = partial(_over_decoder_peers, "smollm2/fp6+a8/lanewise", "decode")
    yield Target("SmolLM2 in fp6+a8: decode speed over the faster 4-bit peer", speedup, 1)
    longer = partial(_ratio, "smollm2-4096/8da4w/lanewise", _DECODER, phase="decode")
    yield Target("SmolLM2: decode time with a cache of 4096 over 512", longer, at_most=1.1)
    greedy = partial(_worst, "greedy_tokens_equal", ["smollm2/fp32/lanewise"])
    yield Target("SmolLM2 in fp32: greedy tokens equal to eager's", greedy, DECODE_TOKENS)
    label = "SmolLM2 in 8da4w: memory after loading, less the cache, over the file"
    yield Target(label, _decoder_memory, at_most=1.2)
    lowering = partial(_lowering_over_stock, ["smollm2-all-logits/8da4w/lanewise"])
    yield Target("SmolLM2: lowering time over stock's", lowering, at_most=0.5)


def _divergence_within(peer: str, run: Results) -> float:
    """The least among Lanewise's files that are no larger than the peer's."""
    limit = run.weight_format("135M", peer)["file_bytes"]
    ours = (r for r in run.weights if (r["model"], r["runtime"]) == ("135M", "lanewise"))
    return float(min((r["divergence"] for r in ours if r["file_bytes"] <= limit), default=math.nan))


def _int4_figure(model: str, field: str, unit: float, run: Results) -> float:
    return float(run.weight_format(model, "int4")[field] / unit)


def _int4_speedup(model: str, position: int, run: Results) -> float:
    ours, theirs = (run.weight_format(model, name) for name in ("int4", "q4_0"))
    return float(theirs[f"seconds_at_{position}"] / ours[f"seconds_at_{position}"])


def _weights() -> Iterator[Target]:
    for peer, goal in (("q4_0", 0.1), ("q4_k_m", 0.03)):
        label = f"SmolLM2-135M: divergence at no more than {peer.upper()}'s size"
        yield Target(label, partial(_divergence_within, peer), at_most=goal)
    for model in ("135M", "360M"):
        for position in (128, 4000):
            label = f"SmolLM2-{model} in int4, decoding at {position}"
            speedup = partial(_int4_speedup, model, position)
            yield Target(f"{label}: speed over llama.cpp's Q4_0", speedup, 1.9)
            share = partial(_int4_figure, model, f"share_at_{position}", 1)
            yield Target(f"{label}: share of the read ceiling", share, 0.75)
    kept = partial(_int4_figure, "360M", "speed_kept", 1)
    yield Target(
        "SmolLM2-360M in int4: decoding speed at 3,900 tokens over that at 128", kept, 0.55
    )
    label = "SmolLM2-360M in int4, first export"
    minutes = partial(_int4_figure, "360M", "export_seconds", 60)
    yield Target(f"{label}: minutes", minutes, at_most=5)
    peak = partial(_int4_figure, "360M", "export_peak_bytes", 2**30)
    yield Target(f"{label}: peak GiB", peak, at_most=2)


def _pretrained_figure(name: str, run: Results) -> float:
    return run.pretrained[name]


def _pretrained() -> Iterator[Target]:
    for label, name, at_least, at_most in (
        ("SmolLM2 in int4: `generate`'s time over calls", "generate_over_bare_loop", None, 1.1),
        ("SmolLM2 in int4: seconds to load a saved folder", "load_seconds", None, 2),
        ("flan-t5-small in fp32: `generate`'s speed over eager", "t5_over_eager", 3, None),
        ("whisper-tiny in fp32: `generate`'s speed over eager", "whisper_over_eager", 2, None),
        ("A 3B decoder in int4, first export: peak GiB", "large_export_gib", None, 6),
    ):
        yield Target(label, partial(_pretrained_figure, name), at_least, at_most)


def _slowdown(beside: str, run: Results) -> float:
    row = {row["runtime"]: row for row in run.serving}["lanewise"]
    return float(row[beside] / row["idle_median"])


def _serving() -> Iterator[Target]:
    for name, model in (("same", "the same"), ("other", "another")):
        for figure, word in (("median", "median"), ("p99", "99th percentile")):
            label = f"A short call beside a long one of {model} model: {word} over idle time"
            yield Target(label, partial(_slowdown, f"{name}_{figure}"), at_most=8)


def _plugin_ratio(case: Case, above: str, below: str, run: Results) -> float:
    row = run.in_plugin(case.model, case.format)
    return float(row[above] / row[below])


def _plugin() -> Iterator[Target]:
    for case, name in IN_PLUGIN.items():
        label, ratio = f"ONNX Runtime, {name}", partial(_plugin_ratio, case)
        speedup = partial(ratio, "cpu_seconds", "lanewise_seconds")
        yield Target(f"{label}: speed over its CPU provider's", speedup, 1.25)
        for what, field, most in (("load time", "load_seconds", 1.5), ("memory", "bytes", 1)):
            share = partial(ratio, f"lanewise_{field}", f"cpu_{field}")
            yield Target(f"{label}: {what}", share, at_most=most)


def _scaling() -> Iterator[Target]:
    threads = partial(_ratio, "vit/fp32/lanewise-1-thread", "vit/fp32/lanewise-2-threads")
    yield Target("ViT: two threads' speed over one's", threads, 1.9)
    overhead = partial(_ratio, "add/fp32/lanewise", "add/fp32/stock")
    yield Target("One operator: time over stock's", overhead, at_most=1)
    for what in ("batch", "layers"):
        pair = f"blocks-10x-{what}/fp32/lanewise", "blocks/fp32/lanewise"
        yield Target(f"Ten times the {what}: time", partial(_ratio, *pair), at_most=10)
        for label, field in (("load time", "load_seconds"), ("peak memory", "peak_bytes")):
            growth = partial(_field_ratio, field, *pair)
            yield Target(f"Ten times the {what}: {label}", growth, at_most=10)


def _kernels() -> Iterator[Target]:
    for label, pattern, goal in (
        ("Layer norm in fp16 and bf16: share of memcpy", "rows/layer_norm/.*16/4096x1024", 0.7),
        (
            "One row, int8 and int4: share of the read ceiling",
            "quantized/(8da8w|8da4w|int8|int4)/1x2048x2048",
            0.85,
        ),
        ("One row, fp6+a8: share of the read ceiling", "quantized/e2m3_blocks/1x2048x2048", 0.7),
        (
            "Large product in fp32: share of the ceiling",
            "linear/.*32/(197x768x3072|197x3072x768|1500x384x1536)",
            0.75,
        ),
        (
            "Large product in 8da8w: share of the int8 ceiling",
            "quantized/8da8w/128x2048x2048",
            0.65,
        ),
        (
            "Large product in 8da4w: share of the int8 ceiling",
            "quantized/8da4w/128x2048x2048",
            0.55,
        ),
    ):
        for isa in ("avx2", "avx512", "neon"):
            yield Target(f"{label}, {isa}", partial(_kernel_share, pattern, isa), goal)
    for job in ("encode and pack", "unpack and decode"):
        ratio = partial(_conversion_over_copy, job)
        yield Target(f"FP6, {job}: time over a copy's", ratio, at_most=1.5)


def every() -> Iterator[Target]:
    models = _transformers, _padding, _precision, _cnns, _decoder, _weights, _pretrained, _mixtures
    for group in (_correctness, *models, _serving, _plugin, _scaling, _kernels):
        yield from group()
