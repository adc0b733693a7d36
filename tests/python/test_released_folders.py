"""Folders that save_pretrained wrote keep opening. Running this module writes such folders."""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import lanewise
from lanewise._pretrained.folder import FORMAT
from pretrained_models import DECODERS, ENCODER_DECODERS, make

FOLDERS = Path(__file__).with_name("saved_folders")
_SMALL = {"vocab_size": 16}
# A held cache with a window and quantized weights, rotated ones, a carried cache, and all three
# kinds of graph.
MODELS = {
    "mistral": (DECODERS, {"num_hidden_layers": 1, "tie_word_embeddings": True}, "mixed"),
    "llama": (DECODERS, {"num_hidden_layers": 1, "hidden_size": 64}, "int4"),
    "bloom": (DECODERS, {"hidden_size": 8, "n_layer": 1, "n_head": 2}, None),
    "t5": (ENCODER_DECODERS, {"d_model": 8, "d_kv": 2, "d_ff": 8, "num_layers": 1}, None),
}


def logits_of(model):
    """Of a token that follows a cache of eight, in a padded batch."""
    ids = torch.arange(18).view(2, 9) * 5 % 13 + 3
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    given, cache = {"input_ids": ids, "attention_mask": mask}, None
    for start, end in ((0, 8), (8, 9)):
        step = {f"{prefix}input_ids": ids[:, start:end], f"{prefix}attention_mask": mask[:, :end]}
        result = model(**given | step, cache=cache)
        cache = result.cache
    return result.logits


def write(folder):
    """The answers are those of transformers' own models."""
    from lanewise._quantizer import quantize

    answers = {}
    for name, (kinds, changes, weights) in MODELS.items():
        eager = make(kinds[name][0], kinds[name][1] | _SMALL | changes)
        with tempfile.TemporaryDirectory() as checkpoint:
            eager.save_pretrained(checkpoint)
            lanewise.from_pretrained(checkpoint, weights).save_pretrained(folder / name)
        for key, weight in (quantize(eager, weights) if weights else {}).items():
            eager.get_parameter(key).data = weight.dequantize()
        answers[name] = logits_of(eager).tolist()
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_saved_folder_of_each_format(version, name):
    folder = FOLDERS / f"format{version}"
    model = lanewise.from_pretrained(folder / name, int8_activations=False, kv_cache="model")
    expected = torch.tensor(json.loads((folder / "answers.json").read_text())[name])
    torch.testing.assert_close(logits_of(model), expected, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
