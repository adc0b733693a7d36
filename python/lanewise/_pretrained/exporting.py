"""Turns a checkpoint into a folder of graphs.

An encoder has one, `encoder`. A decoder has `decoder`, which takes some tokens and keeps its cache.
An encoder-decoder has both, and `cross`, which gives cross-attention's keys and values.
"""

import contextlib
import inspect
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from lanewise import _stored
from lanewise._aten.nodes import example
from lanewise._compat import FakeTensorMode
from lanewise._library import Error, Status
from lanewise._pretrained import attention
from lanewise._pretrained.checkpoint import Checkpoint
from lanewise._pretrained.decoder import CHUNK
from lanewise._pretrained.folder import Decoding, Encoding, Manifest, Recipe, graph_file
from lanewise._pretrained.tracing import Example, Trace, trace
from lanewise._torch.region import Region

# The sizes of the examples differ, so that torch takes no two for equal.
_BATCH, _TOKENS, _SLOTS, _KEPT, _SOURCE_TOKENS = 2, 5, 11, 3, 7
_USUAL_CONTEXT = 8192
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}


def export(source: str, revision: str | None, recipe: Recipe, folder: Path) -> None:
    with _explained(source), _default_modes(), _progress() as progress:
        checkpoint = Checkpoint(source, revision, recipe)
        model = checkpoint.model
        checkpoint.copy_companions(folder)
        progress("Tracing", 0, 1)
        parts, encoding, decoding = _trace_all(model, _processed_sides(folder))
        if recipe.is_quantized:
            progress("Quantizing", 0, 1)
            checkpoint.quantize(progress)
        for index, (name, (traced, region)) in enumerate(parts.items()):
            progress("Saving", index, len(parts))
            _stored.save(traced.build(region, checkpoint.bind), folder / graph_file(name))
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    if decoding:
        model.generation_config.to_json_file(folder / "generation_config.json")
    files = sorted(path.name for path in folder.iterdir())
    Manifest(type(model).__name__, recipe.weights, files, encoding, decoding).write(folder)


@contextlib.contextmanager
def _default_modes() -> Iterator[None]:
    """An export is kept for later calls, so the modes of this one must not shape it."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError):
        raise
    except Error as error:
        raise Error(f"cannot export {source}: {error}", error._status) from error.__cause__
    except Exception as error:  # a model's code may fail in any way under a trace
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise Error(f"cannot export {source}: {cause}", Status.UNSUPPORTED) from error


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on stderr, unless transformers' own are turned off."""
    from tqdm.auto import tqdm

    hidden = not transformers.utils.logging.is_progress_bar_enabled()
    with tqdm(desc="Loading", total=1, leave=False, disable=hidden, unit="step") as bar:

        def show(stage: str, done: int, total: int) -> None:
            if not hidden:
                if (stage, total) != (bar.desc, bar.total):
                    bar.set_description_str(stage, refresh=False)
                    bar.reset(total)
                bar.update(done - bar.n)

        yield show


def _processed_sides(folder: Path) -> list[int] | None:
    """Of the images that the processor gives. A trace may hold only for sizes like its example."""
    path = folder / "preprocessor_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    size = settings.get("crop_size" if settings.get("do_center_crop") else "size")
    if isinstance(size, dict) and size.get("height") and size.get("width"):
        return [size["height"], size["width"]]
    return None


def _trace_all(
    model: Any, sides: list[int] | None
) -> tuple[dict[str, tuple[Trace, Region]], Encoding | None, Decoding | None]:
    if not model.can_generate():
        encoder, encoding = _trace_encoder(model, model, sides)
        return {"encoder": (encoder, encoder.whole())}, encoding, None
    if not model.config.is_encoder_decoder:
        decoder, decoding = _trace_decoder(model, {})
        return {"decoder": (decoder, decoder.whole())}, None, decoding
    encoder, encoding = _trace_encoder(model, model.get_encoder(), sides)
    states = example(encoder.program.outputs[0])
    length = states.shape[1] if isinstance(states.shape[1], int) else None
    sizes = _BATCH, length or _SOURCE_TOKENS
    axes = "batch", None if length else "source"
    extra = {"states": Example(torch.zeros(*sizes, states.shape[2], dtype=states.dtype), axes)}
    if "attention_mask" in encoding.inputs:
        extra["source_mask"] = Example(torch.ones(sizes, dtype=torch.long), axes)
    decoder, decoding = _trace_decoder(model, extra)
    cross, step = decoder.split("states")
    parts = {"encoder": (encoder, encoder.whole()), "cross": (decoder, cross)}
    return parts | {"decoder": (decoder, step)}, encoding, decoding


