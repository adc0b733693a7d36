"""Tiny checkpoints of transformers' models, with a tokenizer, and Lanewise's model of each."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as tf

import lanewise

VOCABULARY = 96
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BODY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
_TEXT = _BODY | _IDS
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_BOTH = {"d_model": 32, "decoder_start_token_id": 1, **_IDS} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}
_VIT = _BODY | {"image_size": 16, "patch_size": 8}

# By name: the class, and its config.
ENCODERS = {
    "bert": ("BertModel", _TEXT),
    "distilbert": ("DistilBertForSequenceClassification", _TEXT | {"hidden_dim": 64}),
    "vit": ("ViTForImageClassification", _VIT),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
}
DECODERS = {
    "llama": ("LlamaForCausalLM", _GROUPED | {"tie_word_embeddings": True}),
    # Each of its blocks scales attention by its own index.
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"scale_attn_by_inverse_layer_idx": True}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 6}),
    "gemma2": (
        "Gemma2ForCausalLM",
        _GROUPED
        | {
            "sliding_window": 5,
            "attn_logit_softcapping": 0.1,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "mixtral": ("MixtralForCausalLM", _GROUPED | {"num_local_experts": 4}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 32, "n_layer": 2, "n_head": 4, **_IDS}),
    "opt": ("OPTForCausalLM", _TEXT | {"ffn_dim": 64, "word_embed_proj_dim": 32}),
}
ENCODER_DECODERS = {
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4}
        | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0, **_IDS},
    ),
    "bart": ("BartForConditionalGeneration", _BOTH),
    "whisper": (
        "WhisperForConditionalGeneration",
        _BOTH | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None},
    ),
}
_MODELS = ENCODERS | DECODERS | ENCODER_DECODERS
_scratch = tempfile.TemporaryDirectory()


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", _scratch.name)
    torch.manual_seed(0)


def random_ids(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def make(class_name, settings, seed=0):
    """Its weights are large enough that each of them changes the answer."""
    torch.manual_seed(seed)
    kind = getattr(tf, class_name)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model


def tokenizer():
    """Each printable character is a token."""
    names = ["<pad>", "<s>", "</s>", *map(chr, range(32, 29 + VOCABULARY))]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(names)}, []))
    made.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=made, chat_template=template, **special)


@functools.cache
def checkpoint(name):
    folder = Path(_scratch.name, name)
    with torch.random.fork_rng():
        make(*_MODELS[name]).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def pair(name):
    assert os.environ["XDG_CACHE_HOME"] == _scratch.name
    eager = getattr(tf, _MODELS[name][0]).from_pretrained(checkpoint(name))
    has_own_attention = name == "bloom"
    with pytest.warns(match="a way of its own") if has_own_attention else contextlib.nullcontext():
        ours = lanewise.from_pretrained(checkpoint(name))
    if name not in ENCODERS:
        assert ours._saved.manifest.decoding.is_carried == has_own_attention
    return ours, eager.requires_grad_(False)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
