"""Stacks of recurrent layers, for every front end. This needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from lanewise._graph import Graph, Value


class Weights(NamedTuple):
    """Of one direction of one layer, with the gates in the order of base/recurrent.h."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


def _joined(graph: Graph, parts: Sequence[Value | None]) -> Value | None:
    if parts[0] is None or len(parts) == 1:
        return parts[0]
    return graph.node("concat", *parts, axis=0)


def stack(
    graph: Graph,
    fn: str,
    x: Value,
    initial: Sequence[Value],
    weights: Sequence[Sequence[Weights]],
    lengths: Value | None = None,
) -> list[Value]:
    """Gives the last layer's output for `x`, which is [time, batch, features], and the states.

    `initial` is h, and c for an LSTM, each [layers * directions, batch, width]. `weights` go by
    layer and then by direction.
    """
    finals = []
    for index, layer in enumerate(weights):
        count = len(layer)
        given, hidden, bias, hidden_bias, projection = (
            _joined(graph, parts) for parts in zip(*layer, strict=True)
        )
        h, c, *_ = (*(graph.slice(state, 0, index * count, count) for state in initial), None)
        operands = graph.node("linear", x, given, bias), hidden, h, c, hidden_bias, projection
        x, *states = graph.nodes("recurrent", 1 + len(initial), *operands, lengths, fn=fn)
        finals.append(states)
    return [x, *filter(None, (_joined(graph, parts) for parts in zip(*finals, strict=True)))]
