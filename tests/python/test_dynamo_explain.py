"""lanewise.explain and lanewise.profile on the results of torch.compile."""

import json

import pytest
import torch
from torch import nn

import lanewise

pytestmark = pytest.mark.usefixtures("models")

IDS = torch.arange(6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(10, 64), nn.Linear(64, 32)

    def forward(self, ids):
        return self.layer(self.table(ids)).relu()

    def encode(self, ids):
        return self(ids)


def compiled(source, **arguments):
    return torch.compile(source, backend="lanewise", **arguments)


def in_place(module):
    module.compile(backend="lanewise")
    return module


def with_compiled_forward(module):
    module.forward = compiled(module.forward)
    return module


def explained(source, **options):
    return json.loads(lanewise.explain(source, **options).to_json())["methods"]


def profiled(*arguments):
    return json.loads(lanewise.profile(*arguments, runs=1).to_json())


def ops(found):
    return [node["op"] for node in found["nodes"] if node["engine"] != "view"]


@pytest.mark.parametrize(
    "wrap",
    [
        compiled,
        in_place,
        with_compiled_forward,
        lambda module: compiled(module.forward),
        lambda module: compiled(lambda ids: module(ids)),
        lambda module: nn.Sequential(compiled(module)),
    ],
)
def test_each_way_to_compile(wrap):
    run, idle = wrap(Net()), wrap(Net())
    run(IDS)
    (method,) = explained(run)
    assert ops(method) == ["index", "linear"] and not method["note"]
    assert "layer" in [node["module"] for node in method["nodes"]]
    (profile,) = profiled(run)["delegates"]
    assert ops(profile) == ["index", "linear"] and profile["inputs"][0] == "i64[6]"
    # It shares Dynamo's graph with the first.
    assert "Nothing has run in Lanewise" in str(lanewise.explain(idle))
    idle(IDS)
    assert ops(explained(idle)[0]) == ["index", "linear"]


def test_nodes_have_their_modules_and_follow_the_options():
    run = compiled(Net())
    run(IDS)
    (method,) = explained(run, engines="fallback")
    (node,) = (node for node in method["nodes"] if node["op"] == "linear")
    assert (node["module"], node["engine"]) == ("layer", "fallback")


@pytest.mark.filterwarnings("ignore:Lanewise leaves")
def test_graph_breaks_and_host_operators():
    def function(x):
        y = x.sin().lgamma()
        torch._dynamo.graph_break()
        return y.cos()

    run = compiled(function)
    report = profiled(run, (torch.rand(3),))
    assert list(map(ops, report["delegates"])) == [["unary.sin"], ["unary.cos"]]
    assert report["host_operators"] == 1
    first, second = explained(run)
    assert (first["name"], second["name"]) == ("forward", "forward#2")
    assert [left["op"] for left in first["host_operators"]] == ["aten.lgamma"]


def test_a_profile_with_arguments_is_of_that_call_alone():
    run = compiled(Net(), dynamic=False)
    run(IDS)
    (profile,) = profiled(run, (), {"ids": IDS[:2]})["delegates"]
    assert profile["inputs"][0] == "i64[2]"
    assert len(explained(run)) == 2
    with pytest.raises(TypeError, match="args is a tuple"):
        lanewise.profile(run, IDS)


@pytest.mark.parametrize("report", [lanewise.explain, lanewise.profile])
def test_it_says_why_nothing_ran(report):
    run = compiled(Net())
    run.encode(IDS)
    assert "torch.compile(model.forward" in str(report(run))
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        run(IDS)
    assert "needed gradients" in str(report(run))
    with pytest.raises(TypeError, match="a result of torch.compile"):
        report(Net())
