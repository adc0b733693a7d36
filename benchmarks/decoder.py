"""The language model: its plain export, its reference logits, and the files that peers need."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

from benchmarks import formats, stock, zoo
from benchmarks.cases import DECODE_TOKENS, DECODER_NAME, FLOATS, PREFILL_TOKENS, Decoder

# Divergence is averaged over this many positions after the prompt.
_CHECKED_TOKENS = 192

# A layer's weights as transformers, Meta's checkpoints and GGUF name them.
_LAYER_NAMES = (
    ("input_layernorm", "attention_norm", "attn_norm"),
    ("self_attn.q_proj", "attention.wq", "attn_q"),
    ("self_attn.k_proj", "attention.wk", "attn_k"),
    ("self_attn.v_proj", "attention.wv", "attn_v"),
    ("self_attn.o_proj", "attention.wo", "attn_output"),
    ("post_attention_layernorm", "ffn_norm", "ffn_norm"),
    ("mlp.gate_proj", "feed_forward.w1", "ffn_gate"),
    ("mlp.down_proj", "feed_forward.w2", "ffn_down"),
    ("mlp.up_proj", "feed_forward.w3", "ffn_up"),
)


def _load(dtype: torch.dtype = torch.float32, name: str = DECODER_NAME) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.eval().requires_grad_(False)


def _keep_last_logits(_module: Any, _inputs: Any, logits: Tensor) -> Tensor:
    return logits[:, -1]


def export(decoder: Decoder, format_name: str, for_stock: bool) -> Any:
    model = _load(formats.dtype(format_name), decoder.name)
    if for_stock:
        model = stock.adapt(model)
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    if format_name not in FLOATS:
        formats.quantize_linears(model, format_name)
        if not for_stock:  # which cannot lower a quantized table from a plain export
            formats.quantize_embeddings(model)
    if not decoder.all_logits:
        model.lm_head.register_forward_hook(_keep_last_logits)
    length = torch.export.Dim("length", min=1, max=PREFILL_TOKENS)
    return TorchExportableModuleForDecoderOnlyLM(model, 1, decoder.cache_length).export(
        input_ids=torch.tensor([[1, 2, 3]]),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=True,
    )


def sizes(decoder: Decoder, format_name: str) -> dict[str, int]:
    """The bytes of the KV cache, and the elements of the embedding table."""
    config = transformers.AutoConfig.from_pretrained(decoder.name)
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return {
        "cache_bytes": per_token * decoder.cache_length * formats.dtype(format_name).itemsize,
        "table_elements": config.vocab_size * config.hidden_size,
    }


def write_reference(decoder: Decoder, path: Path) -> None:
    """Eager fp32's logits along a text, and its greedy continuation of the prompt."""
    model = _load(name=decoder.name)
    tokens = transformers.AutoTokenizer.from_pretrained(decoder.name)(zoo.TEXT, return_tensors="pt")
    tokens = tokens.input_ids[:, : PREFILL_TOKENS + _CHECKED_TOKENS]
    greedy = model.generate(
        tokens[:, :PREFILL_TOKENS], do_sample=False, max_new_tokens=DECODE_TOKENS, eos_token_id=[]
    )
    logits = model(tokens).logits[0, PREFILL_TOKENS - 1 :]
    np.savez(path, tokens=tokens[0].numpy(), greedy=greedy[0].numpy(), output=logits.numpy())


def _layer_weights(model: Any) -> list[tuple[int, str, str, Tensor]]:
    """Both peers rotate neighbouring features, where transformers rotates the halves of a head."""
    weights = []
    for index, layer in enumerate(model.model.layers):
        for name, meta_name, gguf_name in _LAYER_NAMES:
            weight = layer.get_submodule(name).weight
            if gguf_name in ("attn_q", "attn_k"):
                halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
                weight = halves.transpose(1, 2).flatten(0, 2)
            weights.append((index, meta_name, gguf_name, weight))
    return weights


def write_export_llm(decoder: Decoder, path: Path) -> None:
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    model = _load()
    checkpoint = {f"layers.{i}.{name}.weight": w for i, name, _, w in _layer_weights(model)}
    checkpoint["tok_embeddings.weight"] = model.model.embed_tokens.weight
    checkpoint["norm.weight"] = model.model.norm.weight
    checkpoint["output.weight"] = model.lm_head.weight
    params = {
        "dim": model.config.hidden_size,
        "hidden_dim": model.config.intermediate_size,
        "n_heads": model.config.num_attention_heads,
        "n_kv_heads": model.config.num_key_value_heads,
        "n_layers": model.config.num_hidden_layers,
        "norm_eps": model.config.rms_norm_eps,
        "rope_theta": model.config.rope_parameters["rope_theta"],
        "vocab_size": model.config.vocab_size,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = LlmConfig()
        config.base.checkpoint = f"{folder}/checkpoint.pth"
        config.base.params = f"{folder}/params.json"
        torch.save(checkpoint, config.base.checkpoint)
        Path(config.base.params).write_text(json.dumps(params))
        config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
        config.quantization.qmode = "8da4w"
        config.quantization.group_size = 32
        config.quantization.embedding_quantize = "8,0"
        config.backend.xnnpack.enabled = True
        config.export.max_seq_length = PREFILL_TOKENS + 1
        config.export.max_context_length = decoder.cache_length
        config.export.output_name = str(path)
        export_llama(config)


def _write_float_gguf(path: str, source: str) -> None:
    import gguf

    model = _load(name=source)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")  # the suite feeds token numbers
    writer.add_tensor("token_embd.weight", model.model.embed_tokens.weight.numpy())
    writer.add_tensor("output_norm.weight", model.model.norm.weight.numpy())
    for index, _, name, weight in _layer_weights(model):
        writer.add_tensor(f"blk.{index}.{name}.weight", weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(paths: dict[str, Path], name: str = DECODER_NAME) -> None:
    """A file for each of llama.cpp's formats, such as q4_0, with no importance matrix."""
    import llama_cpp

    with tempfile.TemporaryDirectory() as folder:
        source = f"{folder}/fp32.gguf"
        _write_float_gguf(source, name)
        params = llama_cpp.llama_model_quantize_default_params()
        for format_name, path in paths.items():
            params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format_name.upper()}")
            if llama_cpp.llama_model_quantize(source.encode(), bytes(path), params):
                raise RuntimeError("llama.cpp could not quantize the model")
