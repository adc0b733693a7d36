"""torch.compile follows a module's weights and state, and builds no more often than it must."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from helpers import Fn

pytestmark = pytest.mark.usefixtures("models")

# No sample of a large weight's contents has this element.
UNSAMPLED = (3, 5)


def compiled(module, **options):
    return torch.compile(module, backend="lanewise", options=options)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32)).eval()


def check(run, module, *inputs):
    assert_close(run(*inputs), module(*inputs), rtol=1e-4, atol=1e-4)


class Unpacked(nn.Module):
    """Only `layer.weight` is the operand of a plain product."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(100, 32), nn.Embedding(100, 32)
        self.experts = nn.Parameter(torch.randn(4, 32, 32))
        self.layer, self.norm = nn.Linear(32, 2048), nn.LayerNorm(2048)

    def forward(self, ids):
        x = self.words(ids) + self.positions(torch.arange(4))
        return self.norm(self.layer((x @ self.experts).mean(0)))


def test_weights_that_need_no_packing_are_read_in_place(models):
    module, ids = Unpacked().eval(), torch.arange(4)
    run = compiled(module, engines="simd,fallback")
    check(run, module, ids)
    for weight in module.parameters():
        if weight is not module.layer.weight:
            weight.data.view(-1)[37] += 3
            check(run, module, ids)
            weight.data = weight.data.flip(0)
            check(run, module, ids)
    assert len(models) == 1


def test_a_table_that_is_resized_or_transposed_in_place():
    module, ids = nn.Embedding(32, 32), torch.arange(4)
    run = compiled(module)
    for change in (torch.detach, torch.t, lambda table: table[:8, :16]):
        module.weight.data = change(module.weight.data)
        check(run, module, ids)


def test_changed_weights_are_noticed(models):
    module, x = mlp(), torch.randn(2, 32)
    run, layer = compiled(module), module[0]
    changes = [
        lambda: None,
        lambda: layer.weight[UNSAMPLED].add_(1),
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer, "weight", nn.Parameter(torch.randn(64, 32))),
        lambda: module.load_state_dict(mlp().state_dict()),
        lambda: module.load_state_dict(mlp().state_dict(), assign=True),
    ]
    for change in changes:
        change()
        for _ in range(5):
            check(run, module, x)
    assert len(models) == len(changes)


def test_weights_that_are_swapped_with_their_average(models):
    module, x = nn.Linear(64, 64), torch.randn(2, 64)
    run, both = compiled(module), (module.weight.data, module.weight.data.clone())
    for data in both * 4:
        data[UNSAMPLED] += 1
        module.weight.data = data
        check(run, module, x)
    assert len(models) == 4


class ThroughData(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= weight.grad


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.SGD, {"fused": True}),
        (torch.optim.Adam, {"foreach": True}),
        (ThroughData, {}),
    ],
)
def test_an_optimizer_step_is_noticed(models, kind, arguments):
    module, other, x = mlp(), mlp(), torch.randn(2, 32)
    run = compiled(module)
    check(run, module, x)
    for weight, builds in ((other[0].weight, 1), (module[0].weight, 2)):
        weight.grad = torch.zeros_like(weight)
        weight.grad[UNSAMPLED] = 1
        kind([weight], lr=1.0, **arguments).step()
        check(run, module, x)
        check(run, module, x)
        assert len(models) == builds


def test_a_compiled_optimizer_step_is_noticed(models):
    module, x = nn.Linear(64, 64), torch.randn(2, 64)
    module.weight.grad = torch.zeros(64, 64)
    module.weight.grad[UNSAMPLED] = 1
    optimizer = torch.optim.Adam([module.weight], lr=1.0, fused=True)
    run, step = compiled(module), torch.compile(optimizer.step, backend="aot_eager")
    for builds in (1, 2, 3):
        for _ in range(3):
            check(run, module, x)
        assert len(models) == builds
        step()


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_loading_a_state_dict_is_noticed(mode, assign):
    with mode():
        module, x = mlp(), torch.randn(2, 32)
        run = compiled(module)
        check(run, module, x)
        weight = module[0].weight.clone()
        weight[UNSAMPLED] = 2
        module.load_state_dict({"0.weight": weight}, strict=False, assign=assign)
        check(run, module, x)


def test_loading_quantized_weights_is_noticed():
    module, x = nn.Linear(256, 64), torch.randn(2, 256)
    quantize_(module, Int8WeightOnlyConfig())
    run, checkpoint = compiled(module), copy.deepcopy(module.state_dict())
    check(run, module, x)
    checkpoint["weight"].qdata[UNSAMPLED] ^= 64
    module.load_state_dict(checkpoint)
    check(run, module, x)


def test_a_long_vector_that_was_folded_is_compared_in_full():
    module, x = nn.BatchNorm1d(2048).eval(), torch.randn(2, 2048)
    run = compiled(module)
    check(run, module, x)
    module.running_mean.numpy()[37] = 3
    check(run, module, x)


