"""Recurrent layers."""

import functools
from collections.abc import Sequence

from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Translator
from lanewise._aten.views import transpose
from lanewise._graph import Value
from lanewise._recurrent import Weights, stack

CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}  # by ATen's name
RECURRENT = {f"aten.{name}.input" for name in CELLS}


def _weights(parameters: Sequence[Value], biased: bool) -> Weights:
    biases = parameters[2:4] if biased else (None, None)
    projection = parameters[-1] if len(parameters) % 2 else None
    return Weights(parameters[0], parameters[1], biases[0], biases[1], projection)


def _recurrent(
    fn: str,
    t: Translator,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if training and dropout and layers > 1:
        raise Unsupported("dropout is random while training", "call model.eval() before exporting")
    initial = [initial] if isinstance(initial, Value) else initial
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    flat = [_weights(parameters[i : i + each], biased) for i in range(0, len(parameters), each)]
    weights = [flat[i : i + directions] for i in range(0, len(flat), directions)]
    x, *states = stack(t, fn, transpose(t, x, 0, 1) if batch_first else x, initial, weights)
    return [transpose(t, x, 0, 1) if batch_first else x, *states]


@translates("lanewise.recurrent")
def _of_any_length(
    t: Translator,
    name: str,
    x: Value,
    initial: Sequence[Value],
    parameters: Sequence[Value],
    biased: bool,
    layers: int,
    bidirectional: bool,
) -> list[Value]:
    arguments = initial, parameters, biased, layers, 0, False, bidirectional, False
    return _recurrent(CELLS[name], t, x, *arguments)


for _name, _fn in CELLS.items():
    translates(f"aten.{_name}.input")(functools.partial(_recurrent, _fn))
