"""The operators and the model of ExecuTorch's own exporter, against ExecuTorch's kernels."""

import contextlib
import json
from collections import Counter

import pytest
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

from helpers import check, export, lower

llama = torch.ops.llama
SLOTS, HEADS, GROUPS, DEPTH = 12, 4, 2, 16


class Cached(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        # Stale content shows if a slot that is not yet filled is read.
        self.register_buffer("keys", torch.randn(2, SLOTS, GROUPS, DEPTH))
        self.register_buffer("values", torch.randn(2, SLOTS, GROUPS, DEPTH))

    def forward(self, q, k, v, position):
        return self.attend(q, k, v, self.keys, self.values, position)


def in_one_operator(q, k, v, keys, values, position):
    start = position[0].item()
    return llama.sdpa_with_kv_cache(q, k, v, keys, values, start, q.size(1), None, 0.0, True)


def in_three_operators(causal):
    def attend(q, k, v, keys, values, position):
        start = position[0].item()
        llama.update_cache(k, keys, start)
        llama.update_cache(v, values, start)
        return llama.custom_sdpa(q, keys, values, start, None, 0.0, causal, 0.5)

    return attend


def in_a_ring(q, k, v, keys, values, position):
    slots = (position + torch.arange(q.size(1))) % SLOTS
    indices = torch.stack([slots, SLOTS - 1 - slots])
    llama.update_cache_with_indices(k, keys, 0, indices)
    llama.update_cache_with_indices(v, values, 0, indices)
    mask = (slots[:, None] - torch.arange(SLOTS)).abs() * -0.5
    return llama.custom_sdpa(q, keys, values, 0, mask, 0.0, False)


def call(start, length):
    q, k, v = (torch.randn(2, length, heads, DEPTH) for heads in (HEADS, GROUPS, GROUPS))
    return q, k, v, torch.tensor([start])


@pytest.mark.parametrize(
    "attend", [in_one_operator, in_three_operators(True), in_three_operators(False), in_a_ring]
)
def test_attention_with_a_cache(attend):
    length = {1: torch.export.Dim("length", min=1, max=8)}
    calls = call(0, 4), call(4, 1), call(5, 7), call(0, 2)
    lowered = check(Cached(attend), *calls, dynamic_shapes=(length, length, length, None))
    lowered.assert_ran("attention", "simd")


def test_a_start_past_the_cache_is_an_error():
    lowered = lower(export(Cached(in_one_operator), call(0, 4)))
    with pytest.raises(Exception, match="out of range"):
        lowered(*call(SLOTS - 3, 4))


def exported_by_export_llm(tmp_path):
    """A one-layer model as export_llm prepares it in 8da4w, with an int8 embedding table."""
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    params = {"dim": 64, "hidden_dim": 96, "n_heads": 4, "n_kv_heads": 2, "n_layers": 1}
    params["vocab_size"] = 96
    config = LlmConfig()
    config.base.checkpoint, config.base.params = f"{tmp_path}/w.pth", f"{tmp_path}/params.json"
    torch.save(construct_transformer(ModelArgs(**params)).state_dict(), config.base.checkpoint)
    (tmp_path / "params.json").write_text(json.dumps(params))
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.quantization.qmode, config.quantization.group_size = "8da4w", 32
    config.quantization.embedding_quantize = "8,0"
    config.export.max_seq_length, config.export.max_context_length = 8, 16
    config.export.export_only = True
    with contextlib.chdir(tmp_path), pytest.raises(SystemExit):
        export_llama(config)
    return next(tmp_path.glob("*.pt2"))


class NearestTie(torch.overrides.TorchFunctionMode):
    """How near any activation comes to halfway between two codes, where either is right."""

    distance = 0.5

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.torchao.quantize_affine.default:
            steps = args[0].double() / args[2].double().reshape(*args[0].shape[:-1], 1)
            self.distance = min(self.distance, float((steps % 1 - 0.5).abs().min()))
        return function(*args, **(kwargs or {}))


def call_without_ties(model, start, length):
    """Inputs, and eager's result. Each try overwrites the same slots of the cache."""
    for _ in range(100):
        inputs = torch.randint(96, (1, length)), {"input_pos": torch.tensor([start])}
        with torch.no_grad(), NearestTie() as tie:
            expected = model(*inputs)
        if 1e-4 < tie.distance < 0.5:
            return inputs, expected
    pytest.fail("every input has a tie, or nothing was quantized")


@pytest.mark.full
def test_an_export_llm_graph_runs_whole(tmp_path):
    pytest.importorskip("pytorch_tokenizers", reason="export_llm needs pytorch-tokenizers")
    path = exported_by_export_llm(tmp_path)
    model = torch.export.load(path).module()
    lowered = lower(torch.export.load(path), "executorch")
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    assert Counter(node.op for node in lowered.nodes)["rope"] == 2
    for start, length in ((0, 5), (5, 1), (6, 3), (0, 2)):
        inputs, expected = call_without_ties(model, start, length)
        torch.testing.assert_close(lowered(*inputs)[0], expected, rtol=1e-4, atol=1e-5)
