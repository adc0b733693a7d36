"""ONNX's own node tests. By default a seeded part runs; CHECK=full runs them all."""

import os
import random

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("onnxruntime")

import onnx_nodes

SAMPLE = 250


@pytest.fixture(scope="module")
def cases():
    found = [case for _, case in sorted(onnx_nodes.cases().items())]
    return found if os.environ.get("CHECK") == "full" else random.Random(0).sample(found, SAMPLE)


@pytest.mark.parametrize("form", onnx_nodes.FORMS)
def test_what_is_taken_is_right(cases, form):
    taken, wrong = 0, []
    for case in cases:
        try:
            taken += onnx_nodes.is_taken(case, form)
        except Exception as error:
            wrong.append(f"{case.name}: {error}")
    assert not wrong, "\n".join(wrong)
    assert taken > 0.45 * len(cases)