def _argument_names(module: nn.Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _encoder_inputs(encoder: Any, sides: list[int] | None) -> dict[str, Example]:
    config, main, accepted = encoder.config, encoder.main_input_name, _argument_names(encoder)
    if {"input_ids", "pixel_values"} <= accepted:
        raise Error(
            "it takes both text and images; choose one tower's class with architecture=",
            Status.UNSUPPORTED,
        )
    if main == "input_ids":
        names = [n for n in ("input_ids", "attention_mask", "token_type_ids") if n in accepted]
        shape = _BATCH, _SOURCE_TOKENS
        return {n: Example(torch.ones(shape, dtype=torch.long), ("batch", "length")) for n in names}
    if main == "pixel_values":
        size = sides or getattr(config, "image_size", None) or 224
        sides = list(size) if isinstance(size, list | tuple) else [size, size]
        pixels = torch.zeros(
            _BATCH, getattr(config, "num_channels", 3), *sides, dtype=encoder.dtype
        )
        found = {main: Example(pixels, ("batch", None, "height", "width"))}
        if "pixel_mask" in accepted:
            mask = torch.ones(_BATCH, *sides, dtype=torch.long)
            found["pixel_mask"] = Example(mask, ("batch", "height", "width"))
        return found
    if main == "input_values":
        return {main: Example(torch.zeros(_BATCH, 16000, dtype=encoder.dtype), ("batch", "length"))}
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
        return {main: Example(torch.zeros(_BATCH, *shape, dtype=encoder.dtype), ("batch",))}
    raise Error(f"the shape of its input, {main}, is not known", Status.UNSUPPORTED)


def _trace_encoder(model: Any, encoder: Any, sides: list[int] | None) -> tuple[Trace, Encoding]:
    inputs = _encoder_inputs(encoder, sides)
    options = {"use_cache": False} if "use_cache" in _argument_names(encoder) else {}
    layout: dict[str, int | None] = {}
    kinds: list[type] = []

    def call(**given: Tensor) -> list[Tensor]:
        result, tensors = encoder(**given, **options, return_dict=True), []
        kinds.append(type(result))
        for name, value in result.items():
            parts = list(value) if isinstance(value, list | tuple) else [value]
            if not all(isinstance(part, Tensor) for part in parts):
                raise Error(f"its output {name} is not made of tensors", Status.UNSUPPORTED)
            layout[name] = None if isinstance(value, Tensor) else len(parts)
            tensors += parts
        return tensors

    traced = trace(model, call, inputs)
    return traced, Encoding(list(inputs), f"{kinds[0].__module__}:{kinds[0].__name__}", layout)


def _trace_decoder(model: Any, source: dict[str, Example]) -> tuple[Trace, Decoding]:
    """`source` has what it takes from an encoder, if there is one."""
    accepted = _argument_names(model)
    text = model.config.get_text_config(decoder=True)
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Error(
            f"it keeps a state other than keys and values, for {', '.join(sorted(others))}",
            Status.UNSUPPORTED,
        )
    if "cache" not in accepted or model.get_output_embeddings() is None:
        raise Error("it does not generate tokens from a cache of keys", Status.UNSUPPORTED)
    if not source and "pixel_values" in accepted:
        raise Error(
            "it takes both text and images; choose its text class with architecture=",
            Status.UNSUPPORTED,
        )
    longest = _fix_rope(model)
    limits = (getattr(text, f"max_{n}", None) for n in ("position_embeddings", "target_positions"))
    context = min(n for n in (*limits, longest, _USUAL_CONTEXT) if n and n > 0)
    try:
        traced = _trace_with_states(model, source)
        return traced, Decoding(context, longest, attention.has_window(traced.program.graph), False)
    except Exception:  # a model with attention of its own may fail in any way on our stand-ins
        traced = _trace_with_carried_cache(model, source)
    warnings.warn(
        f"{type(model).__name__} computes attention in a way of its own, so each token copies its "
        "cache, and kv_cache does not apply",
        stacklevel=2,
    )
    return traced, Decoding(context, longest, False, True)


def _logits(model: Any, given: Mapping[str, Tensor], mask: Tensor, cache: Any) -> Tensor:
    prefix = "decoder_" if "states" in given else ""
    arguments: dict[str, Any] = {
        f"{prefix}input_ids": given["ids"],
        f"{prefix}attention_mask": mask,
    }
    if f"{prefix}position_ids" in _argument_names(model):
        arguments[f"{prefix}position_ids"] = given["position_ids"]
    if prefix:
        cache = attention.with_cross_attention(cache)
        arguments["encoder_outputs"] = BaseModelOutput(given["states"])
    if "source_mask" in given:
        arguments["attention_mask"] = given["source_mask"]
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: args[0][:, given["kept"]]):
        return model(**arguments, cache=cache, use_cache=True, return_dict=True).logits  # type: ignore[no-any-return]


