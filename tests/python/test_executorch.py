"""Lowering to ExecuTorch, and running there."""

import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    to_edge_transform_and_lower,
)
from executorch.exir.pass_base import ExportPass
from executorch.runtime import Runtime
from torch import nn
from torch.export import Dim

from helpers import Fn, check, export, instructions, load, lower
from lanewise._torch.region import COLLAPSED
from lanewise.executorch import LanewisePartitioner

both_routes = pytest.mark.parametrize(
    "route", ["executorch", pytest.param("edge", marks=pytest.mark.full)]
)
quiet = pytest.mark.filterwarnings("ignore:Lanewise leaves")


def block():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Linear(16, 5))


def cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))


def on_host(x):
    """Zeros, by an operator that the host runs."""
    return torch.rand(x.shape).floor()


def transform_and_lower(programs, *partitioners, **arguments):
    partitioners = list(partitioners) or [LanewisePartitioner()]
    return to_edge_transform_and_lower(programs, partitioner=partitioners, **arguments)


def test_a_transformer_is_one_call_for_any_batch_and_length():
    shapes = ({0: Dim("batch", max=5), 1: Dim("length", max=40)},)
    calls = [(torch.randn(*dims, 16),) for dims in [(2, 7), (1, 1), (5, 40), (2, 7)]]
    check(block(), *calls, route="executorch", dynamic_shapes=shapes)


def test_an_edge_program_is_one_call():
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    calls = [(torch.randn(2, length, 8),) for length in (3, 6)]
    lowered = check(module, *calls, route="edge", dynamic_shapes=({1: Dim("length", max=9)},))
    lowered.assert_ran("linear")


@pytest.mark.full
def test_a_convolution_takes_every_batch_in_its_range():
    calls = [(torch.randn(batch, 3, 6, 6),) for batch in (2, 1, 40)]
    check(cnn(), *calls, route="executorch", dynamic_shapes=({0: Dim("batch", max=64)},))


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.full
def test_dim_order_may_be_skipped(skip):
    module = Fn(lambda x, net: net(x).permute(0, 2, 3, 1).double(), net=cnn())
    config = EdgeCompileConfig(_skip_dim_order=skip)
    check(
        module,
        (torch.randn(2, 3, 6, 5),),
        route="executorch",
        compile_config=config,
        atol=1e-5,
        rtol=0,
    )


