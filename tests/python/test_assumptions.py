"""Whatever export assumed is checked, on every route: its guards, and the model's assertions."""

import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import lanewise
from helpers import Fn, check, export, load, lower, refusal
from lanewise._runtime import Model
from lanewise._stored import StoredGraph
from lanewise._torch.call import Call

FREE = Dim.DYNAMIC(max=32)


def parity(x):
    return x + 1 if x.shape[0] % 2 else x - 1


def vectors(*lengths):
    return tuple(torch.randn(length) for length in lengths)


def through_a_file(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


def without_examples(exported):
    exported.example_inputs = None
    return exported


def test_a_guard_is_checked_and_says_what_to_change(route, capfd):
    lowered = check(parity, vectors(4), vectors(10), dynamic_shapes=({0: FREE},), route=route)
    words = r"condition that inputs_0.size\(\)\[0\] % 2 == 0. Pass .* export again .* are \[5\]"
    with refusal(route, words, capfd):
        lowered(*vectors(5))
    assert_close(lowered(torch.ones(2)), [torch.zeros(2)])


@pytest.mark.parametrize(
    "prepare",
    [
        through_a_file,
        without_examples,
        lambda exported: exported.run_decompositions(),
        lambda exported: through_a_file(exported).run_decompositions(),
    ],
)
@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_a_guard_outlasts_what_is_done_to_a_program(prepare, route, capfd):
    lowered = lower(prepare(export(parity, vectors(5), ({0: FREE},))), route)
    for length in (7, 1):
        assert_close(lowered(torch.ones(length)), [torch.full([length], 2.0)])
    with refusal(route, "condition that .*inputs_0.size", capfd):
        lowered(*vectors(6))


def test_a_saved_graph_holds_its_guards(tmp_path):
    lanewise.compile(export(parity, vectors(4), ({0: Dim.AUTO},))).save(tmp_path / "parity.lw")
    run = Call(Model(StoredGraph(tmp_path / "parity.lw"), {}), [None])
    assert_close(run([torch.ones(6)]), [torch.zeros(6)])
    with pytest.raises(lanewise.Error, match="% 2 == 0"):
        run(vectors(5))


def test_a_stored_graph_keeps_the_rules_of_nodes_that_were_simplified_away():
    exported = export(lambda x: x.view(-1, 4).view(-1) + 1, vectors(8), ({0: Dim.AUTO},))
    exported._guards_code = []
    with pytest.raises(lanewise.Error, match="keep the number of elements"):
        pickle.loads(pickle.dumps(lanewise.compile(exported)))(*vectors(6))


@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        (lambda n, m: n > m, (9, 8), (8, 8)),
        (lambda n, m: n / m > 1.5, (16, 10), (15, 10)),
        (lambda n, m: (n % 3 == 0) | (m > 20), (7, 21), (7, 20)),
        (lambda n, m: (n % 3 == 0) & (m < 20), (6, 19), (6, 20)),
        (lambda n, m: torch.sym_max(n, m) == n, (8, 8), (7, 8)),
        (lambda n, m: torch.sym_int(n * 0.3) >= m, (20, 6), (19, 6)),
        (lambda n, m: torch.sym_sqrt(n) > m, (17, 4), (16, 4)),
        (lambda n, m: n * m <= 64, (8, 8), (13, 5)),
        (lambda n, m: n == m * m + 3, (28, 5), (27, 5)),
        (lambda n, m: n & (n - 1) != 0, (17, 2), (16, 2)),
        (lambda n, m: n & -n == m + 1, (24, 7), (20, 7)),
        (lambda n, m: n | m == 15, (13, 6), (13, 5)),
        (lambda n, m: n ^ m == 15, (9, 6), (13, 6)),
    ],
)
def test_conditions_of_each_form(condition, good, bad):
    def forward(x, y):
        return x.sum() + y.sum() if condition(x.shape[0], y.shape[0]) else x.sum()

    example = (12, 3) if condition(12, 3) else (19, 4)
    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    lowered = check(forward, vectors(*example), vectors(*good), dynamic_shapes=shapes)
    with pytest.raises(lanewise.Error):
        lowered(*vectors(*bad))


def test_a_guard_that_cannot_be_computed_admits_only_the_example():
    def forward(x):
        return x + 1 if round(x.shape[0] / 7, 1) > 0.5 else x - 1

    with pytest.warns(UserWarning, match="cannot check .* only the example's inputs_0.size"):
        lowered = check(forward, vectors(6), dynamic_shapes=({0: FREE},))
    with pytest.raises(lanewise.Error, match="== 6"):
        lowered(*vectors(3))


def test_a_guard_may_hold_a_number_that_no_size_reaches():
    exported = export(torch.relu, vectors(4), ({0: Dim.AUTO},))
    exported._guards_code = [f"L['inputs'][0].size()[0] {test} {2**63 - 1}" for test in ("!=", "<")]
    assert lanewise.compile(exported)(torch.ones(5)).sum() == 5


