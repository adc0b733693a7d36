"""Norms, products, embeddings and recurrent layers."""

import math

from lanewise import _recurrent
from lanewise._graph import Value
from lanewise.paddle._call import BadOperator, Call, dims_of, translates
from lanewise.paddle._elementwise import scaled
from lanewise.paddle._images import is_channels_first


@translates("batch_norm")
def _batch_norm(call: Call) -> Value:
    if not call.flag("is_test", False) and not call.flag("use_global_stats", False):
        raise call.refuse("is_test", "must be true; save the model after calling eval()")
    inputs = [*map(call.value, range(3)), *map(call.optional, (3, 4))]
    epsilon, first = call.real("epsilon", 1e-5), is_channels_first(call)
    return call.graph.node("batch_norm", *inputs, epsilon=epsilon, channels_first=first)


@translates("layer_norm")
def _layer_norm(call: Call) -> Value:
    x = call.value(0)
    axis = call.axis("begin_norm_axis", call.integer("begin_norm_axis", 1), x.rank)
    vectors = [v and call.graph.reshape(v, x.shape[axis:]) for v in map(call.optional, (1, 2))]
    epsilon = call.real("epsilon", 1e-5)
    return call.graph.node("norm", x, *vectors, fn="layer", axis=axis, epsilon=epsilon)


@translates("group_norm", "instance_norm")
def _group_norm(call: Call) -> Value:
    x = call.value(0)
    if x.rank < 2:
        raise BadOperator(f"its input is {x}, but must have channels")
    return call.graph.node(
        "group_norm",
        x,
        *map(call.optional, (1, 2)),
        groups=call.integer("groups") if call.operator.kind == "group_norm" else x.shape[1],
        epsilon=call.real("epsilon", 1e-5),
        channels_first=is_channels_first(call),
    )


@translates("matmul", "bmm")
def _matmul(call: Call) -> Value:
    g, x, y = call.graph, call.value(0), call.value(1)
    if not (x.rank and y.rank):
        raise BadOperator(f"its inputs are {x} and {y}, but each must have an axis")

    def matrix(operand: Value, names: str, as_vector: list[int]) -> Value:
        if operand.rank == 1:
            return g.reshape(operand, as_vector)
        last = operand.rank - 1
        swapped = [*range(last - 1), last, last - 1]
        return g.permute(operand, swapped) if call.flag(names, False) else operand

    depth = int(x.shape[-1] if x.rank == 1 else y.shape[0])
    a = matrix(x, "transpose_x|trans_x|transpose_X", [1, depth])
    b = matrix(y, "transpose_y|trans_y|transpose_Y", [depth, 1])
    product = scaled(call, g.node("matmul", a, b), call.real("alpha", 1))
    *batch, rows, columns = product.shape
    return g.reshape(product, [*batch, *[rows][: x.rank - 1], *[columns][: y.rank - 1]])


@translates("linear_v2")
def _linear(call: Call) -> Value:
    g, weight = call.graph, call.value(1)
    weight = weight if call.flag("transpose_weight", False) else g.permute(weight, [1, 0])
    return g.binary("add", g.node("linear", call.value(0), weight), call.value(2))


@translates("mul")
def _flattened_product(call: Call) -> Value:
    g, matrices, outer = call.graph, [], []
    for position, name in enumerate(("x_num_col_dims", "y_num_col_dims")):
        dims = dims_of(call.value(position))
        cut = call.axis(name, call.integer(name, 1), len(dims))
        shape = [math.prod(dims[:cut]), math.prod(dims[cut:])]
        matrices.append(g.reshape(call.value(position), shape))
        outer += dims[cut:] if position else dims[:cut]
    return g.reshape(g.node("matmul", *matrices), outer)


@translates("embedding")
def _embedding(call: Call) -> Value:
    g, ids, table = call.graph, call.value(0), call.value(1)
    rows = g.node("index", table, ids, axis=0)
    if (padding := call.integer("padding_idx", -1)) < 0:
        return rows
    is_padding = g.binary("eq", g.reshape(ids, [*ids.shape, 1]), g.tensor(padding, ids.dtype))
    return g.node("where", is_padding, g.tensor(0, rows.dtype), rows)


@translates("rnn")
def _recurrent_layers(call: Call) -> tuple[Value, None, list[Value]]:
    functions = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}
    fn = functions[call.choice("mode", "LSTM", functions)]
    if call.real("dropout_prob", 0) and not call.flag("is_test", False):
        raise call.refuse("is_test", "must be true; save the model after calling eval()")
    initial, given = ([call.as_value(part) for part in call.operand_list(i)] for i in (1, 2))
    directions, layers = 1 + call.flag("is_bidirec", False), call.integer("num_layers", 1)
    count = layers * directions
    if len(given) != 4 * count or len(initial) != 1 + (fn == "lstm"):
        raise call.refuse("num_layers", f"must suit {len(given)} weights and {len(initial)} states")
    # All the matrices come first, and then all the biases.
    each = [
        _recurrent.Weights(*given[2 * i : 2 * i + 2], *given[2 * (count + i) :][:2])
        for i in range(count)
    ]
    weights = [each[i : i + directions] for i in range(0, count, directions)]
    y, *states = _recurrent.stack(call.graph, fn, call.value(0), initial, weights, call.optional(3))
    return y, None, states


@translates("dropout")
def _dropout(call: Call) -> Value:
    if not call.flag("is_test", False):
        raise call.refuse("is_test", "must be true; save the model after calling eval()")
    modes = ("downgrade_in_infer", "upscale_in_train")
    if call.choice("mode|dropout_implementation", modes[0], modes) == "upscale_in_train":
        return call.value(0)
    return scaled(call, call.value(0), 1 - call.real("p|dropout_prob", 0.5, 2))


@translates("softmax", "log_softmax")
def _softmax(call: Call) -> Value:
    x = call.value(0)
    axis = call.axis("axis", call.integer("axis", -1), x.rank)
    return call.graph.node("softmax", x, axis=axis, log=call.operator.kind == "log_softmax")
