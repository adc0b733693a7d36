"""The `precision` option, against eager PyTorch in float64."""

import copy
import json

import pytest
import torch
from torch import nn

import lanewise
from helpers import Fn, export, lower, require_simd
from lanewise._runtime import Context, Model
from lanewise._stored import StoredGraph

# A layer's RMS error as a share of its result. Each operand's rounding gives 0.8% in int8, or up
# to 1% on AVX2, and 0.17% in bf16.
BOUNDS = {"int8": 0.018, "bf16": 0.004}
KERNELS = {"int8": ".int8.rotated.", "bf16": ".bf16.rounded."}
# Each int8 tier of x86-64. Elsewhere these mask nothing.
ISAS = ["avx512", "avx2", "avx2,-vnni"]


@pytest.fixture(autouse=True)
def seed():
    require_simd()
    torch.manual_seed(0)


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def reference(module, *inputs):
    with torch.no_grad():
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        return copy.deepcopy(module).double().eval()(*wide)


def converted(exported, precision="int8", route="compile", **options):
    lowered = lower(exported, route, precision=precision, **options)
    if any("this CPU has no" in node.reason for node in lowered.steps):
        pytest.skip(f"{precision} gains nothing on this CPU")
    layers = [node for node in lowered.steps if node.op in ("linear", "conv")]
    assert layers and all(KERNELS[precision] in node.kernel for node in layers), layers
    return lowered


def check(module, x, precision="int8", isas=ISAS):
    exported, expected = export(module, (x,)), reference(module, x)
    for isa in isas if precision == "int8" else ISAS[:1]:
        (actual,) = converted(exported, precision, isa=isa)(x)
        assert actual.dtype == x.dtype
        assert 1e-4 < error(actual, expected) < BOUNDS[precision], isa


def rows_vary(module, x):
    return export(module, (x,), ({0: torch.export.Dim("rows", min=0, max=1000)},))


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(("k", "n"), [(96, 97), (250, 70), (768, 64), (1184, 50), (8400, 45)])
def test_every_count_of_rows(precision, k, n):
    layer, x = nn.Linear(k, n), torch.randn(410, k)
    exported, expected = rows_vary(layer, x), reference(layer, x)
    for isa in ISAS if precision == "int8" else ISAS[:1]:
        lowered = converted(exported, precision, isa=isa, threads=3)
        (whole,) = lowered(x)
        assert error(whole, expected) < BOUNDS[precision]
        assert torch.equal(whole, converted(exported, precision, isa=isa, threads=1)(x)[0])
        for rows in range(15):
            torch.testing.assert_close(lowered(x[:rows])[0], whole[:rows], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("int8", torch.float16), ("int8", torch.bfloat16), ("bf16", torch.float16)],
)
def test_16_bit_models(precision, dtype):
    check(nn.Linear(200, 96).to(dtype), torch.randn(20, 200).to(dtype), precision)


@pytest.mark.parametrize("precision", BOUNDS)
def test_strided_input_and_constant_matmul(precision):
    module = Fn(
        lambda x, w: x[:, 1:, 3:131].transpose(0, 1) @ w, w=nn.Parameter(torch.randn(128, 80))
    )
    check(module, torch.randn(3, 9, 140), precision)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(96, 80, 1), (2, 96, 20, 21)),
        (lambda: nn.Conv2d(128, 192, 3, padding=1), (1, 128, 6, 6)),
        (lambda: nn.Conv2d(18, 72, 3, stride=2, padding=1), (1, 18, 41, 30)),
        (lambda: nn.Conv2d(16, 96, 4, stride=4), (1, 16, 8, 8)),
        (lambda: nn.Conv1d(1000, 64, 9, stride=2, dilation=2, padding=5), (1, 1000, 30)),
        (lambda: nn.Conv2d(20, 72, 3, stride=2, padding=1).half(), (1, 20, 9, 9)),
    ],
)
def test_convolutions(precision, layer, shape):
    layer = layer()
    check(layer, torch.randn(shape).to(layer.weight.dtype), precision)


def test_exact_int8_winograd_leaves_converted_layers_alone():
    layer, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 28, 28)
    for isa in ISAS:
        lowered = converted(export(layer, (x,)), isa=isa, winograd=0)
        lowered.assert_ran("conv", "simd", "igemm")
        assert error(lowered(x)[0], reference(layer, x)) < BOUNDS["int8"]


def test_transposed_convolution_in_bf16():
    check(nn.ConvTranspose1d(32, 24, 4, stride=2, padding=1), torch.randn(1, 32, 19), "bf16")


OUTLIERS = [3, 4, 300, 511]


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("weights", ["ordinary", "as small", "zero"])
@pytest.mark.parametrize("norm", [False, True])
def test_outlier_channels_of_the_input(size, weights, norm):
    model = nn.Sequential(nn.LayerNorm(512) if norm else nn.Identity(), nn.Linear(512, 128))
    x = torch.randn(24, 512)
    with torch.no_grad():
        (model[0].weight if norm else x)[..., OUTLIERS] *= size
        model[1].weight[:, OUTLIERS] *= {"ordinary": 1, "as small": 1 / size, "zero": 0}[weights]
    check(model, x)


