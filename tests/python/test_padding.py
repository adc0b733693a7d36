"""Padded batches: what is read equals eager's, and the rest is not computed."""

import json

import pytest
import torch
import transformers
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torch.nn import functional
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import lanewise
from helpers import Fn, check, export, lower
from lanewise._cli import main
from lanewise._inspect.inputs import made_up

LENGTH = 40
BATCH = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=128)}
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
SKIPPED = "skipped: nothing reads it"


def batch(*rows, length=LENGTH):
    """Each row lists the positions of its real tokens."""
    mask = torch.zeros(len(rows), length, dtype=torch.int64)
    for index, row in enumerate(rows):
        mask[index, list(row)] = 1
    return torch.randint(3, 50, mask.shape), mask


def batches():
    """Padded on the right, on the left, with holes and an empty row, not at all, and wholly."""
    full = range(LENGTH)
    return [
        batch(range(9), full, range(33)),
        batch(range(31, 40), range(3, 40), [39]),
        batch([2, 3, 9, 30], [], [0, 39]),
        batch(full, full, full),
        batch([], [], []),
    ]


def resized():
    return [batch(range(5), length=7), batch(range(100), range(20, 77), length=100)]


def mean(x, mask):
    weights = mask.unsqueeze(-1).expand(x.shape).to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-3)


def gathered(x, mask):
    last = (mask * torch.arange(mask.shape[1])).argmax(1)
    return x.gather(1, last[:, None, None].expand(-1, 1, x.shape[2]))


HEADS = {
    "first": lambda x, mask: x[:, 0],
    "mean": mean,
    "max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -1e4).amax(1),
    "last": lambda x, mask: x[torch.arange(x.shape[0]), mask.sum(1) - 1],
    "end": lambda x, mask: x[:, -1],
    "gathered": gathered,
    "product": lambda x, mask: mask[:, None].to(x.dtype) @ x,
    "states": lambda x, mask: x,
}


class Encoder(nn.Module):
    """`hidden` is what an additive mask has at hidden keys, or None for a mask of bools."""

    def __init__(self, head, hidden=None, causal=False):
        super().__init__()
        self.head, self.hidden, self.causal = head, hidden, causal
        self.tokens, self.positions = nn.Embedding(50, 32), nn.Embedding(128, 32)
        self.layers = nn.ModuleList(nn.Linear(32, 96) for _ in range(2))
        self.norm = nn.LayerNorm(32)

    def forward(self, ids, mask):
        size, length = ids.shape
        x = self.tokens(ids) + self.positions(torch.arange(length))
        seen = mask[:, None, None] != 0
        if self.causal:
            seen = seen & torch.ones(length, length, dtype=torch.bool).tril()
        for layer in self.layers:
            parts = layer(x.view(size * length, 32)).view(size, length, 96).chunk(3, -1)
            q, k, v = (part.view(size, length, 4, 8).transpose(1, 2) for part in parts)
            if self.hidden is None:
                y = functional.scaled_dot_product_attention(q, k, v, seen)
            else:
                added = torch.where(seen, 0, self.hidden).to(x.dtype)
                y = (q @ k.transpose(2, 3) / 3 + added).softmax(-1) @ v
            x = self.norm(x + y.transpose(1, 2).reshape(size, length, 32))
        return self.head(x, mask)


def verdicts(lowered):
    return {node.reason.partition("; padding is ")[2] for node in lowered.nodes} - {""}


def rows_computed(lowered, inputs):
    """By the first linear layer of an Encoder, as its step reports."""
    model, flops = lowered.program._call.model, []
    first = next(node.step for node in model.nodes() if node.op == "linear")
    model.observe(lambda event: flops.append(event.flops) if event.step == first else None)
    lowered(*inputs)
    model.observe(None)
    return sum(flops) // (2 * 32 * 96)


LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("head", "hidden", "causal", "rows"),
    [
        ("first", None, False, 27),
        ("first", LOWEST, True, 120),  # the first query sees only padding, so weighs every key
        ("mean", LOWEST, True, 15),
        ("mean", -torch.inf, True, 120),  # eager's NaN must come through
        ("max", None, True, 15),
        ("last", LOWEST, False, 15),
        ("end", None, False, 108),
        ("gathered", None, True, 15),
        ("product", None, False, 15),
    ],
)
def test_heads_that_read_no_padding(head, hidden, causal, rows):
    model = Encoder(HEADS[head], hidden, causal)
    lowered = check(model, *batches(), *resized(), dynamic_shapes=(BATCH, BATCH), **CLOSE)
    assert verdicts(lowered) == {SKIPPED}
    assert rows_computed(lowered, batch(range(4, 9), range(4, 9), range(4, 9))) == rows


