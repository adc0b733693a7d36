"""What `explain` shows of the choices at load. tests/core/test_tuning.c has the logic."""

import json
import re

import numpy as np
import pytest

import lanewise
from lanewise import _runtime
from lanewise._cli import main
from lanewise._graph import DType, Graph
from lanewise._library import call


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.delenv("LANEWISE_TUNING")
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path / "cache"))
    graph = Graph()
    weight = graph.array(np.random.default_rng(0).random((64, 32), np.float32))
    graph.output(graph.node("linear", graph.input("x", DType.F32, [2, 32]), weight))
    call("lw_graph_save_file", graph.handle, bytes(tmp_path / "model.lw"))
    return tmp_path / "model.lw"


def explained(model, **options):
    (method,) = json.loads(lanewise.explain(model, **options).to_json())["methods"]
    (engine,) = [node["engine"] for node in method["nodes"] if node["op"] == "linear"]
    return engine, method["tuning"]


@pytest.mark.parametrize("engine", ["simd", "xnnpack"])
def test_a_pin_is_shown(model, engine):
    pin = f"linear.f32:{engine}"
    assert explained(model, tuning=pin) == (engine, [f"{pin} (pinned)"])
    assert f"\n  tuning={pin} (pinned)" in str(lanewise.explain(model, tuning=pin))
    assert explained(model, tuning=False)[1] == []


def test_whatever_is_timed_can_be_pinned_as_it_is_printed(model, capsys):
    engine, (note,) = explained(model, tuning=True, threads=1)
    found = re.fullmatch(
        r"(linear\.f32:\w+) \((timed.* \d+\.\d\d times as fast .*|not timed.*)\)", note
    )
    assert explained(model, tuning=found[1])[0] == engine
    assert main(["info", "--json", "--tuning", "on", "--threads", "1"]) == 0
    assert found[1] in json.loads(capsys.readouterr().out)["tuning"].split(",")


def test_a_dropped_tier_is_shown(model, monkeypatch):
    assert "self-check" not in str(lanewise.explain(model, tuning=False))
    dropped = "sme failed in float_matrix and is dropped"
    monkeypatch.setattr(
        _runtime.Context, "describe", lambda _: {"self-check": f"neon passed, {dropped}"}
    )
    assert f"\n  self-check: {dropped}" in str(lanewise.explain(model, tuning=False))


def test_a_bad_pin_names_the_form(model):
    with pytest.raises(lanewise.Error, match="tuning must be auto, on, off, or choices"):
        lanewise.explain(model, tuning="linear.f32:gpu")
