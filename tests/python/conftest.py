import os
import weakref

os.environ.setdefault("LANEWISE_TUNING", "off")  # so that any CPU gets the policy's engines
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

pytest.register_assert_rewrite("helpers", "onnx_models")

from helpers import ROUTES  # noqa: E402


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*ROUTES[:2], pytest.param("edge", marks=pytest.mark.full)])
def route(request):
    return request.param


@pytest.fixture
def models(monkeypatch):
    """Weak references to the models that torch.compile builds, from a reset, without gradients."""
    from lanewise import _runtime

    made = []

    def record(*arguments):
        model = _runtime.Model(*arguments)
        made.append(weakref.ref(model))
        return model

    monkeypatch.setattr("lanewise._dynamo.build.Model", record)
    torch.compiler.reset()
    with torch.no_grad():
        yield made


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a slower test, which runs only with CHECK=full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and os.environ.get("CHECK") != "full":
        pytest.skip("runs with CHECK=full")
