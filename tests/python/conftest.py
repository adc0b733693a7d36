import pytest
import torch

pytest.register_assert_rewrite("helpers")

from helpers import ROUTES  # noqa: E402


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param
