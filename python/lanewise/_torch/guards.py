"""The conditions on input shapes that torch.export assumed, beyond each size's range."""

import math
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from lanewise._library import Error


@dataclass(frozen=True)
class Guard:
    text: str  # in terms of the module's parameters
    code: str  # a Python expression of `inputs`, the graph's inputs

    def check(self, inputs: Sequence[Any]) -> None:
        try:
            holds = eval(self.code, {**SYMPY_INTERP, "inf": math.inf, "inputs": inputs})
        except ZeroDivisionError:
            holds = False
        if not holds:
            shapes = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in inputs]
            raise Error(
                f"the program was exported on the condition that {self.text}, "
                f"which is false for the input shapes {shapes}"
            )


def guards_of(exported: ExportedProgram, fixed: Collection[int]) -> list[Guard]:
    """`fixed` has the positions of the flattened arguments that are not inputs of the graph."""
    # Unlike the shape environment, this text survives torch.export.save and later tracing.
    conditions = dict.fromkeys(exported._guards_code)
    if not conditions or not exported.example_inputs:
        return []
    arguments = [found for index, found in enumerate(_arguments(exported)) if index not in fixed]
    guards = []
    for condition in conditions:
        text = code = condition
        for index, (name, pattern) in enumerate(arguments):
            text = name.join(re.split(pattern, text))
            code = re.sub(pattern, f"inputs[{index}]", code)
        if re.search(r"\b[LG]\[", code):
            warnings.warn(f"Lanewise cannot check the export's condition {text}", stacklevel=2)
        else:
            guards.append(Guard(text, code))
    return guards


def _arguments(exported: ExportedProgram) -> Iterator[tuple[str, str]]:
    """Each flattened argument's name, and a pattern for the ways that torch spells it."""
    args, kwargs = exported.example_inputs
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"args_{i}" for i in range(len(args))]
    values = dict(zip(names, args, strict=False)) | kwargs
    for index, (path, _) in enumerate(pytree.tree_leaves_with_path(values)):
        name, rest = pytree.keystr(path[:1])[2:-2], pytree.keystr(path[1:])
        spellings = [f"L['flat_args'][{index}]", f"L['{name}']{rest}"]
        if variadic := re.fullmatch(r"(.+)_(\d+)", name):
            spellings.append(f"L['{variadic[1]}'][{variadic[2]}]{rest}")
        if name in kwargs and "kwargs" not in values:
            spellings.append(f"L['kwargs']['{name}']{rest}")
        yield name + rest, "|".join(map(re.escape, spellings))