def test_an_outlier_that_only_a_sibling_layer_heeds():
    heeds, ignores, x = nn.Linear(512, 128), nn.Linear(512, 128), torch.randn(24, 512)
    x[:, OUTLIERS] *= 1000
    with torch.no_grad():
        ignores.weight[:, OUTLIERS] /= 1000
    model = Fn(lambda x, a, b: (a(x), b(x)), a=heeds, b=ignores)
    for actual, layer in zip(converted(export(model, (x,)))(x), (heeds, ignores), strict=True):
        assert error(actual, reference(layer, x)) < BOUNDS["int8"]


def test_a_norms_gain_protects_the_ordinary_channels():
    model = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 128))
    with torch.no_grad():
        model[0].bias[OUTLIERS] = 100
        model[1].bias -= model[1].weight @ model[0].bias
    x = torch.randn(24, 512)
    # The outliers' part is nine times the result, and then cancels.
    assert error(converted(export(model, (x,)))(x)[0], reference(model, x)) < 0.03


@pytest.mark.parametrize("where", ["inputs", "outputs", "elements", "mean"])
def test_outliers_in_the_weights(where):
    layer, x = nn.Linear(512, 128, bias=False), torch.randn(200, 512)
    with torch.no_grad():
        if where == "inputs":
            layer.weight[:, OUTLIERS] *= 1000
            x[:, OUTLIERS] /= 1000
        elif where == "outputs":
            layer.weight[:3] *= 1000
        elif where == "elements":
            layer.weight[range(4), OUTLIERS] = 40
        else:
            layer.weight += 100 * layer.weight[0].clone()
    actual, expected = converted(export(layer, (x,)))(x)[0], reference(layer, x)
    if where == "mean":  # as in a language model's logits, only differences count
        actual, expected = actual - actual.mean(1, True), expected - expected.mean(1, True)
    assert max(map(error, actual.T, expected.T)) < 0.025


@pytest.mark.parametrize("isa", ISAS)
def test_aligned_operands_do_not_overflow(isa):
    """Each row is one output's weights, so all their products have one sign."""
    layer = nn.Linear(256, 256, bias=False)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(256).roll(1, 0))
    x = torch.cat([layer.weight.detach(), -layer.weight.detach()])
    assert error(converted(export(layer, (x,)), isa=isa)(x)[0], reference(layer, x)) < 0.018


@pytest.mark.parametrize("isa", ISAS)
def test_huge_tiny_and_zero_rows(isa):
    layer, x = nn.Linear(128, 96, bias=False), torch.randn(7, 128)
    x *= torch.tensor([0, 1e-30, 1e-20, 1, 1e20, 1e30, 1e37])[:, None]
    actual, expected = converted(export(layer, (x,)), isa=isa)(x)[0], reference(layer, x)
    assert not actual[0].any()
    assert max(map(error, actual[1:], expected[1:])) < 0.02


def test_weights_that_are_all_tiny():
    layer = nn.Linear(128, 96, bias=False)
    with torch.no_grad():
        layer.weight *= 1e-32
    check(layer, torch.randn(9, 128) * 1e25)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so_and_goes_no_further(precision, value):
    layer, x = nn.Linear(130, 96), torch.randn(9, 130)
    with torch.no_grad():
        layer.weight[:, 129] = 0
        layer.weight[5, 17] = x[1, 0] = x[2, 129] = value
    exported, expected = rows_vary(layer, x), reference(layer, x)
    for isa in ISAS if precision == "int8" else ISAS[:1]:
        lowered = converted(exported, precision, isa=isa)
        for rows in (3, 9):
            actual, finite = lowered(x[:rows])[0], expected[:rows].isfinite()
            assert torch.equal(actual.isfinite(), finite)
            assert error(actual[finite], expected[:rows][finite]) < BOUNDS[precision]


def rounded_attention(module, *inputs, precision="bf16", threads=1):
    lowered = lower(export(module, inputs), precision=precision, threads=threads)
    layer = lower(export(nn.Linear(64, 64), (torch.randn(9, 64),)), precision="bf16")
    if not layer.steps[0].kernel.endswith("avx512bf16"):
        pytest.skip("attention keeps its type on this CPU")
    lowered.assert_ran("attention", "simd", ".rounded.")
    return lowered(*inputs)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_multiplies_in_bf16(dtype, masked):
    q, k, v = (torch.randn(2, 2, 151, width).to(dtype) for width in (22, 22, 19))
    position = torch.arange(151)
    # Windows start and end at odd keys too, and the first key is always hidden.
    mask = ((position - position[:, None]).abs() < 38) & (position > 0) if masked else None
    module = Fn(lambda q, k, v, m: nn.functional.scaled_dot_product_attention(q, k, v, m), m=mask)
    expected = reference(module, q, k, v)
    if masked:
        k[:, :, 0] = v[:, :, 0] = torch.nan
    actual = rounded_attention(module, q, k, v)
    assert 5e-4 < error(actual, expected) < 0.005
    assert torch.equal(actual, rounded_attention(module, q, k, v, precision="int8", threads=5))