def test_a_size_that_is_a_product_of_later_ones_is_checked():
    def forward(x, y):
        return x.sum() + y.sum() if x.shape[0] == y.numel() else x.sum()

    calls = [(torch.randn(a * b), torch.randn(a, b)) for a, b in ((3, 4), (5, 2))]
    lowered = check(forward, *calls, dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO, 1: Dim.AUTO}))
    with pytest.raises(lanewise.Error, match="must be 12"):
        lowered(torch.randn(11), torch.randn(3, 4))


def test_keywords_of_any_name_are_found_after_a_file():
    class Keywords(nn.Module):
        def forward(self, **given):
            return parity(given["x"])

    shapes = {"x": {0: Dim.AUTO}}
    exported = torch.export.export(Keywords(), (), {"x": torch.ones(4)}, dynamic_shapes=shapes)
    with pytest.raises(lanewise.Error, match=r"x.size\(\)\[0\] % 2"):
        lanewise.compile(through_a_file(exported))(x=torch.ones(5))


def only_measures_x(x, y):
    return y * 2 if x.shape[0] % 2 else y * 3


@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_an_input_that_is_only_measured_is_checked(route, capfd):
    lowered = check(only_measures_x, vectors(5, 3), dynamic_shapes=({0: FREE}, None), route=route)
    with refusal(route, "inputs_0.size", capfd):
        lowered(*vectors(6, 3))


def test_a_guard_that_no_delegate_can_check_is_warned_of():
    with pytest.warns(UserWarning, match=r"No delegate sees .*inputs_0.size\(\)\[0\] % 2"):
        lower(export(only_measures_x, vectors(5, 3), ({0: FREE}, None)), "edge")


def test_guards_that_to_edge_dropped_are_warned_of():
    with pytest.warns(UserWarning, match="to_edge drops the guards"):
        lower(through_a_file(export(parity, vectors(4), ({0: FREE},))), "edge")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "to_edge drops")
        lower(export(torch.relu, vectors(4), ({0: FREE},)), "edge")
        lower(through_a_file(export(torch.relu, vectors(4), ({0: Dim("n", max=9)},))), "edge")


def test_a_guard_is_checked_beside_operators_of_the_host(capfd):
    def forward(x):
        return torch.rand(x.shape).floor().sum() + (1 if x.shape[0] % 2 else 2)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lowered = check(
            forward, vectors(5), dynamic_shapes=({0: FREE},), route="executorch", whole=False
        )
    with refusal("executorch", "% 2 != 0", capfd):
        lowered(*vectors(6))


def test_a_guard_that_was_deferred_is_checked(route, capfd):
    exported = torch.export.export(
        Fn(parity),
        vectors(4),
        dynamic_shapes={"inputs": ({0: Dim("n", max=32)},)},
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    lowered = lower(exported, route)
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    assert_close(lowered(torch.ones(6)), [torch.zeros(6)])
    with refusal(route, r"assertion .*Mod\(inputs_0.size\(\)\[0\], 2\)", capfd):
        lowered(*vectors(5))


def bounded(x, at):
    torch._check((number := at.item()) < 5)
    return x * number


def known(x, at):
    torch._check((number := at.item()) == 3)  # the trace then holds a plain 3
    return x * number


def within(x, at):
    torch._check((number := at.item()) < x.shape[0])
    return x + number


def truthful(x, at):
    torch._check((at < 5).all().item())
    return x * 2


def positive(x, at):
    torch._assert_async((at > 0).all() & (at < 4), "it must be from 1 to 3")
    return x.relu()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (bounded, "<=? [45]"),
        (known, "3"),
        (within, " < "),
        (truthful, "1"),
        (positive, "it must be from 1 to 3"),
    ],
)
def test_an_assertion_on_data_is_checked(function, words, route, capfd):
    good, bad = [(torch.randn(6), torch.tensor(number)) for number in (3, 6)]
    lowered = check(function, good, dynamic_shapes=({0: FREE}, None), route=route)
    with refusal(route, f"break the model's assertion .*{words}.*Pass inputs", capfd):
        lowered(*bad)
    assert_close(lowered(*good), [function(*good)])


@pytest.mark.parametrize("tokens", [Dim("tokens", max=7), Dim.DYNAMIC(max=7)])
def test_one_token_may_fill_the_last_place_of_a_cache(tokens, route, capfd):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(8))

        def forward(self, x, at):
            torch._check((position := at.item()) >= 0)
            torch._check(position + x.shape[0] <= 8)
            self.cache.narrow(0, position, x.shape[0]).copy_(x)
            return self.cache * 2

    calls = [(torch.randn(count), torch.tensor(at)) for count, at in ((3, 0), (2, 6), (1, 7))]
    lowered = check(Cache(), *calls, dynamic_shapes=({0: tokens}, None), route=route)
    for count, at in ((2, 7), (1, 8), (1, -1)):
        with refusal(route, "break the model's assertion", capfd):
            lowered(torch.randn(count), torch.tensor(at))


