"""torch.compile(model, backend="lanewise")."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lanewise

pytestmark = pytest.mark.usefixtures("models")


def compiled(module, **arguments):
    return torch.compile(module, backend="lanewise", **arguments)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)).eval()


def ops(models):
    return [node.op for model in models for node in model().nodes() if node.engine != "view"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dynamic_shapes_need_one_model(models, dtype):
    module = mlp().to(dtype)
    run = compiled(module, dynamic=True)
    for shape in [(2, 5, 32), (7, 3, 32)]:
        x = torch.randn(shape, dtype=dtype)
        assert_close(run(x), module(x), rtol=0, atol=max(1e-5, 8 * torch.finfo(dtype).eps))
    assert len(models) == 1
    assert ops(models).count("linear") == 2


def test_autocast(models):
    module, x = mlp()[:3], torch.randn(4, 32)
    with torch.autocast("cpu"):
        assert_close(compiled(module)(x), module(x), rtol=0, atol=2e-2)
    assert ops(models).count("linear") == 2


def test_quantized_layers_beside_bf16_ones(models):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    module, x = mlp().bfloat16()[:3], torch.randn(4, 32).bfloat16()
    quantize_(module, IntxWeightOnlyConfig(torch.int4, PerGroup(32)), lambda _, name: name == "0")
    assert_close(compiled(module)(x), module(x), rtol=0, atol=2e-2)
    (model,) = models
    (dequantize,) = (node for node in model().nodes() if node.op == "dequantize")
    assert dequantize.fused
    assert len(model().inputs()) == 2  # x, and the float layer's bias


def test_graph_breaks_and_unknown_operators(models):
    def function(x):
        y = torch.linalg.svdvals(x.sin()) + x.t()
        torch._dynamo.graph_break()
        return y.t().view(-1).cos()

    x = torch.randn(3, 3)
    with pytest.warns(UserWarning, match="linalg_svd"):
        assert_close(compiled(function)(x), function(x))
    assert len(models) == 3


def test_results_alias_and_inputs_change_as_in_eager():
    def function(x, n):
        x.mul_(2)
        y = x + n
        return y, y[1:, ::2], x.t()[n - 3], y.shape[0] * n

    run = compiled(function, dynamic=True)
    for n in (3, 5):
        given = torch.randn(n + 1, 6)
        reference = given.clone()
        actual, expected = run(given, n), function(reference, n)
        for results in (actual, expected):
            results[1].zero_()
            results[2].fill_(1)
        assert_close((given, actual), (reference, expected))


@pytest.mark.full
def test_a_channels_last_result_keeps_its_strides():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    x = torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last)
    assert_close(compiled(module)(x), module(x), check_stride=True)


def test_gradients_come_from_pytorch(models):
    module, x = mlp(), torch.randn(2, 32)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="needs gradients"):
            loss = compiled(module)(x)[0, 0]
        expected = torch.autograd.grad(module(x)[0, 0], module[0].weight)
        assert_close(torch.autograd.grad(loss, module[0].weight), expected)
    assert not models


def test_options(models):
    compiled(mlp(), options={"engines": "fallback", "threads": 1})(torch.randn(2, 32))
    assert {node.engine for node in models[0]().nodes()} == {"fallback", "view"}
    with pytest.raises(RuntimeError, match="no option 'speed'"):
        compiled(torch.sin, options={"speed": 11})(torch.ones(1))


def test_the_keywords_of_torch_compile():
    def function(x):
        return x + 2

    run = compiled(function, name="two", mode="max-autotune", fullgraph=True, dynamic=False)
    assert run(torch.ones(1)) == 3
    assert str(lanewise.explain(run)).startswith("two: 1 delegate call")


@pytest.mark.filterwarnings("ignore:Lanewise leaves")
def test_as_strided_on_the_host_sees_the_whole_storage():
    def function(x):
        gapped = (x * 2)[:, ::2].as_strided((2, 2), (1, 2))
        return gapped + 1, (x * 3)[1:].as_strided((2, 2), (1, 2), 0) + 1

    x = torch.arange(24.0).view(4, 6)
    assert_close(compiled(function)(x), function(x))
