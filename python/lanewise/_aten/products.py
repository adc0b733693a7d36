"""Matrix products, attention and distances."""

import math
from collections.abc import Sequence

import numpy as np
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lanewise._aten.operands import apply, finish, product, scaled, widened
from lanewise._aten.reductions import reduce, vector_norm
from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Operand, Translator
from lanewise._aten.views import interleave, transpose
from lanewise._graph import Dim, DType, Value

_SWAP_HEADS_AND_SEQUENCE = (0, 2, 1, 3)
# Of torch.cdist.
_FEW_ROWS = 25
_ALWAYS_BY_PRODUCT = 1


@translates("aten.linear")
def _linear(t: Translator, x: Value, weight: Value, bias: Value | None) -> Value:
    weight = weight if weight.rank == 2 else t.reshape(weight, [1, *weight.shape])
    if bias is None or bias.shape == weight.shape[:1]:
        return t.reshape(t.node("linear", x, weight, bias), t.shape)
    return apply(t, "add", t.reshape(t.node("linear", x, weight), t.shape), bias)


@translates("aten.bilinear")
def _bilinear(t: Translator, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    outputs, left, right = weight.shape
    partial = t.node("linear", b, t.reshape(weight, [outputs * left, right]))
    matrices = t.reshape(partial, [*b.shape[:-1], outputs, left])
    result = _matmul(t, matrices, t.reshape(a, [*a.shape, 1]))
    return result if bias is None else apply(t, "add", result, bias)


def _product(t: Translator, a: Value, b: Value, dtype: DType) -> Value:
    a = a if a.rank > 1 else t.reshape(a, [1, *a.shape])
    b = b if b.rank > 1 else t.reshape(b, [*b.shape, 1])
    return t.reshape(t.node("matmul", t.cast(a, dtype), t.cast(b, dtype)), t.shape)


@translates(
    "aten.matmul", "aten.mm", "aten.bmm", "aten.mv", "aten.dot", "aten.vdot", "aten._int_mm"
)
def _matmul(t: Translator, a: Value, b: Value) -> Value:
    return _product(t, a, b, t.dtype)


@translates("aten.addmm", "aten.baddbmm", "aten.addmv")
def _add_product(
    t: Translator, x: Value, a: Value, b: Value, beta: Operand, alpha: Operand
) -> Value:
    # A product may fit fp16 only once it is scaled.
    result = _product(t, a, b, DType.F32 if alpha != 1 and t.dtype == DType.F16 else t.dtype)
    if alpha != 1 or beta not in (0, 1):
        result, x = widened(t, result), widened(t, x)
    result = scaled(t, result, alpha)
    # With beta zero, even NaN in the addend is ignored.
    return t.cast(result if beta == 0 else apply(t, "add", result, scaled(t, x, beta)), t.dtype)


def _as_heads(t: Translator, x: Value, batch: Sequence[Dim], stretch: bool = True) -> Value:
    """As [batch, heads, rows, columns]. Without `stretch`, a batch of one may stay so."""
    inner = (1, 1, 1, *x.shape)[-3:]
    if not stretch and product(x.shape[:-3]) == 1:
        return t.reshape(x, [1, *inner])
    return t.reshape(t.broadcast(x, [*batch, *inner]), [product(batch), *inner])


@translates("aten.scaled_dot_product_attention")
def _attention(
    t: Translator,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: Operand | None,
    grouped: bool,
) -> Value:
    if dropout != 0:
        raise Unsupported("dropout is random", "pass dropout_p=0, or call model.eval()")
    if scale is None and isinstance(q.shape[-1], int):
        scale = max(q.shape[-1], 1) ** -0.5
    if not isinstance(scale, int | float):
        factor = t.unary("rsqrt", widened(t, q.shape[-1])) if scale is None else widened(t, scale)
        q, scale = t.binary("mul", q, factor), 1
    batch, heads = t.shape[:-3], (1, *t.shape)[-3]
    q, k, v = (_as_heads(t, x, batch) for x in (q, k, v))
    q = t.broadcast(q, [q.shape[0], heads, *q.shape[2:]])
    if k.shape[1] != v.shape[1]:
        k, v = (interleave(t, x, 1, heads // x.shape[1]) for x in (k, v))
    if mask is not None and (mask.rank > 4 or len(batch) > 1):
        mask = _as_heads(t, mask, batch, stretch=False)
    inputs = [t.permute(x, _SWAP_HEADS_AND_SEQUENCE) for x in (q, k, v)]
    result = t.node("attention", *inputs, mask, scale=scale, causal=causal)
    return t.reshape(t.permute(result, _SWAP_HEADS_AND_SEQUENCE), t.shape)


@translates("aten._scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    t: Translator,
    q: Value,
    k: Value,
    v: Value,
    dropout: float,
    causal: bool,
    mask: Value | None,
    scale: Operand | None,
) -> list[Value | None]:
    return [_attention(t, q, k, v, mask, dropout, causal, scale, grouped=True), None]


@translates("aten._euclidean_dist")
def _distances_by_product(t: Translator, a: Value, b: Value) -> Value:
    a, b = widened(t, a), widened(t, b)
    rows, columns = (reduce(t, "sum", t.binary("mul", x, x), -1) for x in (a, b))
    products = apply(t, "mul", t.node("matmul", a, transpose(t, b, -1, -2)), -2)
    squares = t.binary("add", t.binary("add", products, rows), transpose(t, columns, -1, -2))
    return finish(t, t.unary("sqrt", t.unary("clamp", squares, alpha=0, beta=math.inf)))


@translates("aten._cdist_forward", "aten.cdist")
def _cdist(t: Translator, a: Value, b: Value, order: float, mode: int | None) -> Value:
    # Where eager uses a product. Elsewhere it is exact for rows that are nearly equal.
    is_large = any(statically_known_true(x.shape[-2] > _FEW_ROWS) for x in t.examples[:2])
    if order == 2 and (mode == _ALWAYS_BY_PRODUCT or (not mode and is_large)):
        return _distances_by_product(t, a, b)
    rows = t.reshape(widened(t, a), [*a.shape[:-1], 1, a.shape[-1]])
    columns = t.reshape(widened(t, b), [*b.shape[:-2], 1, *b.shape[-2:]])
    return finish(t, vector_norm(t, t.binary("sub", rows, columns), order, -1))


@translates("aten._pdist_forward")
def _pdist(t: Translator, x: Value, order: float) -> Value:
    a, b = (t.node("index", x, t.array(i), axis=0) for i in np.triu_indices(int(x.shape[0]), 1))
    return finish(t, vector_norm(t, t.binary("sub", a, b), order, -1))
