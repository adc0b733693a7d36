"""ExecuTorch's backend test suite, from its wheel, judged strictly.

The suite's own runner passes a test that delegates nothing, allows an error of 0.1, and skips what
fails to lower. Here a test must be one delegate call with no host operator, and match eager
closely. By default a seeded few run; CHECK=full runs them all.
"""

import functools
import importlib
import itertools
import pkgutil
import random
import types
import unittest

import pytest
import torch
from executorch.backends.test.suite import operators
from executorch.backends.test.suite.models import test_torchvision
from torch.utils import _pytree as pytree

from helpers import export, lower
from recording import FULL

QUICK_FILES = 2


class Collector:
    """Stands in for the suite's runner, and keeps what a test asks it to run."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self):
        self.cases = []

    def lower_and_run_model(self, model, inputs, dynamic_shapes=None, **_):
        self.cases.append((model.eval(), tuple(inputs), dynamic_shapes))


def suite_tests(module):
    """Each test of a suite file, by name, with its parameters filled in."""
    tests = {}
    for name, function in vars(module).items():
        if not name.startswith("test_") or not callable(function):
            continue
        axes = dict(m.args for m in getattr(function, "pytestmark", []) if m.name == "parametrize")
        for values in itertools.product(*axes.values()):
            parameters = dict(zip(axes, values, strict=True))
            label = name + "-dynamic" * parameters.get("use_dynamic_shapes", False)
            tests[label] = functools.partial(function, **parameters)
    return tests


def cases_of(test):
    torch.manual_seed(0)
    collector = Collector()
    try:
        test(collector)
    except unittest.SkipTest:
        return []
    return collector.cases


class Together(torch.nn.Module):
    """Several cases as one program, since lowering one costs far more than running it."""

    def __init__(self, models):
        super().__init__()
        self.models = torch.nn.ModuleList(models)

    def forward(self, *inputs):
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)  # some work in place
        return [model(*own) for model, own in zip(self.models, copies, strict=True)]


def assert_whole_and_right(model, exported, inputs):
    lowered = lower(exported, "executorch")
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*inputs))
    for ours, eager in zip(lowered(*inputs), expected, strict=True):
        typical = eager.double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num().item()
        rtol, atol = (1e-5, 5e-5 * typical) if eager.is_floating_point() else (0, 0)
        torch.testing.assert_close(ours, eager, rtol=rtol, atol=atol, equal_nan=True)


def eager_accepts(case):
    """A few of the suite's cases are invalid in PyTorch itself."""
    model, inputs, _ = case
    try:
        with torch.no_grad():
            Together([model])(inputs)
    except (RuntimeError, ValueError, IndexError):
        return False
    return True


def check_together(cases):
    models, inputs, _ = zip(*filter(eager_accepts, cases), strict=True)
    # The runtime's Python binding takes only dense tensors, and export wants them distinct.
    inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.contiguous().clone(), inputs)
    together = Together(models)
    assert_whole_and_right(together, export(together, inputs), inputs)


@functools.cache
def operator_tests(file):
    return suite_tests(importlib.import_module(f"{operators.__name__}.{file}"))


@functools.cache
def passes_as_a_whole(file):
    tests = operator_tests(file).values()
    try:
        check_together([case for test in tests for case in cases_of(test)])
    except Exception:  # each test then runs alone, to show which
        return False
    return True


FILES = [module.name for module in pkgutil.iter_modules(operators.__path__)]
OPERATOR_TESTS = [
    (file, name)
    for file in (FILES if FULL else random.Random(0).sample(FILES, QUICK_FILES))
    for name in operator_tests(file)
]
MODEL_TESTS = suite_tests(test_torchvision)


@pytest.mark.parametrize(("file", "name"), OPERATOR_TESTS, ids=[name for _, name in OPERATOR_TESTS])
def test_operator(file, name):
    cases = cases_of(operator_tests(file)[name])
    if not any(map(eager_accepts, cases)):
        pytest.skip("the suite skips it, or eager rejects it")
    if not passes_as_a_whole(file):
        check_together(cases)


@pytest.mark.parametrize("name", MODEL_TESTS if FULL else ["test_squeezenet1_1-dynamic"])
def test_model(name):
    ((model, inputs, dynamic_shapes),) = cases_of(MODEL_TESTS[name])
    try:
        exported = export(model, inputs, dynamic_shapes)
    except torch._dynamo.exc.UserError:
        pytest.skip("torch.export refuses the suite's dynamic shapes")
    assert_whole_and_right(model, exported, inputs)
