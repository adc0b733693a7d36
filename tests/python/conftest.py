import os

import pytest
import torch

pytest.register_assert_rewrite("helpers")

from helpers import ROUTES  # noqa: E402


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[*ROUTES[:2], pytest.param("edge", marks=pytest.mark.full)])
def route(request):
    return request.param


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a slower test, which runs only with CHECK=full")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and os.environ.get("CHECK") != "full":
        pytest.skip("runs with CHECK=full")
