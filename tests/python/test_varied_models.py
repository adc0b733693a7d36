"""Models that need more of the operator set than the benchmarks' do.

By default each is cut down to a layer or two, with random weights. CHECK=full runs the pretrained
ones.
"""

import pytest
import torch
import transformers

from helpers import Fn, export, lower
from recording import FULL


def load(kind, name, small):
    return kind.from_pretrained(name) if FULL else kind(small)


def detr():
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    small = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=5,
        **{f"{part}_layers": 1 for part in ("encoder", "decoder")},
        **{f"{part}_ffn_dim": 48 for part in ("encoder", "decoder")},
    )
    model = load(transformers.DetrForObjectDetection, "facebook/detr-resnet-50", small)
    mask = torch.ones(1, 224, 288, dtype=torch.int64)
    mask[:, :, 200:] = 0
    return (
        Fn(lambda image, mask, model: model(image, mask)[:2], model=model),
        (torch.randn(1, 3, 224, 288), mask),
    )


def t5():
    def logits(ids, mask, answer, model):
        return model(ids, mask, decoder_input_ids=answer, use_cache=False).logits

    small = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1)
    model = load(transformers.T5ForConditionalGeneration, "google-t5/t5-small", small)
    mask = (torch.arange(40) < torch.tensor([[40], [25]])).long()
    return Fn(logits, model=model), (torch.randint(100, (2, 40)), mask, torch.randint(100, (2, 9)))


def wav2vec2():
    small = transformers.Wav2Vec2Config(
        hidden_size=48, num_hidden_layers=1, intermediate_size=64, conv_dim=[16] * 7
    )
    model = load(transformers.Wav2Vec2ForCTC, "facebook/wav2vec2-base-960h", small)
    return Fn(lambda sound, model: model(sound).logits, model=model), (torch.randn(1, 16000),)


@pytest.mark.parametrize("build", [detr, t5, wav2vec2])
def test_runs_whole_and_matches_eager(build):
    module, inputs = build()
    lowered = lower(export(module, inputs), "executorch")
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    for ours, eager in zip(lowered(*inputs), expected, strict=True):
        assert (ours - eager).norm() <= 1e-4 * eager.norm()
