"""The conditions on input shapes in pickles of format 1, whose graphs hold none themselves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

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
