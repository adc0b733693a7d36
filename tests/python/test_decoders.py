"""Small random language models, exported the plain way, against their own eager logits."""

import copy
import functools
from collections import Counter

import pytest
import torch
import transformers
from executorch.exir import to_edge_transform_and_lower
from torchao.quantization import (
    Int8DynamicActivationIntxWeightConfig,
    IntxWeightOnlyConfig,
    PerAxis,
    PerGroup,
    quantize_,
)
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

import lanewise
from helpers import instructions, load, lower
from lanewise.executorch import LanewisePartitioner
from lanewise.fp6 import Fp6WeightOnlyConfig

CACHE, WORDS = 24, 96
COMMON = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
SIZES = {
    **COMMON,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
FAMILIES = {
    "llama": {**SIZES, "num_hidden_layers": 2, "tie_word_embeddings": True},
    "gpt2": {**COMMON, "n_embd": 64, "n_layer": 1, "n_head": 4},
    "qwen3": {**SIZES, "head_dim": 32},
    "gemma3_text": {**SIZES, "head_dim": 16, "num_key_value_heads": 1, "sliding_window": 6},
    "phi": SIZES,
    "phi3": SIZES,
}
WEIGHTS = {
    "8da4w": Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)),
    "int4": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "int8": IntxWeightOnlyConfig(torch.int8, PerAxis(0)),
    "fp6": Fp6WeightOnlyConfig("e2m3", scaling="row"),
}
TOKENS = torch.randint(WORDS, (1, CACHE), generator=torch.Generator().manual_seed(0))
# A prompt, single tokens, then a second prompt that fills the cache.
CHUNKS = (7, 1, 1, 1, CACHE - 10)


def make(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for vector in model.parameters():
        if vector.dim() == 1:  # norms start as ones and biases as zeros, which would hide faults
            vector += torch.randn_like(vector) / 4
    return model


def wrap(model):
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    return TorchExportableModuleForDecoderOnlyLM(model, 1, CACHE)


def export(model, last_only=False):
    model = copy.deepcopy(model)
    if last_only:
        model.lm_head.register_forward_hook(lambda _, __, logits: logits[:, -1:])
    dim = torch.export.Dim("length", min=1, max=CACHE - 1)
    return wrap(model).export(
        input_ids=TOKENS[:, :3],
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: dim}, "cache_position": {0: dim}},
    )


def lower_whole(exported):
    lowered = lower(exported, "executorch")
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    return lowered


