"""Lanewise: neural network inference on the CPU."""

import importlib
from typing import TYPE_CHECKING

from lanewise._library import Error

if TYPE_CHECKING:
    from lanewise._compile import compile
    from lanewise._explain import explain
    from lanewise._pretrained import from_pretrained
    from lanewise._profile import profile

__all__ = ["Error", "compile", "explain", "from_pretrained", "profile"]


def __getattr__(name: str) -> object:
    # Importing the package must not import torch, which some front ends do without.
    if name in ("compile", "explain", "profile"):
        return getattr(importlib.import_module(f"lanewise._{name}"), name)
    if name == "from_pretrained":
        return importlib.import_module("lanewise._pretrained").from_pretrained
    if name in ("executorch", "fp6", "onnxruntime", "paddle"):
        return importlib.import_module(f"lanewise.{name}")
    raise AttributeError(f"module 'lanewise' has no attribute {name!r}")