@pytest.mark.parametrize("engines", ["simd,fallback", "xnnpack,fallback"])
def test_without_packing_no_write_is_missed(models, engines):
    layers = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Flatten(), nn.Linear(64, 32)
    module, x = nn.Sequential(*layers).eval(), torch.randn(2, 16, 4, 4)
    run = compiled(module, pack_weights=False, engines=engines)
    for weight in module.state_dict().values():
        weight.numpy().reshape(-1)[min(37, weight.numel() - 1)] += 1
        check(run, module, x)
    assert len(models) == 1
    with pytest.raises(RuntimeError, match="pack_weights is True or False"):
        compiled(torch.sin, pack_weights="never")(x)


def test_a_weight_that_always_changes_is_not_packed_each_time(models):
    module, x = mlp(), torch.randn(2, 32)
    run = compiled(module)
    for _ in range(10):
        module[0].weight.add_(0.1)
        check(run, module, x)
    assert len(models) == 4


def test_an_adapter_that_is_loaded_for_each_request_is_soon_read_in_place(models):
    module, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 4)), torch.randn(2, 256)
    run = compiled(module)
    for _ in range(8):
        module.load_state_dict({"1.weight": torch.randn(4, 256)}, strict=False)
        for _ in range(10):
            check(run, module, x)
    assert len(models) == 4
    assert not is_read_in_place((256, 256), models[-1])


# Each gives the next state, of 32 × 32, from an input, the layer and the state.
STEPS = {
    "added": lambda x, layer, state: layer(x + state),
    "decayed": lambda x, layer, state: layer(x) + 0.9 * state,
    "recurrent": lambda x, layer, state: x + layer(state),
    "a weight": lambda x, layer, state: F.linear(layer(x), state) + x,
}


class Streaming(nn.Module):
    def __init__(self, step, is_buffer):
        super().__init__()
        self.step, self.layer, state = step, nn.Linear(32, 32), torch.randn(32, 32) / 6
        self.state = nn.Buffer(state) if is_buffer else state

    def forward(self, x):
        self.state = self.step(x, self.layer, self.state).tanh() / 6
        return self.state.sum(0)


@pytest.mark.parametrize("is_buffer", [True, False])
@pytest.mark.parametrize("step", STEPS)
def test_reassigned_state_rebuilds_nothing(models, step, is_buffer):
    module, x = Streaming(STEPS[step], is_buffer), torch.randn(32, 32)
    run, states = compiled(copy.deepcopy(module)), []
    for _ in range(5):
        check(run, module, x)
        states.append(run.state)
    assert len(models) == 1


@pytest.mark.parametrize(
    ("step", "initial", "builds"),
    [
        *((step, torch.randn(1, 32), 1) for step in STEPS if step != "a weight"),
        ("a weight", torch.zeros(32, 32), 1),
        ("a weight", torch.randn(32, 32), 2),  # nothing tells it from a frozen weight at first
    ],
)
def test_state_that_is_set_for_each_request_rebuilds_nothing(models, step, initial, builds):
    module = Fn(STEPS[step], layer=nn.Linear(32, 32), state=nn.Buffer(initial.clone()))
    run, x = compiled(module), torch.randn(3, 32)
    setters = [
        lambda: None,
        lambda: module.state.normal_(),
        lambda: setattr(module, "state", torch.randn_like(initial)),
        lambda: module.state.numpy().fill(0.5),
    ]
    for setter in setters * 2:
        setter()
        for _ in range(3):
            check(run, module, x)
    assert len(models) == builds


def test_each_module_is_packed_once_and_freed_with_its_weights(models):
    first, second, x = mlp(), mlp(), torch.randn(2, 32)
    run = compiled(lambda module, x: module(x))
    third = copy.deepcopy(second)
    for module in (first, second, third, first, second, third):
        assert_close(run(module, x), module(x))
    assert len(models) == 3
    del module, third
    gc.collect()  # the weights
    gc.collect()  # and then what was made of them
    assert [model() is None for model in models] == [False, False, True]


def is_read_in_place(shape, model):
    return shape in [given.largest for given in model().inputs()]


@pytest.mark.parametrize(
    "shared", [nn.Linear(64, 8), Fn(F.linear, w=nn.Buffer(torch.randn(99, 64)))]
)
def test_blocks_that_share_a_weight_are_all_packed(models, shared):
    blocks, x = [nn.Sequential(nn.Linear(64, 64), shared) for _ in range(6)], torch.randn(2, 64)
    for block in blocks * 2:
        check(compiled(block), block, x)
    assert [is_read_in_place((64, 64), model) for model in models] == [False] * 6


def test_a_pruned_layer_is_packed(models):
    layer, x = prune.l1_unstructured(nn.Linear(64, 48), "weight", 0.5), torch.randn(2, 64)
    run = compiled(layer)
    check(run, layer, x)
    assert not is_read_in_place((48, 64), models[0])
    layer.weight_mask[UNSAMPLED] = 7
    check(run, layer, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_is_never_packed(models, mode):
    with mode():
        layer = nn.Linear(64, 64)
        layer.register_buffer("cache", torch.zeros(512, 64))

        def write(position, x):
            return layer.cache.index_copy_(0, position, x).sum(0)

        writer, reader = compiled(write), compiled(lambda: layer(layer.cache.sum(0)))
        for count in range(1, 4):
            total = writer(torch.tensor([count]), torch.ones(1, 64))
            assert_close(total, torch.full((64,), float(count)))
        assert len(models) == 1
        for position in (5, 6):
            layer.cache[position] = 1
            assert_close(reader(), layer(layer.cache.sum(0)))
