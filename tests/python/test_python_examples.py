"""The Python examples, on small models and a mock of Ray."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
import transformers

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def ray(monkeypatch):
    mock = Mock()
    mock.data.read_images().map_batches().iter_rows.return_value = [{"path": "a.png", "label": 3}]
    mock.reset_mock()
    monkeypatch.setitem(sys.modules, "ray", mock)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "RAY_" not in k})
    return mock


def run_ray_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["ray_data.py", "images", *arguments])
    runpy.run_path(str(EXAMPLES / "ray_data.py"), run_name="__main__")


@pytest.mark.parametrize(
    ("variable", "arguments"),
    [(None, []), ("", []), ("local", []), ("head:6379", ["--address=local"])],
)
def test_the_ray_example_starts_no_cluster(ray, variable, arguments, monkeypatch, capsys):
    if variable is not None:
        os.environ["RAY_ADDRESS"] = variable
    with pytest.raises(SystemExit):
        run_ray_example(monkeypatch, *arguments)
    assert "name a running cluster" in capsys.readouterr().err
    assert ray.mock_calls == []


@pytest.mark.parametrize(
    ("variable", "arguments", "address"),
    [("head:6379", [], "head:6379"), ("local", ["--address=auto"], "auto")],
)
def test_the_ray_example_joins_the_named_cluster(
    ray, variable, arguments, address, monkeypatch, capsys
):
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 5, 4), torch.nn.Flatten())
    network.pretrained_cfg = {"mean": [0.5] * 3, "std": [0.25] * 3, "input_size": (3, 4, 4)}
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: network)
    os.environ["RAY_ADDRESS"] = variable
    run_ray_example(monkeypatch, "--model=small", "--workers=2", "--threads=1", *arguments)
    assert ray.mock_calls[0] == ("init", (), {"address": address})
    assert os.environ["RAY_ADDRESS"] == address
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert capsys.readouterr().out == "a.png 3\n"

    (classifier,), options = ray.data.read_images().map_batches.call_args
    images = np.random.default_rng(0).integers(0, 256, (7, 4, 4, 3), np.uint8)
    labels = classifier(*options["fn_constructor_args"])({"image": images, "path": None})["label"]
    expected = network((torch.tensor(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25).argmax(1)
    assert labels.tolist() == expected.tolist()


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import demo

    return demo


@pytest.fixture
def task(demo):
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    model = transformers.ViTForImageClassification(config)
    return demo.Task(model, {"pixel_values": torch.randn(1, 3, 224, 224)}, lambda logits: [])


def test_the_demo_compares_with_a_stock_backend_that_takes_the_products(
    demo, task, tmp_path, capsys
):
    demo.compare(task, tmp_path)
    printed = capsys.readouterr().out
    assert "1 delegate call, 0 host operators" in printed
    assert "Both answers are right" in printed
    stock = (tmp_path / "stock.pte").read_bytes()
    assert b"aten::native_layer_norm" in stock
    for name in ("addmm", "mm", "bmm", "linear", "convolution", "any"):
        assert f"aten::{name}\0".encode() not in stock


def test_the_demo_refuses_a_wrong_answer(demo, task, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "load", lambda path: Mock(execute=lambda _: [torch.ones(1, 2)]))
    with pytest.raises(SystemExit, match="answer is wrong"):
        demo.compare(task, tmp_path)


def test_the_demo_stops_waiting_for_a_call_that_never_ends(demo):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    theirs.send("a turn")
    assert list(demo.turns_until(demo.time.perf_counter() + 1, ours)) == ["a turn"]
