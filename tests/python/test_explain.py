"""lanewise.explain and the command line."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import lanewise
from helpers import export, lower
from lanewise._cli import main


class Net(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        self.table = nn.Embedding(10, 64)
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU())
        self.noisy = noisy

    def forward(self, ids):
        y = self.mlp(self.table(ids))
        return y + torch.rand(128) if self.noisy else y


def exported(noisy=False):
    return export(Net(noisy), (torch.arange(6),), ({0: Dim("tokens", max=16)},))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    torch.export.save(exported(), folder / "net.pt2")
    lanewise.compile(exported()).save(folder / "net.lw")
    for name, noisy in [("net.pte", False), ("noisy.pte", True)]:
        with warnings.catch_warnings(action="ignore"):
            (folder / name).write_bytes(lower(exported(noisy), "executorch").program.buffer)
    return folder


@pytest.fixture
def command(files, capsys, monkeypatch):
    monkeypatch.chdir(files)

    def run(line, status=0):
        assert main(line.split()) == status
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out) if "--json" in line else output.out

    return run


def linear(nodes):
    (node,) = [node for node in nodes if node["op"] == "linear"]
    return node


def test_the_summary_is_short_and_the_nodes_come_on_request():
    program = exported()
    summary = str(lanewise.explain(program))
    assert summary.startswith("forward: 1 delegate call, 0 host operators")
    assert "1 linear" in summary and "mlp.0" not in summary
    assert "mlp.0/linear" in str(lanewise.explain(program, nodes=True))


@pytest.mark.parametrize("name", ["net.pt2", "net.pte", "net.lw"])
def test_each_file_tells_source_engine_fusion_and_reason(command, name):
    (method,) = command(f"explain {name} --json --target avx2")["methods"]
    node = linear(method["nodes"])
    assert (node["module"], node["engine"]) == ("mlp.0", "simd")
    assert "avx2" in node["kernel"] and node["reason"]
    assert node["fused"] == [{"op": "unary.clamp", "name": "mlp.1/relu"}]


def test_the_target_and_options_choose_the_engine(command):
    for flags, engine in [("--target neon", "xnnpack"), ("--engines fallback", "fallback")]:
        (method,) = command(f"explain net.pte --json {flags}")["methods"]
        assert linear(method["nodes"])["engine"] == engine


def test_the_hosts_operators_have_a_reason_and_a_remedy(files):
    for source in (exported(noisy=True), files / "noisy.pte"):
        explanation = lanewise.explain(source)
        (method,) = json.loads(explanation.to_json())["methods"]
        (left,) = [left for left in method["host_operators"] if "rand" in left["op"]]
        assert "random" in left["reason"]
        assert f"remedy: {left['remedy']}" in str(explanation)


@pytest.mark.parametrize(
    ("name", "rows"), [("net.pt2", 6), ("net.pte", 16), ("net.lw --shape 3", 3)]
)
def test_the_profile_counts_the_work(command, name, rows):
    (profile,) = command(f"profile {name} --json --runs 2")["delegates"]
    assert profile["inputs"] == [f"i64[{rows}]"]
    for node in (linear(profile["nodes"]), linear(profile["operators"])):
        assert node["flops"] == pytest.approx(2 * rows * 64 * 128, rel=0.05)
        assert node["bytes"] >= 4 * 64 * 128
        assert node["gflop_per_s"] == pytest.approx(node["flops"] / node["ms"] / 1e6)


def test_the_profile_takes_inputs_and_writes_a_trace(command, files):
    np.savez(files / "inputs.npz", np.array([1, 2]))
    text = command("profile net.lw --inputs inputs.npz --trace trace.json")
    assert "forward(i64[2])" in text and "GFLOP/s" in text and "mlp.0/linear" in text
    events = json.loads((files / "trace.json").read_text())["traceEvents"]
    first, second = [event for event in events if event["ph"] == "X"]
    assert (second["name"], second["args"]["source"]) == ("linear", "mlp.0/linear")
    assert second["ts"] == pytest.approx(first["ts"] + first["dur"])


def test_python_profiles_a_program_too():
    (profile,) = json.loads(lanewise.profile(exported(), runs=1).to_json())["delegates"]
    assert profile["inputs"] == ["i64[6]"] and linear(profile["nodes"])
    with pytest.raises(TypeError, match="only a result of torch.compile takes arguments"):
        lanewise.profile(exported(), (torch.arange(3),))


def test_a_state_dict_is_named_for_what_it_is(command, files):
    torch.save(Net().state_dict(), files / "weights.pt")
    assert "is a state dict" in command("explain weights.pt", status=1)


def test_info(command):
    facts = command("info --json --isa scalar --threads 1")
    assert facts["torch"] == torch.__version__.partition("+")[0]
    assert "scalar" in facts.values() and facts["threads"] == "1"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("explain absent.pte", "No such file"),
        ("explain net.lw --target mips", "mips"),
        ("profile net.lw --shape 17", "dimension 0"),
        ("profile net.lw --inputs net.pte", "not a whole .npz"),
        ("profile net.pte --method decode", "forward"),
    ],
)
def test_mistakes_get_one_clear_line(command, line, cause):
    assert cause in command(line, status=1)


@pytest.mark.parametrize("name", ["net.pt2", "net.pte", "net.lw"])
def test_a_truncated_file_is_refused(command, files, name):
    (files / "cut").write_bytes((files / name).read_bytes()[:300])
    assert "lanewise: " in command("explain cut", status=1)
    assert "not a whole .npz" in command("profile net.lw --inputs cut", status=1)


def test_a_programs_damaged_notes_are_refused(files):
    data = (files / "noisy.pte").read_bytes()
    assert b'"remedy"' in data
    (files / "changed").write_bytes(data.replace(b'"remedy"', b'"remedx"'))
    with pytest.raises(lanewise.Error, match="not a whole ExecuTorch program"):
        lanewise.explain(files / "changed")