def decode(lowered, tokens=TOKENS):
    calls = zip(tokens.split(CHUNKS, 1), torch.arange(CACHE).split(CHUNKS), strict=True)
    return torch.cat([lowered(ids.clone(), positions.clone())[0] for ids, positions in calls], 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def error(actual, expected):
    return (actual.float() - expected).norm() / expected.norm()


def cases(names, quick):
    return [pytest.param(n, marks=[] if n in quick else pytest.mark.full) for n in names]


@functools.cache
def lowered_family(family):
    model = make(family)
    return model, lower_whole(export(model))


@pytest.mark.parametrize("family", cases(FAMILIES, quick=["llama", "gpt2", "gemma3_text"]))
def test_a_family_runs_whole_and_matches_eager(family):
    model, lowered = lowered_family(family)
    assert_close(decode(lowered), model(TOKENS).logits)
    ops = Counter(node.op for node in lowered.nodes)
    layers = model.config.num_hidden_layers
    assert ops["cache_attention"] == layers
    assert ops["rope"] == (0 if family == "gpt2" else 2 * layers)
    assert not [op for op in ops if op.startswith("reduce")], "a norm was left in pieces"


def test_position_zero_starts_a_clean_conversation():
    model, lowered = lowered_family("llama")
    first = decode(lowered)
    other = TOKENS.flip(1)
    assert_close(decode(lowered, other), model(other).logits)
    assert torch.equal(decode(lowered), first)


@pytest.mark.parametrize("positions", [[CACHE], [CACHE - 1, CACHE], [-1], [2**40]])
def test_a_position_outside_the_cache_is_an_error(positions):
    model, lowered = lowered_family("llama")
    with pytest.raises(RuntimeError):
        lowered(TOKENS[:, : len(positions)], torch.tensor(positions))
    assert_close(decode(lowered), model(TOKENS).logits)


@pytest.mark.full
def test_bf16_is_as_accurate_as_eager():
    model = make("llama", num_hidden_layers=1)
    expected = model(TOKENS).logits
    model.bfloat16()
    actual = decode(lower_whole(export(model)))
    assert error(actual, expected) <= 1.5 * error(model(TOKENS).logits, expected)


@pytest.mark.parametrize("weights", cases(WEIGHTS, quick=["8da4w"]))
def test_quantized_weights_with_only_the_last_logits(weights):
    model = make("llama", num_hidden_layers=1)
    last = torch.tensor(CHUNKS).cumsum(0) - 1
    unquantized = model(TOKENS).logits[:, last]
    quantize_(model, WEIGHTS[weights])
    quantize_(model, WEIGHTS["int8"], lambda layer, _: isinstance(layer, torch.nn.Embedding))
    eager = model(TOKENS).logits[:, last]
    actual = decode(lower_whole(export(model, last_only=True)))
    # Rounding an activation the other way is the only difference that 8da4w allows.
    assert error(actual, eager) <= (0.1 * error(eager, unquantized) if weights == "8da4w" else 1e-5)


def test_prefill_and_decode_as_two_methods_share_weights_and_cache():
    model = make("llama", num_hidden_layers=1)
    wrapper = wrap(model)
    methods = {
        name: wrapper.export(input_ids=TOKENS[:, :length], cache_position=torch.arange(length))
        for name, length in (("prefill", 8), ("decode", 1))
    }
    manager = to_edge_transform_and_lower(methods, partitioner=[LanewisePartitioner()])
    manager = manager.to_executorch()
    assert instructions(manager, 0) == instructions(manager, 1) == (1, [])
    assert len(manager.buffer) < 1.5 * sum(weight.nbytes for weight in model.parameters())
    program = load(manager)
    prefill, step = program.load_method("prefill"), program.load_method("decode")
    logits = prefill.execute([TOKENS[:, :8], torch.arange(8)])
    for position in range(8, 12):
        logits += step.execute([TOKENS[:, [position]], torch.tensor([position])])
    assert_close(torch.cat(logits, 1), model(TOKENS[:, :12]).logits)


@functools.cache
def exported_family(family):
    model = make(family, num_hidden_layers=1)
    return model, export(model, last_only=True)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    ("kv_cache", "note", "bound"),
    [("model", "float32", 1e-5), ("fp16", "float16", 1e-3), ("int8", "int8", 2e-2)],
)
def test_a_plain_export_takes_its_cache_type_and_context_at_load(family, kv_cache, note, bound):
    model, exported = exported_family(family)
    lowered = lower(exported, kv_cache=kv_cache, context=3 * CACHE)
    tokens = TOKENS.repeat(1, 3)
    calls = zip(tokens.split(CHUNKS * 3, 1), torch.arange(3 * CACHE).split(CHUNKS * 3), strict=True)
    actual = torch.cat([lowered.run(input_ids=ids, cache_position=at) for ids, at in calls], 1)
    assert error(actual, model(tokens).logits[:, torch.tensor(CHUNKS * 3).cumsum(0) - 1]) <= bound
    (node,) = (node for node in lowered.nodes if node.op == "cache_attention")
    assert f"the cache is {note}, for {3 * CACHE} tokens" in node.reason
    assert "binary.le" not in {node.op for node in lowered.nodes}, "the mask is still built"


def test_explain_shows_the_cache():
    text = str(lanewise.explain(exported_family("llama")[1], kv_cache="int8"))
    assert "2 steps with kv_cache" in text and "the cache is int8" in text