def test_a_bound_that_torch_inferred_is_known_after_a_file():
    def forward(x, at):
        torch._check((end := at.item()) >= x.shape[0])
        return x * end

    shapes = ({0: Dim("n", max=7)}, None)
    run = lanewise.compile(through_a_file(export(forward, (*vectors(3), torch.tensor(4)), shapes)))
    assert run(torch.ones(1), torch.tensor(1)) == 1
    with pytest.raises(lanewise.Error, match="assertion"):
        run(torch.ones(2), torch.tensor(1))


def test_an_assertion_without_a_message_outlasts_other_passes(capfd):
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.pass_base import ExportPass

    from lanewise.executorch import LanewisePartitioner

    def forward(x):
        torch._assert_async(x.sum() < 5)
        return x + 1

    edge = to_edge_transform_and_lower(
        export(forward, vectors(4)), [ExportPass()], [LanewisePartitioner()]
    )
    program = load(edge.to_executorch())
    method = program.load_method("forward")
    assert_close(method.execute([torch.ones(4)]), [torch.full([4], 2.0)])
    with refusal("executorch", "a condition is false", capfd):
        method.execute([torch.full([4], 2.0)])


def test_a_bound_of_the_model_s_own_is_kept_beside_one_that_involves_a_size():
    def forward(x, at):
        torch._check((position := at.item()) <= 5)
        torch._check(position + x.shape[0] <= 8)
        return x * position

    lowered = check(forward, (torch.randn(3), torch.tensor(5)), dynamic_shapes=({0: FREE}, None))
    with pytest.raises(lanewise.Error, match="<= 5"):
        lowered(torch.randn(1), torch.tensor(6))


def test_an_assertion_is_listed_by_its_source():
    nodes = check(positive, (torch.randn(6), torch.tensor(3))).nodes
    assert [node.name for node in nodes if node.op == "assert"] == ["_assert_async"]


def test_a_class_out_of_range_is_an_error():
    lowered = check(lambda x: F.one_hot(x, 4), (torch.tensor([0, 3]),))
    for classes in ([0, 4], [-1, 0]):
        with pytest.raises(lanewise.Error, match="assertion"):
            lowered(torch.tensor(classes))


def test_a_failed_assertion_leaves_the_state_as_it_was():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            self.total.add_(x)
            torch._assert_async(self.total < 10)
            return self.total * 1

    run = lanewise.compile(export(Total(), (torch.ones(1),)))
    with pytest.raises(lanewise.Error):
        run(torch.tensor([20.0]))
    assert run(torch.ones(1)) == 1


def test_an_assertion_is_checked_although_the_host_reads_its_number(capfd):
    def forward(x, at):
        torch._check((count := at.item()) >= 1)
        torch._check(count <= 4)
        return x[:count].sum()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lowered = check(forward, (torch.randn(6), torch.tensor(3)), route="executorch", whole=False)
    with refusal("executorch", "assertion .*>= 1", capfd):
        lowered(torch.randn(6), torch.tensor(0))


@torch.library.custom_op("assumptions::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


unknown.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore:Lanewise leaves")
@pytest.mark.parametrize(
    ("route", "cause"), [("compile", "assumptions.unknown"), ("edge", "no delegate")]
)
def test_an_assertion_that_needs_a_host_is_left_out_with_a_warning(route, cause):
    def forward(x):
        torch._assert_async(unknown(x).sum() < 100, "too much")
        return x + 1

    with pytest.warns(UserWarning, match=f"cannot check the assertion .* {cause}"):
        check(forward, vectors(4), route=route)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_a_recurrent_layer_whose_length_export_fixed_is_warned_of(layer, route):
    module = Fn(lambda x, layer: layer(x)[0], layer=layer(4, 4, batch_first=True))
    with pytest.warns(UserWarning, match="fixed the sequence length of .* at 5"):
        lowered = check(
            module, (torch.randn(2, 5, 4),), dynamic_shapes=({1: Dim.AUTO},), route=route
        )
    with pytest.raises(RuntimeError):
        lowered(torch.randn(2, 4, 4))


@pytest.mark.full
@pytest.mark.parametrize("route", ["compile", "executorch"])
def test_swin_is_right_or_refuses_at_other_sizes(route):
    from transformers import SwinConfig, SwinModel

    config = SwinConfig(image_size=64, embed_dim=8, depths=[2, 2], num_heads=[1, 2], window_size=4)
    swin = SwinModel(config).eval()
    module = Fn(lambda x, swin: swin(x).pooler_output, swin=swin)
    side = Dim.AUTO(max=128)
    calls = [(torch.randn(1, 3, *sides),) for sides in ((64, 64), (96, 128))]
    shapes = ({2: side, 3: side},)
    lowered = check(module, *calls, dynamic_shapes=shapes, route=route, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError):
        lowered(torch.randn(1, 3, 35, 48))


def test_torch_compile_checks_assertions_without_leaving_the_graph():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, at: positive(x, at) + F.one_hot(at, 6), backend="lanewise")
    x = torch.randn(6)
    assert_close(compiled(x, torch.tensor(2)), x.relu() + torch.eye(6)[2])
    assert "1 delegate call, 0 host operators" in str(lanewise.explain(compiled))
    with pytest.raises(lanewise.Error, match="it must be from 1 to 3"):
        compiled(x, torch.tensor(5))