@pytest.mark.parametrize("engines", ["xnnpack,fallback", "fallback"])
def test_other_engines(engines):
    model = Encoder(lambda x, mask: x[:, 0], LOWEST)
    assert verdicts(check(model, *batches(), engines=engines, **CLOSE)) == {SKIPPED}


def test_routes(route):
    assert verdicts(check(Encoder(mean), *batches(), route=route, **CLOSE)) == {SKIPPED}


def test_attention_that_torch_has_decomposed():
    model = Encoder(HEADS["first"], causal=True)
    lowered = lower(export(model, batches()[0]).run_decompositions())
    assert verdicts(lowered) == {SKIPPED}
    for inputs in batches():
        torch.testing.assert_close(lowered(*inputs), [model(*inputs)], **CLOSE)


def test_torch_compile(models):
    model = Encoder(mean).eval()
    compiled = torch.compile(model, backend="lanewise")
    for inputs in batches():
        torch.testing.assert_close(compiled(*inputs), model(*inputs), **CLOSE)
    assert "packed_attention" in {node.op for node in models[0]().nodes()}


def test_one_sequence_and_any_thread_count():
    exported = export(Encoder(mean, causal=True), batch(range(90), length=128))
    one, three = (lower(exported, threads=threads) for threads in (1, 3))
    for inputs in batch(range(7, 120), length=128), batch(range(3), length=128):
        torch.testing.assert_close(one(*inputs), [exported.module()(*inputs)], **CLOSE)
        torch.testing.assert_close(three(*inputs), one(*inputs), rtol=0, atol=0)
    assert rows_computed(one, inputs) == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits(dtype):
    model = Encoder(mean, torch.finfo(dtype).min).to(dtype)
    error = 4 * torch.finfo(dtype).eps
    lowered = check(model, *batches(), rtol=error, atol=error)
    assert rows_computed(lowered, batch(range(5), [], range(9))) == 14


@pytest.mark.parametrize("shapes", [None, (BATCH, BATCH)])
def test_quantized(shapes):
    model = Encoder(mean)
    config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
    quantize_(model, config)
    # A tie in rounding an activation moves a result by about this much.
    lowered = check(model, *batches(), dynamic_shapes=shapes, rtol=0, atol=5e-3)
    assert not {"choose_scale", "quantize"} & {step.op.partition(".")[0] for step in lowered.steps}
    assert rows_computed(lowered, batch(range(5), [], range(9))) == 14


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_scale_for_a_tensor(dynamic):
    """A dynamic one follows from the padding too, unless the option is on."""
    inputs = batch(range(5), [], range(9))
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=dynamic)
    quantizer = XNNPACKQuantizer().set_operator_type(torch.ops.aten.linear.default, config)
    observed = prepare_pt2e(export(Encoder(mean), inputs).module(), quantizer)
    observed(*inputs)
    model = convert_pt2e(observed)
    exported = torch.export.export(model, inputs)
    for option in False, True:
        lowered = lower(exported, skip_padding=option)
        error = 5e-2 if dynamic and option else 5e-3
        torch.testing.assert_close(lowered(*inputs), [model(*inputs)], rtol=0, atol=error)
        assert not any(step.op.startswith("choose_scale") for step in lowered.steps)
        assert rows_computed(lowered, inputs) == (120 if dynamic and not option else 14)
        assert ("skip_padding=1" in str(verdicts(lowered))) == (dynamic and not option)


@pytest.mark.parametrize("hidden", [None, LOWEST, -1e4])
def test_the_option_gives_zeros_at_hidden_positions(hidden):
    model = Encoder(lambda x, mask: (x, x.transpose(1, 2), x.argmax(-1), x[:, 0]), hidden)
    lowered = lower(export(model, batches()[0], (BATCH, BATCH)), skip_padding=True)
    for ids, mask in batches() + resized():
        x, _, best, first = model(ids, mask)
        x = x * mask[..., None]
        *actual, actual_first = lowered(ids, mask)
        torch.testing.assert_close(actual, [x, x.transpose(1, 2), best * mask], **CLOSE)
        assert not actual[0][mask == 0].any()
        # Beside -10,000, fp32 keeps three digits of a score.
        torch.testing.assert_close(actual_first, first, rtol=0, atol=1e-3)
    assert rows_computed(lowered, batch(range(5), range(2), range(9))) == 16


def test_explain_says_why_not():
    def explained(head, **options):
        exported = export(Encoder(head), batches()[0])
        explanation = lanewise.explain(exported, **options)
        (note,) = json.loads(explanation.to_json())["methods"][0]["padding"]
        assert f"padding is {note}" in str(explanation)
        return note

    assert "skip_padding=1 would" in explained(HEADS["states"])
    assert explained(HEADS["states"], skip_padding=True).startswith("skipped: with skip_padding")
    assert "computed: reduce 'mean'" in explained(lambda x, _: x.mean(1), skip_padding=True)
    # Here the option would not help, so it is not advised.
    assert "computed: reduce 'mean'" in explained(lambda x, _: (x, x.mean(1)))
    plain = lower(export(nn.Linear(4, 4), (torch.ones(2, 4),)), skip_padding=True)
    assert "no self-attention" in verdicts(plain).pop()


