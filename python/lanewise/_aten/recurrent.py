"""Recurrent layers, unrolled over a sequence of fixed length."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Translator
from lanewise._aten.views import cut, join, transpose
from lanewise._graph import Value


class _Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None
    hidden_bias: Value | None
    projection: Value | None


# From what the input and the hidden state bring to the gates, and the state, to the next state.
_Cell: TypeAlias = Callable[[Translator, Value, Value, Sequence[Value]], list[Value]]


def _gates(t: Translator, x: Value, count: int) -> list[Value]:
    width = x.shape[-1] // count
    return [t.slice(x, x.rank - 1, index * width, width) for index in range(count)]


def _tanh_cell(t: Translator, x: Value, hidden: Value, state: Sequence[Value]) -> list[Value]:
    return [t.unary("tanh", t.binary("add", x, hidden))]


def _relu_cell(t: Translator, x: Value, hidden: Value, state: Sequence[Value]) -> list[Value]:
    return [t.unary("clamp", t.binary("add", x, hidden), alpha=0, beta=float("inf"))]


def _lstm_cell(t: Translator, x: Value, hidden: Value, state: Sequence[Value]) -> list[Value]:
    admit, forget, candidate, emit = _gates(t, t.binary("add", x, hidden), 4)
    kept = t.binary("mul", t.unary("sigmoid", forget), state[1])
    added = t.binary("mul", t.unary("sigmoid", admit), t.unary("tanh", candidate))
    cell = t.binary("add", kept, added)
    return [t.binary("mul", t.unary("sigmoid", emit), t.unary("tanh", cell)), cell]


def _gru_cell(t: Translator, x: Value, hidden: Value, state: Sequence[Value]) -> list[Value]:
    new, old = _gates(t, x, 3), _gates(t, hidden, 3)
    reset, update = (t.unary("sigmoid", t.binary("add", new[i], old[i])) for i in (0, 1))
    candidate = t.unary("tanh", t.binary("add", new[2], t.binary("mul", reset, old[2])))
    kept = t.binary("mul", t.binary("sub", state[0], candidate), update)
    return [t.binary("add", kept, candidate)]


def _sweep(
    t: Translator, cell: _Cell, x: Value, state: list[Value], weights: _Weights, backwards: bool
) -> tuple[Value, list[Value]]:
    """One direction of one layer over [time, batch, features]."""
    inputs = t.node("linear", x, weights.input, weights.input_bias)
    order = -1 if backwards else 1
    outputs = []
    for time in range(int(x.shape[0]))[::order]:
        hidden = t.node("linear", state[0], weights.hidden, weights.hidden_bias)
        state = cell(t, cut(t, inputs, 0, time, 1), hidden, state)
        if weights.projection is not None:
            state[0] = t.node("linear", state[0], weights.projection)
        outputs.append(state[0])
    return join(t, outputs[::order], 0), state


def _weights(parameters: Sequence[Value], biased: bool) -> _Weights:
    biases = parameters[2:4] if biased else (None, None)
    projection = parameters[-1] if len(parameters) % 2 else None
    return _Weights(parameters[0], parameters[1], biases[0], biases[1], projection)


def _recurrent(
    cell: _Cell,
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
    x = transpose(t, x, 0, 1) if batch_first else x
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            weights = _weights(parameters[index * each : (index + 1) * each], biased)
            state = [cut(t, part, 0, index, 1) for part in initial]
            output, state = _sweep(t, cell, x, state, weights, backwards=index % directions == 1)
            outputs.append(output)
            finals.append(state)
        x = join(t, outputs, 2)
    x = transpose(t, x, 0, 1) if batch_first else x
    return [x, *(join(t, parts, 0) for parts in zip(*finals, strict=True))]


translates("aten.lstm.input")(functools.partial(_recurrent, _lstm_cell))
translates("aten.gru.input")(functools.partial(_recurrent, _gru_cell))
translates("aten.rnn_tanh.input")(functools.partial(_recurrent, _tanh_cell))
translates("aten.rnn_relu.input")(functools.partial(_recurrent, _relu_cell))
