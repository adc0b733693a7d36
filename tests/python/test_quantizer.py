"""The quantizer behind `weights=`: its rounding, its packed weights, and its walk over models."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import lanewise
from helpers import require_simd
from lanewise._graph import DType, Graph
from lanewise._quantizer import RECIPES, QuantizedWeight, quantize, rounding
from lanewise._quantizer.moments import _PREFERS_ONEDNN, _factor_moments, measure, measure_rotated
from lanewise._quantizer.recipes import find_matrices
from lanewise._quantizer.stand_ins import StandInModel
from lanewise._quantizer.weights import FP6, INT4, INT5, INT6, INT8, pack, values_of
from lanewise._runtime import Model
from lanewise._stored import StoredGraph, store

FORMATS = {"int4": INT4, "int5": INT5, "int6": INT6, "int8": INT8, "e2m3": FP6}
SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 24,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GATED = {"intermediate_size": 144, "num_key_value_heads": 2, "head_dim": 16}
EXPERTS = GATED | {"num_local_experts": 4, "num_experts_per_tok": 2}
DECODERS = {
    "llama": GATED | {"tie_word_embeddings": True},
    "gemma3_text": GATED,
    "gpt2": {},
    "falcon": {},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
}


def decoder(kind):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **DECODERS[kind])
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def quantized(weight, format, transposed=False):
    codes, scales = rounding.round_matrix(
        (weight.mT if transposed else weight).flatten(0, -2), format
    )
    return QuantizedWeight(
        format, pack(codes, format.bits), scales, tuple(weight.shape), transposed
    )


def rotated(weight, format, moments, transposed=False, centre=None):
    codes, scales = rounding.round_matrix(
        weight.T if transposed else weight, format, moments, centre
    )
    packed, shape = pack(codes, format.bits), tuple(weight.shape)
    return QuantizedWeight(format, packed, scales, shape, transposed, moments.factors, centre)


def rotation_matrix(factors):
    """In float64, from the definition of Sylvester's matrix. A rotated input is this times x."""
    block = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    return torch.block_diag(*[block] * (len(factors) // 64)).double() * factors


def relative_error(x, expected):
    return float((x - expected).norm() / expected.norm())


def correlated(rows, depth, seed):
    """Inputs of very different sizes, most of whose variance lies in a few directions."""
    fixed, own = (torch.Generator().manual_seed(number) for number in (99, seed))
    mixing, sizes = (
        torch.randn(8, depth, generator=fixed),
        torch.randn(depth, generator=fixed).exp(),
    )
    return (
        torch.randn(rows, 8, generator=own) @ mixing + torch.randn(rows, depth, generator=own)
    ) * sizes


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("shape", "transposed"), [((37, 96), False), ((45, 19), True), ((3, 33, 17), True)]
)
def test_a_graph_reads_what_was_packed(name, shape, transposed):
    weight, format = torch.randn(shape), FORMATS[name]
    packed = quantized(weight, format, transposed)
    assert packed.codes.nbytes == -(-weight.numel() * format.bits // 8)
    graph = Graph()
    graph.output(packed.add_to(graph))
    np.testing.assert_array_equal(Model(graph)()[0], packed.dequantize())
    assert relative_error(packed.dequantize(), weight) < 2 / 2**format.bits


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("int8_activations", [False, True])
def test_a_tied_table_is_stored_once_and_runs_packed(name, int8_activations):
    require_simd()
    table = quantized(torch.randn(300, 160), FORMATS[name])
    graph = Graph()
    tokens, weight = graph.input("tokens", DType.I64, [graph.symbol(1, 64)]), table.add_to(graph)
    rows = graph.node("index", weight, tokens, axis=0)
    graph.output(rows)
    graph.output(graph.node("linear", rows, weight))
    assert len(store(graph)) < 1.1 * (table.codes.nbytes + table.scales.nbytes)
    model = Model(graph, {"int8_activations": int8_activations, "engines": "simd,fallback"})
    lookup, linear = (node.kernel for node in model.nodes() if node.op in ("index", "linear"))
    assert lookup.startswith(f"embedding.{name}.")
    assert linear.startswith(f"linear.{name}.{'blocks' if int8_activations else 'gemm'}")
    values = table.dequantize()
    for count in (1, 3, 29):
        picked = torch.randint(300, (count,))
        found, logits = map(torch.from_numpy, model(picked.numpy()))
        assert torch.equal(found, values[picked])
        assert relative_error(logits, found @ values.T) < (0.01 if int8_activations else 1e-6)


@pytest.mark.parametrize(("spread", "scale_bytes"), [(1e-3, 1), (1e-9, 2)])
def test_the_scales_of_int4_take_a_byte_if_their_range_allows(spread, scale_bytes):
    weight = torch.randn(256, 1024)
    weight[::3, 32:64] *= spread
    packed, graph = quantized(weight, INT4), Graph()
    x = graph.input("x", DType.F32, [graph.symbol(1, 1024), 1024])
    graph.output(graph.node("linear", x, packed.add_to(graph)))
    stored = store(graph)
    assert (len(stored) - packed.codes.nbytes) // packed.scales.numel() == scale_bytes
    model = Model(StoredGraph(stored), {"engines": "simd,fallback"})
    np.testing.assert_array_equal(model(np.eye(1024, dtype=np.float32))[0].T, packed.dequantize())


@pytest.mark.parametrize("options", [{}, {"int8_activations": True}, {"engines": "fallback"}])
@pytest.mark.parametrize("rows", [1, 3, 9])
def test_every_fp8_scale(rows, options):
    scales = torch.arange(256, dtype=torch.uint8).view(256, 1)
    graph = Graph()
    codes = graph.array(pack(torch.ones(256, 32, dtype=torch.int8), 4), DType.I4, (256, 32))
    scale = graph.array(scales.numpy(), DType.FP8_E4M3FN)
    weight = graph.node("dequantize", codes, scale, None, block=[1, 32], levels=64, dtype=DType.F32)
    graph.output(graph.node("linear", graph.input("x", DType.F32, [rows, 32]), weight))
    (found,) = Model(graph, options)(np.ones((rows, 32), np.float32))
    expected = scales.view(torch.float8_e4m3fn).float().T.expand(rows, -1) / 2
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_transposed_weight_runs_packed():
    require_simd()
    weight, x = quantized(torch.randn(64, 48), INT5, transposed=True), torch.randn(2, 64)
    graph = Graph()
    graph.output(graph.node("matmul", graph.input("x", DType.F32, [2, 64]), weight.add_to(graph)))
    model = Model(graph)
    assert any(node.kernel.startswith("linear.int5.gemv") for node in model.nodes())
    np.testing.assert_allclose(model(x.numpy())[0], x @ weight.dequantize(), atol=1e-4)


@pytest.mark.parametrize("format", [INT4, INT5])
def test_each_stage_of_rounding_lowers_the_error(format):
    weight, held_out = torch.randn(48, 200), correlated(500, 200, seed=2)
    groups = torch.nn.functional.pad(weight, (0, 24)).view(48, -1, 32)
    steps = groups.abs().amax(2, keepdim=True) / (2 ** (format.bits - 1) - 1)
    nearest = ((groups / steps).round() * steps).flatten(1)[:, :200]
    searched = values_of(format, *rounding.round_matrix(weight, format))
    moments = measure(correlated(2000, 200, seed=1))
    calibrated = values_of(format, *rounding.round_matrix(weight, format, moments))
    assert relative_error(searched, weight) < 0.9 * relative_error(nearest, weight)
    errors = [relative_error(held_out @ w.T, held_out @ weight.T) for w in (searched, calibrated)]
    assert errors[1] < 0.55 * errors[0]


@pytest.mark.parametrize("onednn", {False, _PREFERS_ONEDNN})
@pytest.mark.parametrize("depth", [1, 256, 600])
def test_the_banded_factor_is_choleskys(depth, onednn, monkeypatch):
    monkeypatch.setattr("lanewise._quantizer.moments._PREFERS_ONEDNN", onednn)
    columns = correlated(300, depth, seed=1).T.contiguous()
    moments = columns.double() @ columns.double().T
    factor = _factor_moments(columns, 0.7, 0.3 * moments.diagonal().float()[:, None, None])
    expected = torch.linalg.cholesky(0.7 * moments + 0.3 * moments.diagonal().diag())
    assert relative_error(factor, expected) < 1e-5


def test_rotated_moments_are_those_of_the_rotated_inputs():
    x = correlated(3000, 320, seed=1)
    plain, moments = measure(x), measure_rotated(x)
    power = plain.importance.double() * x.square().sum(0).max()
    shrunk = (0.7 * x.T.double() @ x.double()).fill_diagonal_(0) + power.diag()
    turn = rotation_matrix(moments.factors)[moments.order]
    expected = turn @ shrunk @ turn.T
    factor = torch.linalg.cholesky(expected + 1e-4 * expected.diagonal().diag())
    assert relative_error(moments.feedback, (factor / factor.diagonal()).T) < 2e-3


def test_rotation_lets_large_groups_match_small_ones():
    """On weights with heavy tails, as trained ones have."""
    weight = torch.distributions.StudentT(4).sample((200, 512))
    x, held_out = correlated(4000, 512, seed=1), correlated(500, 512, seed=2)
    large = replace(INT4, group=256)
    plain, moments = measure(x), measure_rotated(x)
    small_groups, large_groups, large_and_rotated = (
        relative_error(held_out @ rotated(weight, *case).dequantize().T, held_out @ weight.T)
        for case in ((INT4, plain), (large, plain), (large, moments))
    )
    assert large_and_rotated < small_groups < 0.8 * large_groups


@pytest.mark.parametrize("huge", [slice(5, 6), slice(5, None, 64)])
@pytest.mark.parametrize("tokens", [slice(0, 1), slice(None)])
def test_huge_inputs_can_be_rotated(huge, tokens):
    """A first token may have activations that are thousands of times the others'."""
    weight, x = torch.randn(32, 4096), torch.randn(1000, 4096)
    x[tokens, huge] = 1e6
    found = rotated(weight, replace(INT4, group=256), measure_rotated(x))
    assert relative_error(found.dequantize(), weight) < 0.2
    assert relative_error(x @ found.dequantize().T, x @ weight.T) < 0.03


@pytest.mark.parametrize(
    "format", [replace(INT4, group=192), *(replace(f, group=64) for f in (INT4, INT5, INT6))]
)
@pytest.mark.parametrize("options", [{}, {"int8_activations": True}, {"engines": "fallback"}])
@pytest.mark.parametrize("centred", [False, True])
def test_rotated_weights_stay_packed_and_share_a_transform(format, options, centred):
    require_simd()
    moments = measure_rotated(torch.randn(500, 384) * (torch.rand(384) + 0.5))
    shared = torch.randn(384)
    centre = shared if centred else None
    table = rotated(torch.randn(300, 384) + shared, format, moments, centre=centre)
    turned = rotated(
        (torch.randn(70, 384) + shared).T, format, moments, transposed=True, centre=centre
    )
    graph = Graph()
    tokens, weight = graph.input("tokens", DType.I64, [graph.symbol(1, 64)]), table.add_to(graph)
    rows = graph.node("index", weight, tokens, axis=0)
    graph.output(rows)
    graph.output(graph.node("linear", rows, weight))
    graph.output(graph.node("matmul", rows, turned.add_to(graph)))
    model = Model(StoredGraph(store(graph)), {"engines": "simd,fallback"} | options)
    kernels = [node.kernel for node in model.nodes() if node.op == "hadamard"]
    assert len(kernels) == 2  # of the rows that are looked up, and of both layers' input
    if "engines" not in options:
        assert all(kernel.startswith("hadamard.f32.") for kernel in kernels)
        assert all(node.fused or node.step < 0 for node in model.nodes() if node.op == "dequantize")
    turn = rotation_matrix(moments.factors)
    values, columns = (
        replace(w, factors=None, centre=None).dequantize().double() for w in (table, turned)
    )
    values, columns = values @ turn, turn.T @ columns
    if centred:
        values, columns = values + centre, columns + centre[:, None]
    assert relative_error(table.dequantize(), values) < 1e-6
    for count in (1, 3, 29):
        picked = torch.randint(300, (count,))
        found, *products = map(torch.from_numpy, model(picked.numpy()))
        assert relative_error(found, values[picked]) < 1e-6
        for product, matrix in zip(products, (values.T, columns), strict=True):
            limit = 0.01 if "int8_activations" in options else 1e-6
            assert relative_error(product, values[picked] @ matrix) < limit


@pytest.mark.parametrize("side", [1, -1])
def test_a_row_may_be_added_on_either_side(side):
    require_simd()
    moments = measure_rotated(correlated(200, 128, seed=1))
    weight, graph = rotated(torch.randn(40, 128), replace(INT4, group=128), moments), Graph()
    row, x = torch.randn(128), torch.randn(3, 128)
    terms = weight.add_to(graph), graph.array(row.numpy(), DType.F32)
    shifted = graph.node("binary", *terms[::side], fn="add")
    graph.output(graph.node("linear", graph.input("x", DType.F32, [3, 128]), shifted))
    model = Model(graph, {"engines": "simd,fallback"})
    assert any((node.kernel or "").startswith("linear.int4") for node in model.nodes())
    expected = x.double() @ (weight.dequantize().double() + row).T
    assert relative_error(torch.from_numpy(model(x.numpy())[0]), expected) < 1e-6


def test_any_other_use_of_a_rotated_weight_computes_it():
    moments = measure_rotated(correlated(200, 128, seed=1))
    weight, graph = rotated(torch.randn(40, 128), replace(INT4, group=128), moments), Graph()
    graph.output(
        graph.node("index", weight.add_to(graph), graph.input("i", DType.I64, [2]), axis=1)
    )
    np.testing.assert_allclose(
        Model(graph)(np.array([3, 99]))[0], weight.dequantize()[:, [3, 99]], atol=1e-5
    )


def test_a_hadamard_transform_takes_whole_blocks():
    graph = Graph()
    x, factors = graph.input("x", DType.F32, [2, 96]), graph.input("factors", DType.F32, [96])
    with pytest.raises(lanewise.Error, match="last dim modulo 64.*32 is not 0"):
        graph.node("hadamard", x, factors)


def test_blocked_feedback_is_the_plain_recurrence():
    weight, moments = torch.randn(20, 150), measure(correlated(400, 150, seed=1))
    codes, scales = rounding.round_matrix(weight, INT4, moments)
    steps = scales.double().repeat_interleave(32, 1)[:, moments.order]
    ordered, chosen = weight.double()[:, moments.order], codes[:, moments.order]
    errors = ordered - chosen * steps
    targets = ordered + errors @ moments.feedback.double().triu(1).T
    assert ((targets / steps).clamp(-8, 7) - chosen).abs().max() < 0.5001


@pytest.mark.parametrize("format", FORMATS.values())
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_zeros_and_weights_of_any_size(format, size):
    weight = torch.randn(8, 70, dtype=torch.float64) * size
    weight[0], weight[1, :32] = 0, 0
    x = torch.randn(300, 70) * (torch.arange(70) % 3 > 0)
    for moments in (None, measure(x), measure(x[:1]), measure(0 * x)):
        values = values_of(format, *rounding.round_matrix(weight.float(), format, moments))
        assert not values[0].any()
        assert relative_error(values, weight) < 3 / 2**format.bits
    for text in (x, x[:1], 0 * x) if format.group else ():
        moments = measure_rotated(text[:, :64])
        values = rotated(weight[:, :64].float(), replace(format, group=64), moments).dequantize()
        assert not values[0].any()
        assert relative_error(values, weight[:, :64]) < 3 / 2**format.bits


@pytest.mark.parametrize("kind", DECODERS)
def test_every_layer_is_reached_through_its_stand_in(kind):
    model, tokens, reached = decoder(kind), torch.randint(97, (3, 20)), set()

    class Exact:
        def multiply(self, matrix, expert, x):
            reached.add(matrix)
            return x @ matrix.stacked(model.get_parameter(matrix.names[0]))[expert].T

        def look_up(self, matrix, tokens):
            reached.add(matrix)
            return model.get_parameter(matrix.names[0])[tokens]

    matrices = find_matrices(model, RECIPES["int4"])
    with StandInModel(model, matrices, model.get_parameter).using(Exact()) as copy:
        torch.testing.assert_close(copy(tokens).logits, model(tokens).logits)
    assert reached == set(matrices)
    floats = {name for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name}
    floats -= {name for matrix in matrices for name in matrix.names}
    assert {name.split(".")[-2] for name in floats} <= {"wpe", "gate", "router"}


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_calibration_brings_the_logits_closer(kind):
    model = decoder(kind)
    few = torch.randint(1, 13, (40, 24))  # so that inputs are far from uniform; and no padding
    expected = model(few[32:]).logits
    calibrated = quantize(model, "mixed", tokens=few[:32].flatten())
    model.can_generate = lambda: False
    errors = []
    for found in (quantize(model, "mixed"), calibrated):
        values = {
            name: found[name].dequantize() for name, _ in model.named_parameters() if name in found
        }
        errors.append(
            relative_error(torch.func.functional_call(model, values, few[32:]).logits, expected)
        )
    assert errors[1] < 0.8 * errors[0]


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_conv1d_layers_and_experts_run_packed(kind, tmp_path, monkeypatch):
    require_simd()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    eager, tokens = decoder(kind), torch.randint(97, (1, 9))
    eager.save_pretrained(tmp_path / "model")
    exact = {"int8_activations": False, "kv_cache": "model"}
    ours = lanewise.from_pretrained(tmp_path / "model", "mixed", **exact)
    nodes = Model(ours._saved.graph("decoder"), {"engines": "simd,fallback"}).nodes()
    assert all(node.fused or node.step < 0 for node in nodes if node.op == "dequantize")
    kernels = {".".join(node.kernel.split(".")[:2]) for node in nodes}
    widening = "linear.int4" if kind == "gpt2" else "grouped_linear.int4"
    assert {"embedding.int6", "linear.int6", "linear.int5", widening, "hadamard.f32"} <= kernels
    for name, weight in quantize(eager, "mixed").items():
        eager.get_parameter(name).data = weight.dequantize().contiguous()
    torch.testing.assert_close(ours(tokens).logits, eager(tokens).logits, atol=1e-5, rtol=1e-4)


def test_int4_rotates_what_calibration_reaches_in_whole_blocks():
    found = quantize(decoder("mixtral"), "int4", tokens=torch.arange(90))
    expected = {
        "model.embed_tokens.weight": (6, 32, False),  # it is only looked up
        "model.layers.0.self_attn.k_proj.weight": (4, 64, True),
        "model.layers.0.mlp.experts.gate_up_proj": (4, 32, False),
        "lm_head.weight": (5, 64, True),
    }
    for name, choices in expected.items():
        weight = found[name]
        assert (weight.format.bits, weight.format.group, weight.factors is not None) == choices
    found = quantize(decoder("llama"), "int4", tokens=torch.arange(90))
    assert found["model.embed_tokens.weight"].format.bits == 5  # tied
    assert found["model.layers.0.mlp.down_proj.weight"].factors is None  # of 144 inputs


@pytest.mark.parametrize("weights", ["int4", "mixed"])
def test_what_the_output_layers_rows_share_costs_no_bits(weights):
    """In Pythia that is nine tenths of their squares."""
    model = decoder("mixtral")
    own = model.lm_head.weight.clone()
    model.lm_head.weight += torch.randn(64)
    found = quantize(model, weights, tokens=torch.arange(90))["lm_head.weight"]
    assert (
        found.dequantize() - model.lm_head.weight
    ).norm() < 2 / 2**found.format.bits * own.norm()


def test_the_centre_of_a_short_text_is_not_its_own_rows():
    model = decoder("mixtral")
    model.lm_head.weight[5] *= 8
    found = quantize(model, "int4", tokens=torch.tensor([5, 9, 5]))["lm_head.weight"]
    error = relative_error(found.dequantize(), model.lm_head.weight.double())
    assert error < 2 / 2**found.format.bits


def test_a_model_on_the_meta_device_writes_the_same_text_each_time():
    model, reports = decoder("llama").bfloat16(), []
    first = quantize(model, "mixed", progress=lambda *report: reports.append(report))
    parameters = dict(model.named_parameters())
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(parameter.to("meta")))
    model.lm_head.weight = model.model.embed_tokens.weight
    second = quantize(model, "mixed", read=parameters.__getitem__)
    assert first["lm_head.weight"] is first["model.embed_tokens.weight"]
    assert all(np.array_equal(first[name].codes, second[name].codes) for name in first)
    assert len({weight.format for weight in first.values()}) > 1
    finished = [description for description, done, total in reports if done == total]
    assert finished == ["Writing calibration text", "Quantizing"]


@pytest.mark.parametrize("weights", RECIPES)
def test_an_encoder_decoder_is_rounded_without_text(weights):
    config = transformers.T5Config(
        vocab_size=97, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4
    )
    model = transformers.T5ForConditionalGeneration(config)
    found = quantize(model, weights)
    assert found["shared.weight"] is found["decoder.embed_tokens.weight"]
    assert len(set(found.values())) >= 17
    for name, weight in found.items():
        assert relative_error(weight.dequantize(), model.get_parameter(name).detach()) < 0.1
    with pytest.raises(ValueError, match="only a decoder"):
        quantize(model, weights, tokens=torch.arange(5))


def test_refusals_name_their_cause():
    model = decoder("llama")
    with pytest.raises(ValueError, match="unknown weights 'int3'"):
        quantize(model, "int3")
    with pytest.raises(ValueError, match="not empty"):
        quantize(model, "int4", tokens=torch.arange(0))
    with pytest.raises(ValueError, match="outside 0 to 96"):
        quantize(model, "int4", tokens=torch.tensor([1, 97]))
    model.model.norm.weight[0] = torch.inf
    with pytest.raises(ValueError, match="not finite"):
        quantize(model, "int4", tokens=torch.arange(9))
    with pytest.raises(ValueError, match="not finite"):
        quantize(model, "int4")
    model.model.layers[1].mlp.up_proj.weight[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight .* NaN"):
        quantize(model, "int8")