@both_routes
def test_channels_last_goes_in_and_comes_out(route):
    x = torch.randn(2, 3, 6, 5).to(memory_format=torch.channels_last)
    (y,) = check(cnn(), (x,), route=route)(x)
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.full
def test_a_derived_dimension_is_solved_for():
    calls = [(torch.randn(rows, 2),) for rows in (20, 10, 80)]
    shapes = ({0: 10 * Dim("tens", min=1, max=8)},)
    lowered = check(
        lambda x: x[: x.shape[0] // 10], *calls, route="executorch", dynamic_shapes=shapes
    )
    with pytest.raises(RuntimeError):
        lowered(torch.randn(25, 2))


def test_outputs_may_be_inputs_constants_or_repeated(route):
    def forward(x, constant):
        y = x + 1
        return y, x, constant, y, y.sum(), y[:0]

    check(Fn(forward, constant=nn.Buffer(torch.randn(3))), (torch.randn(4),), route=route)


@pytest.mark.full
def test_a_size_can_be_a_result(route):
    calls = [(torch.randn(9),), (torch.randn(4),)]
    shapes = ({0: Dim("rows", max=20)},)
    check(lambda x: (x + 1, x.shape[0] * 2), *calls, route=route, dynamic_shapes=shapes)


def test_float64_scalars_keep_every_digit():
    def function(x):
        return x * 0.1 + 0.3, 0.1 - x / 0.7, torch.deg2rad(x), x.clamp(0.1, 3.3), x > 0.1

    x = torch.tensor([0.1000000001, 1, 3, 123456.789], dtype=torch.float64)
    check(function, (x,), route="executorch", rtol=0, atol=0)


@both_routes
def test_an_unknown_operator_stays_with_the_host(route):
    def forward(x, first, second):
        y = first(x)
        return second(y + torch.native_dropout(y, 1e-30, True)[0] + on_host(y)) + y

    module = Fn(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="aten.rand.*the host's generator"):
        lowered = check(module, (torch.randn(3, 4),), route=route, whole=False)
    assert lowered.delegate_calls == 2
    assert "aten::rand" in lowered.host_operators
    assert not any("mm" in name for name in lowered.host_operators)


@quiet
@both_routes
def test_sizes_cross_between_host_and_delegates(route):
    def forward(x):
        n = x.shape[0]
        y = (x * n).reshape(-1)
        return (y + on_host(y)).reshape(n, -1) * n + torch.arange(n)[:, None]

    calls = [(torch.randn(*dims),) for dims in [(3, 4), (5, 2)]]
    shapes = ({0: Dim("n", max=8), 1: Dim("m", max=8)},)
    check(forward, *calls, route=route, dynamic_shapes=shapes, whole=False)


@quiet
@both_routes
@pytest.mark.full
def test_a_number_read_from_data_crosses_the_host(route):
    def forward(x, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start <= 6)
        y = x.narrow(0, start, 4)
        return (x + torch.native_dropout(y, 1e-30, True)[0].sum()).narrow(0, start, 4) * start

    calls = [(torch.randn(10), torch.tensor(at)) for at in (1, 6)]
    check(forward, *calls, route=route, whole=False)


@quiet
@both_routes
@pytest.mark.full
def test_the_bodies_of_control_flow_that_the_host_keeps_are_delegated(route):
    def forward(x, layer):
        def other(x):
            return x * 2 + (torch.rand(2, 4) > 2)

        return torch.cond(x.sum() > 0, lambda x: layer(x).relu(), other, (x,)) + 1

    calls = [(torch.ones(2, 4),), (-torch.ones(2, 4),)]
    lowered = check(Fn(forward, layer=nn.Linear(4, 4)), *calls, route=route, whole=False)
    assert "aten::rand" in lowered.host_operators
    assert not {"aten::addmm", "aten::relu", "aten::mul"} & set(lowered.host_operators)


@pytest.mark.full
def test_a_whole_model_lowers_without_a_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Lanewise")
        lower(export(cnn(), (torch.randn(1, 3, 5, 5),)), "executorch")


@pytest.mark.full
def test_the_exported_program_is_left_as_it_was():
    x = torch.randn(1, 3, 5, 5)
    exported = export(cnn(), (x,))
    before, expected = str(exported), exported.module()(x)
    edge = transform_and_lower(exported)
    assert str(exported) == before
    torch.testing.assert_close(edge.exported_program().module()(x), expected)


@pytest.mark.full
def test_lowering_keeps_no_weights_alive():
    gc.collect()
    before = set(COLLAPSED)
    edge = transform_and_lower(export(cnn(), (torch.randn(1, 3, 5, 5),)))
    gc.collect()
    (key,) = set(COLLAPSED) - before
    del edge
    gc.collect()
    assert key not in COLLAPSED


@pytest.mark.full
def test_transform_passes_see_the_operators():
    class SinForCos(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            from executorch.exir.dialects._ops import ops

            swapped = ops.edge.aten.sin.default if op == ops.edge.aten.cos.default else op
            return super().call_operator(swapped, args, kwargs, meta)

    x, y = torch.randn(5), torch.randn(5, dtype=torch.float64)
    exported = export(lambda x, y: (x.cos(), y * 0.1), (x, y))
    manager = transform_and_lower(exported, transform_passes=[SinForCos()]).to_executorch()
    assert instructions(manager) == (1, [])
    program = load(manager)
    first, second = program.load_method("forward").execute([x, y])
    torch.testing.assert_close(first, x.sin())
    assert torch.equal(second, y * 0.1)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.full
def test_partitioners_choose_in_their_order(first):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    module, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.randn(2, 8)
    partitioners = [LanewisePartitioner(), XnnpackPartitioner()][:: 1 if first else -1]
    manager = transform_and_lower(export(module, (x,)), *partitioners).to_executorch()
    backends = [delegate.id for delegate in manager.executorch_program.execution_plan[0].delegates]
    assert backends == ["XnnpackBackend"] * (not first) + ["LanewiseBackend"]
    program = load(manager)
    torch.testing.assert_close(program.load_method("forward").execute([x])[0], module(x))


@pytest.mark.parametrize("goes_first", [None, True, False])
def test_outside_a_lowering_the_partitioner_must_be_told_its_place(goes_first):
    exported = export(lambda x: x.cos(), (torch.randn(5),))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = LanewisePartitioner(goes_first=goes_first).transform_for_pre_decomposition(
            exported
        )
    assert any("Pass goes_first" in str(w.message) for w in caught) == (goes_first is None)
    assert ("aten.cos" in str(result.graph)) == (goes_first is False)


@pytest.mark.filterwarnings("error:.*goes_first")
def test_within_a_lowering_the_partitioner_finds_its_place():
    transform_and_lower(export(lambda x: x.cos(), (torch.randn(5),)))


def test_a_weight_is_stored_once_for_all_its_users():
    weight = nn.Parameter(torch.randn(512, 128))
    ids, x = torch.tensor([3, 500]), torch.randn(2, 128)
    tied = Fn(lambda ids, a, b: F.linear(F.embedding(ids, a), b), a=weight, b=weight)
    methods = {"tied": export(tied, (ids,)), "head": export(Fn(F.linear, a=weight), (x,))}
    manager = transform_and_lower(methods).to_executorch()
    assert weight.nbytes < len(manager.buffer) < 1.1 * weight.nbytes
    program = load(manager)
    for name, argument, rows in [("tied", ids, weight[ids]), ("head", x, x)]:
        (actual,) = program.load_method(name).execute([argument])
        torch.testing.assert_close(actual, rows @ weight.T, rtol=1e-5, atol=1e-4)


@pytest.mark.full
def test_weights_can_go_to_a_data_file(tmp_path):
    from executorch.exir.passes.external_constants_pass import (
        delegate_external_constants_pass_unlifted,
    )

    module, x = nn.Linear(256, 256), torch.randn(2, 256)
    tagged = export(module, (x,)).module()
    delegate_external_constants_pass_unlifted(tagged, lambda node: "weights")
    edge = transform_and_lower(torch.export.export(tagged, (x,)))
    manager = edge.to_executorch(ExecutorchBackendConfig(external_constants=True))
    manager.write_tensor_data_to_file(tmp_path)
    assert len(manager.buffer) < module.weight.nbytes / 10
    with pytest.raises(RuntimeError, match="weight"):
        load(manager).load_method("forward")
    program = Runtime.get().load_program(manager.buffer, data_path=tmp_path / "weights.ptd")
    torch.testing.assert_close(program.load_method("forward").execute([x])[0], module(x))


@pytest.mark.full
def test_options_are_stored_and_can_be_overridden_at_load():
    x = torch.randn(2, 16)
    lowered = lower(export(nn.Linear(16, 16), (x,)), "executorch", engines="fallback", threads=1)
    lowered.assert_ran("linear", "fallback")
    options = {"LanewiseBackend": {"engines": "none"}}
    program = Runtime.get().load_program(lowered.program.buffer, backend_options=options)
    with pytest.raises(RuntimeError, match="engines must be"):
        program.load_method("forward")
    for threads in ("", "9" * 30):
        options = {"LanewiseBackend": {"threads": threads}}
        program = Runtime.get().load_program(lowered.program.buffer, backend_options=options)
        with pytest.raises(RuntimeError, match="threads"):
            program.load_method("forward")


@pytest.mark.parametrize("options", [{"engine": "simd"}, {"isa": "sse"}, {"threads": -1}])
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        LanewisePartitioner(**options)


def test_bad_inputs_are_named_and_leave_the_method_usable():
    n = Dim("n", max=8)
    table, ids, x = torch.randn(5, 2), torch.tensor([0, 4, 1]), torch.randn(3, 2)
    module = Fn(lambda ids, x, table: F.embedding(ids, table) + x, table=nn.Buffer(table))
    lowered = lower(export(module, (ids, x), ({0: n}, {0: n})), "executorch")
    for inputs, cause in [
        ((ids, x[:2]), "dimension 0"),
        ((ids + 1, x), "index"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            lowered(*inputs)
    torch.testing.assert_close(lowered(ids, x), [table[ids] + x])


def test_another_executorch_version_is_refused(monkeypatch):
    from lanewise._executorch import plugin

    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.60.0")
    with pytest.raises(ImportError, match="1.60.0 is installed"):
        plugin.load()


def test_the_inspector_shows_each_node(tmp_path):
    from executorch.devtools import Inspector

    x = torch.randn(2, 3, 16)
    edge = transform_and_lower(export(block(), (x,)), generate_etrecord=True)
    manager = edge.to_executorch()
    manager.get_etrecord().save(tmp_path / "record")
    program = Runtime.get().load_program(
        manager.buffer, enable_etdump=True, debug_buffer_size=1 << 16
    )
    program.load_method("forward").execute([x])
    program.write_etdump_result_to_file(str(tmp_path / "dump"), str(tmp_path / "debug"))
    inspector = Inspector(etdump_path=str(tmp_path / "dump"), etrecord=str(tmp_path / "record"))
    events = {e.name: e for block in inspector.event_blocks for e in block.events}
    (event,) = [event for name, event in events.items() if name.startswith("linear 0.linear1/")]
    assert event.is_delegated_op
    assert 0 < event.perf_data.avg < events["DELEGATE_CALL"].perf_data.avg
