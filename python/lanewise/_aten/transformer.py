"""The fused operators behind nn.MultiheadAttention and nn.TransformerEncoderLayer."""

import math

from lanewise._aten.operands import apply, choose, filled, widened
from lanewise._aten.reductions import reduce
from lanewise._aten.registry import translates
from lanewise._aten.translator import Translator
from lanewise._graph import DType, Value

_SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)
_KEY_PADDING = 1  # a mask type


def _visible(t: Translator, mask: Value | None, mask_type: int | None) -> Value | None:
    """These operators hide a key wherever the mask is not zero, even if it is a float."""
    if mask is None:
        return None
    if mask_type == _KEY_PADDING and mask.rank == 2:
        mask = t.reshape(mask, [mask.shape[0], 1, 1, mask.shape[1]])
    return t.unary("not", t.cast(mask, DType.BOOL))


def _project(
    t: Translator, inputs: list[Value], width: int, heads: int, weight: Value, bias: Value
) -> list[Value]:
    """Queries, keys and values, as [batch, position, head, D]."""
    if len({x.id for x in inputs}) == 1:
        joined = t.node("linear", inputs[0], weight, bias)
        parts = [t.slice(joined, 2, index * width, width) for index in range(3)]
    else:
        parts = [
            t.node("linear", x, *(t.slice(w, 0, index * width, width) for w in (weight, bias)))
            for index, x in enumerate(inputs)
        ]
    return [t.reshape(part, [*part.shape[:2], heads, width // heads]) for part in parts]


def _attend(t: Translator, q: Value, k: Value, v: Value, visible: Value | None) -> Value:
    scale = int(q.shape[3]) ** -0.5
    heads = t.node("attention", q, k, v, visible, scale=scale, empty_is_nan=True)
    return t.reshape(heads, [*q.shape[:2], q.shape[2] * q.shape[3]])


def _weights(t: Translator, q: Value, k: Value, visible: Value | None) -> Value:
    """As [batch, head, query, key]."""
    scores = t.node("matmul", t.permute(q, _SWAP_HEADS_AND_SEQUENCE), t.permute(k, (0, 2, 3, 1)))
    scores = apply(t, "mul", scores, int(q.shape[3]) ** -0.5)
    if visible is not None:
        scores = choose(t, visible, scores, -math.inf, scores.dtype)
    return t.node("softmax", scores)


@translates("aten._native_multi_head_attention")
def _multi_head_attention(
    t: Translator,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> list[Value]:
    q, k, v = _project(t, [query, key, value], width, heads, qkv_weight, qkv_bias)
    visible = _visible(t, mask, mask_type)
    result = t.node("linear", _attend(t, q, k, v, visible), out_weight, out_bias)
    if t.results[1].dim() == 1:  # torch's stand-in for no weights
        return [result, filled(t, 0, t.dtype, [0])]
    weights = _weights(t, q, k, visible)
    if average:
        mean = t.cast(reduce(t, "mean", widened(t, weights), 1), t.dtype)
        weights = t.reshape(mean, [weights.shape[0], *weights.shape[2:]])
    return [result, weights]


@translates("aten._transformer_encoder_layer_fwd")
def _encoder_layer(
    t: Translator,
    x: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    gelu: bool,
    norm_first: bool,
    epsilon: float,
    norm_weight_1: Value,
    norm_bias_1: Value,
    norm_weight_2: Value,
    norm_bias_2: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    mask: Value | None,
    mask_type: int | None,
) -> Value:
    def attention(x: Value) -> Value:
        q, k, v = _project(t, [x, x, x], width, heads, qkv_weight, qkv_bias)
        attended = _attend(t, q, k, v, _visible(t, mask, mask_type))
        return t.node("linear", attended, out_weight, out_bias)

    def feed_forward(x: Value) -> Value:
        up = t.node("linear", x, up_weight, up_bias)
        up = t.unary("gelu", up) if gelu else t.unary("clamp", up, alpha=0, beta=math.inf)
        return t.node("linear", up, down_weight, down_bias)

    for block, vectors in (
        (attention, (norm_weight_1, norm_bias_1)),
        (feed_forward, (norm_weight_2, norm_bias_2)),
    ):
        if norm_first:
            x = t.binary("add", x, block(t.node("norm", x, *vectors, fn="layer", epsilon=epsilon)))
        else:
            x = t.node("norm", t.binary("add", x, block(x)), *vectors, fn="layer", epsilon=epsilon)
    return x
