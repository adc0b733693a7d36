"""Only lanewise._compat may name private parts of PyTorch, torchao, ExecuTorch or transformers."""

import ast
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from lanewise import _compat
from lanewise._executorch import plugin

COMPAT = Path(_compat.__file__)
MODULES = {p: ast.parse(p.read_text()) for p in COMPAT.parent.rglob("*.py") if p != COMPAT}
HOSTS = ("torch", "torchao", "executorch", "transformers")
PYTHONS_OWN = {"_getframe", "_at_fork_reinit"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(trees):
    """The functions, and the attributes of self, that the package defines."""
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


OURS = set(defined_names(MODULES.values())) | PYTHONS_OWN


def private_uses(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for path in (prefix + alias.name for alias in node.names):
                    if path.split(".")[0] in HOSTS and any(map(is_private, path.split("."))):
                        yield path
            case ast.Attribute(owner, name) if is_private(name):
                is_operator = ast.unparse(owner) in ("_aten", "torch.ops.aten")
                if not is_operator and (name not in OURS or ast.unparse(owner).startswith(HOSTS)):
                    yield name
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                if is_private(name) and name not in OURS:
                    yield name


def test_no_other_module_uses_a_private_name():
    found = {str(path): list(private_uses(tree)) for path, tree in MODULES.items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "def f():\n from executorch.exir._serialize import x",
        "torch._C.x",
        "tensor._version",
        "getattr(op, '_schema', None)",
    ],
)
def test_each_kind_of_use_is_noticed(source):
    assert list(private_uses(ast.parse(source)))


def test_only_the_hooks_override_private_parts_of_transformers():
    """An override is a name of ours to the test above. One that overrides nothing is never run."""
    from transformers import WhisperForConditionalGeneration as Model

    theirs = set(filter(is_private, [*dir(Model), *vars(torch.nn.Module())]))
    assert set(filter(is_private, vars(_compat.GenerateHooks))) <= theirs
    trees = [tree for path, tree in MODULES.items() if path.parent.name == "_pretrained"]
    assert trees and not theirs.intersection(defined_names(trees))


def test_every_lazy_name_exists():
    assert all(getattr(_compat, name) is not None for name in _compat.LAZY)
    assert _compat.compile_wrapper_code().co_freevars.count(_compat.WRAPPER_CONTEXT) == 1


def test_the_bounds_are_those_that_pip_sees():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    assert f"torch=={_compat.TORCH_SERIES}.*" in set(extras["torch"]) & set(extras["executorch"])
    assert f"executorch=={plugin.SERIES}.*" in extras["executorch"]


def test_another_version_warns_and_a_missing_name_is_explained(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.150.0")
    advice = r"2\.150\.0 is installed: pip install 'torch=="
    with pytest.warns(UserWarning, match=advice):
        lazily = runpy.run_path(str(COMPAT))["__getattr__"]
    monkeypatch.delattr("torch._dynamo.graph_break")
    with pytest.raises(ImportError, match=f"graph_break.*{advice}"):
        lazily("graph_break")
    monkeypatch.delattr("torch._guards.detect_fake_mode")
    with pytest.warns(UserWarning), pytest.raises(ImportError, match=f"detect_fake_mode.*{advice}"):
        runpy.run_path(str(COMPAT))


def test_each_route_loads_only_what_it_needs():
    script = (
        "import sys, lanewise; assert 'torch' not in sys.modules;"
        "lanewise.compile; assert 'torch._dynamo' not in sys.modules;"
        "import lanewise._dynamo; assert 'executorch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=COMPAT.parents[1])