def _per_token(dtype: torch.dtype = torch.long) -> Example:
    return Example(torch.ones(_BATCH, _TOKENS, dtype=dtype), ("batch", "tokens"), {"tokens": CHUNK})


def _trace_with_states(model: Any, source: dict[str, Example]) -> Trace:
    inputs = {
        "ids": _per_token(),
        "position_ids": _per_token(),
        "positions": Example(torch.arange(_TOKENS), ["tokens"]),
        "mask": Example(torch.ones(_BATCH, _SLOTS, dtype=torch.bool), ("batch", "slots")),
        "sources": Example(torch.arange(_BATCH), ["batch"]),
        "kept": Example(torch.arange(_KEPT), ["kept"]),
    }

    def call(**given: Tensor) -> list[Tensor]:
        mask = given["mask"]
        recorder.cache = attention.TracedCache(given["positions"], given["sources"], mask.shape[1])
        return [_logits(model, given, mask, recorder.cache)]

    with attention.replaced(model) as recorder:
        traced = trace(model, call, inputs | source)
    attention.check_uses(traced.program.graph)
    return traced


def _trace_with_carried_cache(model: Any, source: dict[str, Example]) -> Trace:
    inputs = {
        "ids": _per_token(),
        "position_ids": _per_token(),
        "mask": _per_token(torch.bool),
        "kept": Example(torch.arange(_KEPT), ["kept"]),
        "earlier_mask": Example(torch.ones(_BATCH, _SLOTS, dtype=torch.bool), ("batch", "slots")),
    }
    first = attention.CarriedCache([])
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = {name: mode.from_tensor(given.tensor) for name, given in (inputs | source).items()}
        _logits(model, fakes, fakes["mask"], first)
    if not first.joined:
        raise Error("it does not generate tokens from a cache of keys", Status.UNSUPPORTED)
    carried = {
        f"earlier_{index}": Example(
            torch.zeros(_BATCH, rows.shape[1], _SLOTS, rows.shape[3], dtype=rows.dtype),
            ("batch", None, "slots"),
        )
        for index, rows in enumerate(first.joined)
    }

    def call(**given: Tensor) -> list[Tensor]:
        cache = attention.CarriedCache([given[name] for name in carried])
        mask = torch.cat([given["earlier_mask"], given["mask"]], dim=1)
        return [_logits(model, given, mask, cache), *cache.joined]

    return trace(model, call, inputs | carried | source, each_block=True)


def _fix_rope(model: nn.Module) -> int | None:
    """Some kinds of RoPE change their frequencies past a length. This returns that length."""
    limits = []
    for module in model.modules():
        rope: Any = module
        if (kind := getattr(rope, "rope_type", None)) in ("dynamic", "longrope"):
            limits.append(
                rope.original_max_seq_len
                if kind == "dynamic"
                else rope.config.rope_parameters["original_max_position_embeddings"]
            )
            rope.rope_type = "default"
    return min(limits, default=None)