def test_the_command_line_takes_the_option(tmp_path, capsys):
    path = tmp_path / "model.lw"
    lower(export(Encoder(HEADS["states"]), batches()[0])).program.save(path)
    main(["explain", str(path), "--skip-padding", "1"])
    assert "padding is skipped" in capsys.readouterr().out


def test_made_up_inputs_keep_the_mask_open_beside_an_index_that_must_be_zero():
    def forward(ids, mask, types, model, table):
        return model(ids, mask) + table(types)

    ids, mask = batches()[0]
    module = Fn(forward, model=Encoder(mean), table=nn.Embedding(1, 32))
    model = lower(export(module, (ids, mask, torch.zeros(3, dtype=int)))).program._call.model
    assert [array.min() for array in made_up(model, [])._arrays[:3]] == [1, 1, 0]


def test_what_mixes_positions_still_sees_them_all():
    model = Encoder(lambda x, mask: mean(x + x.roll(1, 1), mask))
    assert all("computed" in note for note in verdicts(check(model, *batches(), **CLOSE)))


def test_two_towers_have_their_own_rows():
    def both(ids, mask, other_mask, first, second):
        return first(ids, mask), second(ids, other_mask)

    model = Fn(both, first=Encoder(HEADS["states"]), second=Encoder(HEADS["states"]))
    inputs = (*batches()[0], batches()[1][1])
    lowered = lower(export(model, inputs), skip_padding=True)
    expected = [x * mask[..., None] for x, mask in zip(model(*inputs), inputs[1:], strict=True)]
    torch.testing.assert_close(lowered(*inputs), expected, **CLOSE)


def pretrained_shape(name, attention):
    small = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    small |= {"bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    small |= {
        "distilbert": {"hidden_dim": 48},
        "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1},
        "gpt2": {},
        "llama": {"intermediate_size": 48, "num_key_value_heads": 2},
        "modernbert": {
            "intermediate_size": 48,
            "local_attention": 8,
            "global_attn_every_n_layers": 2,
            "pad_token_id": 0,
            "cls_token_id": 1,
            "sep_token_id": 2,
        },
    }.get(name, {"intermediate_size": 48})
    # Weights this large make each token's result depend plainly on the others.
    config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **small)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("name", "attention", "head", "dynamic"),
    [
        ("bert", "eager", "first", True),
        ("mpnet", "eager", "mean", False),
        ("modernbert", "sdpa", "mean", False),
        ("llama", "eager", "states", False),
        full("roberta", "sdpa", "first", False),
        full("distilbert", "sdpa", "max", True),
        full("t5", "eager", "mean", True),
        full("t5", "sdpa", "states", False),
        full("modernbert", "eager", "first", True),
        full("gpt2", "sdpa", "last", True),
        full("llama", "sdpa", "end", True),
    ],
)
def test_transformers(name, attention, head, dynamic):
    def forward(ids, mask, model):
        return HEADS[head](model(input_ids=ids, attention_mask=mask).last_hidden_state, mask)

    model = pretrained_shape(name, attention)
    model = Fn(forward, model=model.encoder if name == "t5" else model).eval()
    exported = export(model, batches()[0], (BATCH, BATCH) if dynamic else None)
    lowered = lower(exported, skip_padding=head == "states")
    assert [step.op for step in lowered.steps if "attention" in step.op] == ["packed_attention"] * 2
    for ids, mask in batches() + resized() * dynamic:
        expected = model(ids, mask) * (mask[..., None] if head == "states" else 1)
        torch.testing.assert_close(lowered(ids, mask), [expected], **CLOSE)


@pytest.mark.full
def test_t5_in_fp16():
    def forward(ids, mask, model):
        return mean(model(ids, mask).last_hidden_state, mask)

    model = Fn(forward, model=pretrained_shape("t5", "eager").encoder.half())
    lowered = check(model, *batches(), skip_padding=True, rtol=0, atol=1e-2)
    assert sum(step.op == "packed_attention" for step in lowered.steps) == 2


@pytest.mark.parametrize("option", [False, True])
def test_a_decoder_as_long_as_its_encoder_keeps_its_positions(option):
    def forward(ids, mask, model):
        return model(ids, mask, decoder_input_ids=ids.flip(1)).last_hidden_state

    model = Fn(forward, model=pretrained_shape("t5", "sdpa"))
    lowered = check(model, *batches(), skip_padding=option, **CLOSE)
    assert sum(step.op == "packed_attention" for step in lowered.steps) == 3
