"""Mixtures of experts, against eager PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from torch.nn.utils import parametrize
from torchao.quantization import (
    FqnToConfig,
    Int8Tensor,
    Int8WeightOnlyConfig,
    IntxUnpackedToInt8Tensor,
    PerRow,
    quantize_,
)

import lanewise.fp6
from helpers import Fn, check, export, kernels, lower, refusal, require_simd
from lanewise._graph import DType, Graph
from lanewise._runtime import Model

ENGINES = ["simd,fallback", "fallback"]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def weights(*shape, dtype=torch.float32):
    return nn.Parameter((torch.randn(shape) / shape[-1] ** 0.5).to(dtype), requires_grad=False)


def offsets(*counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


def by_groups(x, matrices, ends):
    """In float64, for matrices of [groups, N, K]."""
    result = torch.zeros(len(x), matrices.shape[1], dtype=torch.float64)
    for matrix, begin, end in zip(matrices, [0, *ends], ends, strict=False):
        result[begin:end] = x[begin:end].double() @ matrix.double().T
    return result


def assert_copies_no_weights(lowered, kernel=""):
    lowered.assert_ran("grouped_linear", "simd", kernel)
    assert "dequantize" not in {node.op for node in lowered.steps}


# Heights that reach each kind of kernel, and more than one band.
COUNTS = [(1, 0, 0, 1, 0), (0, 2, 3, 4, 5), (9, 0, 40, 13, 0), (0, 0, 0, 0, 530), (0, 0, 0, 0, 0)]


@pytest.mark.parametrize("engines", ENGINES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("constant", [False, True])
def test_groups_of_any_height(engines, dtype, transposed, constant):
    stored = weights(5, 56, 168, dtype=dtype) if transposed else weights(5, 168, 56, dtype=dtype)
    matrices, given = stored.mT if transposed else stored, () if constant else (stored.data,)
    module = Fn(
        lambda x, ends, w: F.grouped_mm(x, w if transposed else w.mT, offs=ends),
        **({"w": stored} if constant else {}),
    )
    example = torch.randn(9, 56).to(dtype), offsets(1, 2, 3, 0, 3), *given
    shapes = ({0: Dim("rows", max=600)}, None, *[None] * len(given))
    lowered = lower(export(module, example, shapes), engines=engines)
    lowered.assert_ran("grouped_linear", engines.partition(",")[0])
    for counts in COUNTS:
        x, ends = torch.randn(sum(counts) + 2, 56).to(dtype), offsets(*counts)
        (result,) = lowered(x, ends, *given)
        tolerance = TOLERANCES[dtype]
        expected = by_groups(x, matrices, ends)
        torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance)
        assert not result[-2:].any()


@pytest.mark.parametrize("engines", ENGINES)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (33, 7), (300, 1025), (5, 0)])
def test_odd_sizes_with_an_epilogue(engines, n, k):
    rng = np.random.default_rng(0)
    stack = rng.integers(-4, 5, (3, n, k)).astype(np.float32)
    stack[1] = np.nan  # of a group without rows
    x, bias = (rng.integers(-4, 5, (14, width)).astype(np.float32) for width in (k, n))
    graph = Graph()
    rows, ends = graph.input("x", DType.F32, x.shape), graph.input("ends", DType.I64, [3])
    product = graph.node("grouped_linear", rows, graph.array(stack), ends)
    total = graph.binary("add", product, graph.input("bias", DType.F32, bias.shape))
    graph.output(graph.unary("clamp", total, alpha=0, beta=np.inf))
    sums = np.concatenate([x[:2] @ stack[0].T, x[2:11] @ stack[2].T, np.zeros((3, n))])
    (result,) = Model(graph, {"engines": engines})(x, np.array([2, 2, 11]), bias)
    np.testing.assert_array_equal(result, np.maximum(sums + bias, 0))


def test_threads_change_no_bit():
    module = Fn(lambda x, ends, w: F.grouped_mm(x, w.mT, offs=ends), w=weights(4, 520, 256))
    inputs = torch.randn(300, 256), offsets(1, 7, 270, 22)
    one, three = (lower(export(module, inputs), threads=n)(*inputs)[0] for n in (1, 3))
    assert torch.equal(one, three)


def test_other_forms_of_grouped_mm():
    check(F.grouped_mm, (torch.randn(3, 4, 8), torch.randn(3, 8, 12)))
    inputs = torch.randn(3, 4, 8), torch.randn(8, 12), offsets(4, 0, 8)
    check(lambda a, b, ends: torch._grouped_mm(a, b, ends), inputs)


@pytest.mark.parametrize("engines", ENGINES)
@pytest.mark.parametrize("ends", [(3, 2, 6), (-1, 2, 6), (1, 2, 7)])
def test_bad_offsets_are_refused(engines, ends, capfd):
    module = Fn(lambda x, ends, w: F.grouped_mm(x, w, offs=ends), w=weights(3, 8, 8))
    x, good = torch.randn(6, 8), offsets(1, 2, 3)
    lowered = check(module, (x, good), engines=engines)
    with refusal("compile", "offsets of groups must ascend within the 6 rows", capfd):
        lowered(x, torch.tensor(ends, dtype=torch.int32))
    torch.testing.assert_close(lowered(x, good)[0], module(x, good))


@pytest.mark.parametrize("dtype", [*TOLERANCES, torch.float64])
@pytest.mark.parametrize(
    ("bins", "low", "high"), [(7, -1.3, 0.9), (1, 0, 0), (10, 0, 0), (3, 2, 2)]
)
def test_histc(dtype, bins, low, high):
    calls = [torch.randn(5, 20), torch.ones(5, 20), torch.linspace(-1.3, 0.9, 100).view(5, 20)]
    if low != high:
        calls.append(torch.tensor([np.nan, np.inf, -np.inf, low, high]).repeat(20, 1).T)
    calls = [(x.to(dtype).contiguous(),) for x in calls]
    check(lambda x: torch.histc(x, bins, low, high), *calls, rtol=0, atol=0)


@pytest.mark.parametrize("count", [2, 60, 128, 384])
def test_histc_counts_each_expert(count):
    chosen = torch.arange(count + 1.0).repeat(2)
    check(lambda x: torch.histc(x, count, 0, count - 1), (chosen,), rtol=0, atol=0)


PICKED = {
    "weights first": lambda x, i, w: torch.bmm(w[i], x[:, 0, :, None]),
    "rows first": lambda x, i, w: x @ w[i].mT,
    "two each": lambda x, i, w: x[:, None] @ w[torch.stack([i, i // 2], 1)].mT,
    "one expert": lambda x, i, w: F.linear(x, w[i[:1]].squeeze(0)),
}


@pytest.mark.parametrize("form", PICKED)
def test_picked_matrices_are_not_copied(form):
    calls = [(torch.randn(n, 3, 17), torch.randint(-5, 5, (n,))) for n in (6, 2, 40)]
    tokens = {0: Dim("tokens", min=2, max=64)}
    module = Fn(PICKED[form], w=weights(5, 19, 17))
    assert_copies_no_weights(check(module, *calls, dynamic_shapes=(tokens, tokens)))


@pytest.mark.parametrize("expert", [5, -6])
def test_an_expert_out_of_range_is_refused(expert, capfd):
    x = torch.randn(2, 3, 16)
    lowered = check(Fn(PICKED["rows first"], w=weights(5, 8, 16)), (x, torch.tensor([4, 0])))
    with refusal("compile", f"index {expert} is out of range", capfd):
        lowered(x, torch.tensor([1, expert]))


def test_a_loop_routed_by_where_runs_whole():
    def forward(x, chosen, w):
        result = torch.zeros_like(x)
        for expert in range(3):
            (rows,) = torch.where(chosen == expert)
            result.index_add_(0, rows, F.linear(x[rows], w[expert]))
        return result

    calls = [(torch.randn(4, 16), torch.tensor(c)) for c in ([0, 2, 1, 0], [2] * 4, [3] * 4)]
    lowered = check(Fn(forward, w=weights(3, 16, 16)), *calls)
    assert sum(node.op == "linear" for node in lowered.steps) == 3


def quantized(kind, stack):
    if kind == "int8":
        return Int8Tensor.from_hp(stack, PerRow())
    if kind == "int4":
        return IntxUnpackedToInt8Tensor.from_hp(stack, (1, 1, 32), torch.int4)
    holder = Fn(None, w=stack)
    config = lanewise.fp6.Fp6WeightOnlyConfig(kind, "mx" if kind == "e3m2" else "row")
    quantize_(holder, FqnToConfig({"w": config}), filter_fn=None)
    return holder.w.data


@pytest.mark.parametrize("kind", ["int8", "int4", "e2m3", "e3m2"])
@pytest.mark.parametrize("picked", [False, True])
def test_quantized_experts(kind, picked):
    stack = nn.Parameter(quantized(kind, weights(5, 40, 64)), requires_grad=False)

    def forward(x, ends, w):
        if not picked:
            return F.grouped_mm(x, w.dequantize().mT, offs=ends)
        experts = torch.searchsorted(ends, torch.arange(len(x)), right=True)
        return torch.bmm(w.dequantize()[experts], x[..., None])

    calls = [(torch.randn(62, 64), offsets(*c)) for c in ((1, 2, 3, 4, 52), (9, 0, 40, 13, 0))]
    assert_copies_no_weights(check(Fn(forward, w=stack), *calls), kind)


def test_int8_activations_reach_experts():
    stack = nn.Parameter(quantized("int4", weights(4, 40, 64)), requires_grad=False)
    module = Fn(lambda x, ends, w: F.grouped_mm(x, w.dequantize().mT, offs=ends), w=stack)
    inputs = torch.randn(40, 64), offsets(1, 3, 0, 36)
    lowered = check(module, inputs, rtol=0, atol=0.05, int8_activations=True)
    assert_copies_no_weights(lowered, "int4.blocks")


@pytest.mark.parametrize(
    ("options", "scheme"), [({"precision": "int8"}, "rotated"), ({"precision": "bf16"}, "rounded")]
)
def test_precision_reaches_experts(options, scheme):
    require_simd()
    module = Fn(lambda x, ends, w: F.grouped_mm(x, w.mT, offs=ends), w=weights(4, 200, 256))
    inputs = torch.randn(40, 256), offsets(1, 3, 0, 36)
    lowered = lower(export(module, inputs), **options)
    dense = lower(export(nn.Linear(256, 200), inputs[:1]), **options)
    if scheme not in dense.steps[0].kernel:
        pytest.skip("this CPU gains nothing from the type")
    lowered.assert_ran("grouped_linear", "simd", scheme)
    expected = module(*inputs)
    assert 0 < (lowered(*inputs)[0] - expected).norm() < 0.02 * expected.norm()


FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 16,
    },
    "olmoe": {"num_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}


def decoder(family, implementation):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=50,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts_per_tok=2,
        pad_token_id=0,
        use_cache=False,
        **FAMILIES[family],
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for name, parameter in model.named_parameters():
        if "mlp" in name:
            nn.init.normal_(parameter, std=0.2)
    return Fn(lambda ids, model: model(ids).logits, model=model).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "implementation", "route"),
    [
        ("qwen3_moe", "grouped_mm", "executorch"),
        ("mixtral", "batched_mm", "executorch"),
        ("qwen2_moe", "auto", "compile"),
        ("olmoe", "grouped_mm", "compile"),
        ("gpt_oss", "grouped_mm", "compile"),
        ("gpt_oss", "batched_mm", "compile"),
    ],
)
def test_decoders_run_whole(family, implementation, route):
    calls = [(torch.randint(50, (1, n)),) for n in (7, 1, 30)]
    shapes = ({1: Dim("tokens", min=1, max=64)},)
    module = decoder(family, implementation)
    lowered = check(module, *calls, route=route, dynamic_shapes=shapes)
    lowered.assert_ran("grouped_linear", "simd")
    assert sum(node.op == "grouped_linear" for node in lowered.steps) == 2


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_torch_compile_packs_the_experts(implementation):
    require_simd()
    module, ids = decoder("mixtral", implementation), torch.randint(50, (1, 9))
    compiled = torch.compile(module, backend="lanewise", fullgraph=True)
    torch.testing.assert_close(compiled(ids), module(ids))
    assert sum(n for (op, *_), n in kernels(compiled).items() if op == "grouped_linear") == 2


@pytest.mark.parametrize("packs", [True, False])
def test_torch_compile_follows_experts_that_change(packs):
    module = Fn(PICKED["rows first"], w=weights(5, 64, 32))
    inputs = torch.randn(4, 3, 32), torch.tensor([4, 0, 4, 1])
    torch.compiler.reset()
    compiled = torch.compile(module, backend="lanewise", options={"pack_weights": packs})
    for _ in range(2):
        module.w[4] += 1
        torch.testing.assert_close(compiled(*inputs), module(*inputs), rtol=1e-5, atol=1e-4)
    assert "grouped_linear" in {op for op, *_ in kernels(compiled)}


class Dequantized(nn.Module):
    def forward(self, weight):
        return weight.dequantize()


@pytest.mark.parametrize(
    ("family", "kind", "traced"),
    [("gpt_oss", "e2m3", False), ("gpt_oss", "int4", False), ("mixtral", "int8", True)],
)
def test_a_decoders_experts_are_quantized(family, kind, traced):
    require_simd()
    module, ids = decoder(family, "grouped_mm"), torch.randint(50, (1, 9))
    exact, experts = module(ids), module.model.model.layers[0].mlp.experts
    config = Int8WeightOnlyConfig() if kind == "int8" else lanewise.fp6.Fp6WeightOnlyConfig()
    for name in ("gate_up_proj", "down_proj"):
        if kind == "int4":
            weight = IntxUnpackedToInt8Tensor.from_hp(
                getattr(experts, name).data, (1, 8, 1), torch.int4
            )
            setattr(experts, name, nn.Parameter(weight, requires_grad=False))
        else:
            quantize_(experts, FqnToConfig({name: config}), filter_fn=None)
        if kind != "e2m3":
            parametrize.register_parametrization(experts, name, Dequantized(), unsafe=True)
    assert 0 < (module(ids) - exact).norm() < 0.3 * exact.norm()
    if traced:
        compiled = torch.compile(module, backend="lanewise", fullgraph=True)
        torch.testing.assert_close(compiled(ids), module(ids))
        assert sum(n for (*_, kernel), n in kernels(compiled).items() if kind in kernel) == 2
    else:
        assert_copies_no_weights(check(module, (ids,)), kind)


def test_the_eager_loop_names_the_switch():
    experts = decoder("mixtral", "eager").model.model.layers[0].mlp.experts
    inputs = torch.randn(1, 32), torch.tensor([[3, 1]]), torch.rand(1, 2)
    with pytest.raises(Exception, match="set_experts_implementation"):
        torch.compile(experts, backend="lanewise", fullgraph=True)(*inputs)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="set_experts_implementation"):
        result = torch.compile(experts, backend="lanewise")(*inputs)
    torch.testing.assert_close(result, experts(*inputs))
