"""lanewise.compile, and the translation that every PyTorch front end shares."""

import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import lanewise
from helpers import Fn, check, export
from lanewise._aten import registry


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, pair, flag, *, scale, shift):
        return {
            "sum": self.layer(pair[0]) * scale + shift,
            "rest": (None, pair[1] if flag else 0, 7),
        }


@pytest.fixture(scope="module")
def structured():
    module, x = Structured().requires_grad_(False), torch.randn(3, 64)
    args, kwargs = ([x, x + 1], True), {"scale": torch.tensor(2.0), "shift": x - 1}
    compiled = lanewise.compile(torch.export.export(module, args, kwargs))
    return compiled, args, kwargs, module(*args, **kwargs)


def test_the_call_has_the_modules_structure(structured):
    compiled, args, kwargs, expected = structured
    assert_close(compiled(*args, **dict(reversed(kwargs.items()))), expected)


def test_it_pickles(structured):
    compiled, args, kwargs, expected = structured
    assert_close(pickle.loads(pickle.dumps(compiled))(*args, **kwargs), expected)


def test_bad_arguments_are_named(structured):
    compiled, (pair, _), kwargs, expected = structured
    x = pair[0]
    for error, cause, arguments, keywords in [
        (TypeError, "keyword", (pair, True), {}),
        (TypeError, "differ", ([x], True), kwargs),
        (lanewise.Error, "exported as True", (pair, False), kwargs),
        (lanewise.Error, "pair_1.*dimension 0", ([x, x[:2]], True), kwargs),
        (lanewise.Error, "pair_0.*64", ([x.double(), x], True), kwargs),
        (lanewise.Error, "complex64", ([x.cfloat(), x], True), kwargs),
        (lanewise.Error, "ndarray", ([x.numpy(), x], True), kwargs),
        (lanewise.Error, "on meta", ([x.to("meta"), x], True), kwargs),
        (lanewise.Error, "dense", ([x.to_sparse(), x], True), kwargs),
    ]:
        with pytest.raises(error, match=cause):
            compiled(*arguments, **keywords)
    assert_close(compiled(pair, True, **kwargs), expected)


def test_a_fixed_argument_may_be_nan():
    check(lambda x, fill: x.masked_fill(x > 0, fill), (torch.randn(5), math.nan))


def test_inputs_may_have_any_strides():
    compiled = lanewise.compile(export(lambda x: x.t() + 1, (torch.randn(4, 6),)))
    for x in (torch.randn(6, 4).t(), torch.randn(9, 13)[1::2, 1::2], torch.randn(6).expand(4, 6)):
        assert_close(compiled(x), x.t() + 1)


def test_threads_may_share_a_callable():
    shapes = ({0: Dim("rows")},)
    compiled = lanewise.compile(export(lambda x: x * 2, (torch.ones(3),), shapes))
    inputs = [torch.randn(size) for size in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(compiled, inputs)), [x * 2 for x in inputs])


