"""The table of translations agrees with torch's schemas and with the docs."""

import inspect

import torch

from docs import operators
from lanewise._aten import registry
from lanewise._aten.decompose import _decomposition
from lanewise._aten.translator import _STORAGE

# The Core ATen operators that docs/operators.md leaves to the host, besides gradients.
LEFT = {"rand", "randn", "randperm", "resize_"}
# The translator itself turns these into sizes and scalars.
NUMBERS = ("sym_", "_local_scalar_dense")


def overload(name):
    namespace, operator, variant = (*name.split("."), "default")[:3]
    return getattr(getattr(getattr(torch.ops, namespace), operator), variant)


def test_the_docs_are_current():
    assert operators.PAGE.read_text() == operators.current_page(), "run make operators-doc"


def test_each_translation_takes_its_operators_arguments():
    for name, translation in registry.TRANSLATIONS.items():
        if name.startswith(("aten.", "prims.")):
            formals = [f for f in overload(name)._schema.arguments if f.name not in _STORAGE]
            inspect.signature(translation.function).bind("translator", *formals)


def test_core_aten_is_covered():
    names = [n.replace("::", ".") for n in torch._C._dispatch_get_all_op_names() if "aten::" in n]
    core = [name for name in names if torch.Tag.core in overload(name).tags]
    missing = {
        name.split(".")[1]
        for name in core
        if not registry.find(name) and not _decomposition(overload(name))
    }
    assert len(core) > 150
    assert {n for n in missing if "backward" not in n and not n.startswith(NUMBERS)} <= LEFT