def test_attention_does_not_round_large_scores_or_lose_nan():
    q, k, v = torch.randn(3, 1, 3, 200, 32)
    q[:, 0, 60:, 5] = 20
    k[:, 0, :, 5] += 300
    k[0, 1, 7, 1] = v[0, 2, 9, 3] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    module = Fn(nn.functional.scaled_dot_product_attention)
    actual, expected = rounded_attention(module, q, k, v), reference(module, q, k, v)
    assert error(actual[:, 0, 60:], expected[:, 0, 60:]) < 1e-3
    assert torch.equal(actual.isnan(), expected.isnan())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.tiny = nn.Linear(128, 96), nn.Linear(128, 96), nn.Linear(128, 1)

    def forward(self, x):
        return nn.functional.silu(self.gate(x)) * self.up(x) + self.tiny(x) * 0.01


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_a_gated_pair_on_each_route(precision, route):
    model, x = Gated(), torch.randn(20, 128)
    converted(export(model.up, (x,)), precision)
    lowered = lower(export(model, (x,)), route, precision=precision)
    assert 1e-4 < error(lowered(x)[0], reference(model, x)) < 1.5 * BOUNDS[precision]
    # In int8 each layer has its own rotation, and so its own step.
    steps = {"int8": 2, "bf16": 1}[precision]
    assert sum(KERNELS[precision] in node.kernel for node in lowered.steps) == steps


def test_torch_compile():
    layer, x = nn.Linear(128, 96).eval(), torch.randn(20, 128)
    converted(export(layer, (x,)))
    compiled = torch.compile(layer, backend="lanewise", options={"precision": "int8"})
    with torch.no_grad():
        assert 1e-3 < error(compiled(x), reference(layer, x)) < BOUNDS["int8"]


def test_a_saved_model_is_the_original(tmp_path, monkeypatch):
    layer, x, path = nn.Linear(128, 96), torch.randn(20, 128), tmp_path / "model.lw"
    lowered = converted(export(layer, (x,)))
    lowered.program.save(path)

    def loaded(**options):
        return torch.from_numpy(Model(StoredGraph(path), options)(x.numpy())[0])

    assert error(loaded(), reference(layer, x)) < 1e-6
    assert torch.equal(loaded(precision="int8"), lowered(x)[0])
    monkeypatch.setenv("LANEWISE_PRECISION", "int8")
    assert torch.equal(loaded(), lowered(x)[0])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(300, 200)

    def forward(self, ids):
        rows = self.table(ids)
        return rows, rows.tanh() @ self.table.weight.T


@pytest.mark.parametrize("precision", BOUNDS)
def test_a_tied_table_is_read_from_the_converted_panels(precision):
    model, ids = Tied(), torch.randint(300, (11,))
    with torch.no_grad():
        model.table.weight += torch.randn(200)
    for isa in ISAS if precision == "int8" else ISAS[:1]:
        lowered = converted(export(model, (ids,)), precision, isa=isa)
        lowered.assert_ran("index", "simd", KERNELS[precision])
        assert max(map(error, lowered(ids), reference(model, ids))) < BOUNDS[precision]


@pytest.mark.parametrize(
    ("layer", "shape", "options", "why"),
    [
        (nn.Linear(16, 8), (4, 16), {}, "too small"),
        (nn.Conv2d(64, 64, 3, groups=64), (1, 64, 9, 9), {}, "in groups"),
        (nn.Conv2d(3, 96, 8, stride=8), (1, 3, 16, 16), {}, "few channels"),
        (nn.Conv2d(64, 64, 3), (1, 64, 58, 58), {"target": "zen3"}, "Winograd"),
        (nn.Linear(128, 96), (4, 128), {"engines": "xnnpack,fallback"}, "only our own"),
        (nn.Linear(128, 96), (4, 128), {"precision": "bf16", "target": "zen3"}, "no bf16 dot"),
        (nn.Linear(128, 96).double(), (4, 128), {}, "not in fp32"),
    ],
)
def test_explain_says_what_keeps_its_type(layer, shape, options, why):
    exported = export(layer, (torch.randn(shape, dtype=layer.weight.dtype),))
    found = lanewise.explain(exported, **{"precision": "int8", "target": "zen4"} | options)
    assert "1 step left by precision" in str(found) and why in str(found)
    nodes = json.loads(found.to_json())["methods"][0]["nodes"]
    assert not any("int8" in node["kernel"] or "bf16" in node["kernel"] for node in nodes)


@pytest.mark.parametrize("target", ["zen3", "sapphirerapids", "graviton3", "apple-m4"])
def test_explain_counts_converted_steps(target):
    exported = export(nn.Linear(128, 96), (torch.randn(20, 128),))
    assert "1 step with precision=int8" in str(lanewise.explain(exported, target, precision="int8"))
    assert "precision" not in str(lanewise.explain(exported, target))


def test_a_bad_value_is_refused():
    with pytest.raises(lanewise.Error, match="precision must be model, bf16 or int8"):
        Context("precision=int4")