def test_a_saved_graph_runs_without_torch(tmp_path):
    module = nn.Linear(3, 2)
    lanewise.compile(export(module, (torch.ones(3),))).save(tmp_path / "graph")
    script = """
import sys, numpy
from lanewise._runtime import Model
from lanewise._stored import StoredGraph
print(*Model(StoredGraph(sys.argv[1]))(numpy.ones(3, "f"))[0])
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, tmp_path / "graph"]
    printed = subprocess.check_output(command, cwd=lanewise.__path__[0] + "/..")
    assert_close(torch.tensor(list(map(float, printed.split()))), module(torch.ones(3)))


def test_what_cannot_run_is_listed_with_a_remedy():
    exported = export(lambda x: (x.lgamma(), torch.rand(2)), (torch.ones(3),))
    with pytest.raises(lanewise.Error, match=r"(?s)aten.lgamma.*docs/operators.md.*aten.rand"):
        lanewise.compile(exported)


def test_arithmetic_on_sizes():
    def forward(x, n):
        rows = x.shape[0]
        part = x[: torch.sym_min(n, rows // 2 + rows % 3)]
        counts = torch.ones(math.ceil(rows / 4)), torch.ones(torch.sym_int(rows * 0.75))
        return part * n / torch.sym_sqrt(rows), *counts, rows * n, rows / 2, rows > n

    calls = [(torch.randn(rows), n) for rows, n in [(12, 3), (9, 20), (31, 17)]]
    lowered = check(forward, *calls, dynamic_shapes=({0: Dim.DYNAMIC}, Dim.DYNAMIC))
    with pytest.raises(lanewise.Error, match="does not fit in 64 bits"):
        lowered(torch.randn(12), 2**64 + 3)


def test_numbers_read_from_tensors():
    def forward(x, at, scale):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start <= 6)
        return x.narrow(0, start, 4) * (scale.item() + 0.5) + start * 2

    calls = [(torch.randn(10), torch.tensor(at), torch.randn(())) for at in (1, 6, 0)]
    lowered = check(forward, *calls)
    with pytest.raises(lanewise.Error, match="assertion .* <= 6"):
        lowered(torch.randn(10), torch.tensor(7), torch.ones(()))


def test_an_operator_without_a_translation_is_decomposed(monkeypatch):
    monkeypatch.delitem(registry.TRANSLATIONS, "aten.hardswish")
    module = nn.Sequential(nn.Hardswish())
    calls = [(torch.randn(size) * 3,) for size in (5, 9)]
    lowered = check(module, *calls, dynamic_shapes=({0: Dim("size")},), fusion=False)
    assert {node.name for node in lowered.steps} == {"0/hardswish"}


def test_a_wrong_translation_is_refused(monkeypatch):
    wrong = registry.Translation(lambda t, x: t.reshape(x, [6]), False)
    monkeypatch.setitem(registry.TRANSLATIONS, "aten.sin", wrong)
    with pytest.raises(lanewise.Error, match=r"gives f32\[6\]"):
        lanewise.compile(export(torch.sin, (torch.ones(2, 3),)))


@torch.library.custom_op("lanewise_tests::add_to", mutates_args=["total"])
def add_to(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x
    return x * x


add_to.register_fake(lambda x, total: torch.empty_like(x))


@pytest.mark.parametrize("route", ["compile", pytest.param("executorch", marks=pytest.mark.full)])
def test_a_custom_operator_may_write_to_state(monkeypatch, route):
    def translation(t, x, total):
        t.mutate(total, t.binary("add", total, x))
        return t.binary("mul", x, x)

    entry = registry.Translation(translation, False)
    monkeypatch.setitem(registry.TRANSLATIONS, "lanewise_tests.add_to", entry)
    module = Fn(lambda x, total: add_to(x, total) + total, total=nn.Buffer(torch.ones(3)))
    check(module, (torch.randn(3),), (torch.randn(3),), route=route)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64).requires_grad_(False)
        self.register_buffer("total", torch.zeros(64, 64))

    def forward(self, x):
        return self.total.add_(self.layer(x)) * 2


def test_what_is_stored_ignores_later_changes_to_the_module(tmp_path):
    module, x = Accumulator(), torch.randn(64, 64)
    compiled = lanewise.compile(export(module, (x,)))
    compiled.save(tmp_path / "before.lw")
    expected = module(x)
    module.layer.weight.add_(1)
    compiled.save(tmp_path / "after.lw")
    assert (tmp_path / "after.lw").read_bytes() == (tmp_path / "before.lw").read_bytes()
    module.share_memory()
    assert_close(pickle.loads(pickle.dumps(compiled))(x), expected)
    assert_close(compiled(x), expected)


def parity(x):
    return x + 1 if x.shape[0] % 2 == 0 else x - 1


@pytest.mark.parametrize(
    "function, exported, good, bad",
    [
        (parity, [4], [6], [5]),
        (lambda x, y: x + 1 if x.shape[0] > y.shape[0] else y - 1, [6, 3], [5, 4], [3, 6]),
        (lambda x: x.split(4)[-1] + 1, [10], [11], [14]),
        (lambda x: x.chunk(3)[-1] + 1, [9], [12], [4]),
    ],
)
def test_shapes_that_break_an_assumption_of_export_are_refused(function, exported, good, bad):
    exported, good, bad = ([torch.randn(n) for n in sizes] for sizes in (exported, good, bad))
    compiled = lanewise.compile(export(function, exported, [{0: Dim.AUTO}] * len(exported)))
    for run in (compiled, pickle.loads(pickle.dumps(compiled))):
        for _ in range(2):
            with pytest.raises(lanewise.Error, match=r"condition that .*inputs_0.size"):
                run(*bad)
        assert_close(run(*good), function(*good))


@pytest.mark.parametrize("strict", [False, True])
def test_assumptions_follow_nested_and_keyword_arguments(strict):
    class Longer(nn.Module):
        def forward(self, flag, pair, *, y):
            return pair[1] + 1 if pair[1].shape[0] > y.shape[0] else pair[0]

    a, b, c = torch.randn(2), torch.randn(6), torch.randn(3)
    shapes = {"flag": None, "pair": [None, {0: Dim.AUTO}], "y": {0: Dim.AUTO}}
    compiled = lanewise.compile(
        torch.export.export(
            Longer(), (True, [a, b]), {"y": c}, dynamic_shapes=shapes, strict=strict
        )
    )
    assert_close(compiled(True, [a, c], y=a), c + 1)
    with pytest.raises(lanewise.Error, match=r"pair\[1\].size\(\)\[0\] > y.size"):
        compiled(True, [a, c], y=b)


def test_named_dims_assume_only_their_range():
    shapes = [{0: Dim("n", min=1, max=8)}]
    compiled = lanewise.compile(export(lambda x: x + 1, [torch.randn(4)], shapes))
    assert_close(compiled(torch.zeros(1)), torch.ones(1))
    with pytest.raises(torch._dynamo.exc.UserError, match="Constraints violated"):
        export(parity, [torch.randn(4)], shapes)
