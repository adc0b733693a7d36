"""cond, while_loop, scan and map. Export traces each with Dynamo, so the routes share one."""

import functools
import itertools
import json
import warnings

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import lanewise
from helpers import ROUTES, Fn, check, export, lower, refusal


def branches(x, layer):
    rows = x.shape[0]
    y = torch.cond(rows > 3, lambda x: layer(x).relu_(), lambda x: x.new_ones(rows, 24), (x,))
    return layer(torch.cond(x.sum() > 0, lambda y: y * 2, torch.neg, (y,)))


def unequal_branches(x, layer):
    kept = torch.cond(x.sum() > 0, lambda x: x[x[:, 0] > 1], lambda x: x.repeat(2, 1), (x,))
    return layer(kept).sum(0)


def loop(x, layer):
    def step(i, y):
        return i + 1, torch.cond(y.sum() > 0, lambda y: layer(y), lambda y: y + x[i], (y,)).tanh()

    return torch.while_loop(lambda i, y: i < x.shape[0] - 2, step, (0, x.sum(0)))[1]


def scans(x, layer):
    def step(carry, row):
        with torch.no_grad():
            return (layer(carry) + row).tanh(), carry * x.shape[0]

    doubled = x * 2
    sums = associative_scan(lambda a, b: a + b, x, 0, combine_mode="pointwise")
    return scan(step, x.new_ones(24), x, reverse=True), map_rows(torch.mul, x, doubled), sums


MODELS = [branches, unequal_branches, loop, scans]
CALLS = [torch.randn(rows, 24) + shift for rows, shift in ((5, 1), (2, -1), (9, -1), (3, 1))]


@functools.cache
def exported(forward):
    module = Fn(forward, layer=nn.Linear(24, 24).requires_grad_(False))
    return module, export(module, (CALLS[0],), [{0: Dim("rows", min=2, max=9)}])


def eager(module, *inputs):
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        return module(*inputs)


# to_edge itself fails on these loops, before any partitioner sees them.
@pytest.mark.parametrize(
    ("forward", "route"), [*itertools.product(MODELS, ROUTES[:2]), (branches, "edge")]
)
def test_control_flow_runs_whole(forward, route):
    module, program = exported(forward)
    lowered = lower(program, route)
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    lowered.assert_ran("linear", "simd")
    for x in CALLS:
        assert_close(lowered(x), tree_leaves(eager(module, x)))


@pytest.mark.parametrize("forward", MODELS)
def test_torch_compile_takes_it_too(forward):
    torch.compiler.reset()
    module = Fn(forward, layer=nn.Linear(24, 24))
    compiled = torch.compile(module, backend="lanewise", dynamic=True, fullgraph=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Lanewise")
        for x in CALLS[::2]:
            assert_close(tree_leaves(compiled(x)), tree_leaves(eager(module, x)))


@pytest.mark.parametrize("route", ROUTES[:2])
def test_vmap_and_the_scan_that_torch_builds_on_it(route):
    def combine(a, b):
        return a[0] * b[0], b[0] * a[1] + b[1]

    def forward(x, y):
        scanned = associative_scan(combine, (x, y), 0, combine_mode="generic")
        return *scanned, torch.vmap(lambda row: row.sin() @ row)(x)

    lowered = check(forward, (torch.randn(3, 4), torch.randn(3, 4)), route=route)
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])


def test_a_weight_is_stored_once_and_fused_inside_a_body(tmp_path):
    module, program = exported(branches)
    compiled = lanewise.compile(program)
    compiled.save(tmp_path / "model.lw")
    weight = module.layer.weight.numpy().tobytes()
    assert (tmp_path / "model.lw").read_bytes().count(weight) == 1
    (method,) = json.loads(lanewise.explain(tmp_path / "model.lw").to_json())["methods"]
    inside, outside = (node for node in method["nodes"] if node["op"] == "linear")
    assert inside["reason"].startswith("in the true branch of 'cond': ")
    assert [node["op"] for node in inside["fused"]] == ["unary.clamp"]
    assert inside["step"] < outside["step"]


def test_a_profile_adds_up_the_iterations():
    report = lanewise.profile(exported(scans)[1], runs=2)
    (delegate,) = json.loads(report.to_json())["delegates"]
    (layer,) = (row for row in delegate["nodes"] if row["op"] == "linear")
    assert layer["flops"] == len(CALLS[0]) * 2 * 24 * 24


@pytest.mark.parametrize("route", ROUTES[:2])
def test_only_the_branch_that_is_taken_can_fail(route, capfd):
    def look_up(x, at):
        torch._assert_async(x.sum() > 0, "it is positive")
        return x[at]

    def forward(x, at, wanted):
        return torch.cond(wanted, look_up, lambda x, at: at * torch.tensor(1.0), (x, at))

    x, yes, no = torch.ones(3), torch.tensor(True), torch.tensor(False)
    good, bad = torch.tensor([2]), torch.tensor([7])
    lowered = lower(export(forward, (x, good, yes)), route)
    assert lowered(-x, bad, no) == [7]
    assert lowered(x, good, yes) == [1]
    with refusal(route, "it is positive", capfd):
        lowered(-x, good, yes)


def test_a_body_that_lanewise_lacks_is_named():
    def forward(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.rand(3), lambda x: x * 2, (x,))

    with pytest.raises(lanewise.Error, match=r"its body has aten\.rand"):
        lanewise.compile(export(forward, (torch.ones(3),)))
