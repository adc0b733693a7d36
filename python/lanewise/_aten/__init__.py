"""Translates ATen operators into Lanewise's ops, for every front end that starts from PyTorch.

Each module here is imported, so that it can register translations with `translates`.
"""

import importlib
import pkgutil

from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Dim, DType, Number, Size, Value

__all__ = [
    "DType",
    "Dim",
    "Number",
    "Operand",
    "Size",
    "Translator",
    "Unsupported",
    "Value",
    "translates",
]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
