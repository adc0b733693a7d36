"""The operators of ExecuTorch's language model exporters. Tensors are [batch, position, head, D].

A start position is a size, or a tensor of rank 0 if it was read from data.
"""

import math

from lanewise._aten.registry import Unsupported, translates
from lanewise._aten.translator import Operand, Translator
from lanewise._graph import Dim, DType, Value


def _positions(t: Translator, start: Operand, count: Dim) -> Value:
    return t.binary("add", t.node("iota", size=count), t.tensor(start, DType.I64))


def _written(t: Translator, cache: Value, rows: Value, start: Operand) -> Value:
    content = t.node("index_put", cache, rows, _positions(t, start, rows.shape[1]), axis=1)
    t.mutate(cache, content)
    return content


def _filled_mask(t: Translator, start: Operand, queries: Dim, keys: Dim, causal: bool) -> Value:
    """Hides the slots past the last query, or past each query if causal."""
    last = t.reshape(_positions(t, start, queries), [queries, 1])
    if not causal:
        last = t.slice(last, 0, queries - 1, 1)
    return t.binary("le", t.node("iota", size=keys), last)


@translates("llama.update_cache", data_ints=True)
def _update_cache(t: Translator, rows: Value, cache: Value, start: Operand) -> list[None]:
    _written(t, cache, rows, start)
    return [None]  # the operator's result is an uninitialized placeholder


@translates("llama.update_cache_with_indices", data_ints=True)
def _update_cache_with_indices(
    t: Translator, rows: Value, cache: Value, _start: Operand, indices: Value
) -> list[None]:
    batches = t.reshape(t.node("iota", size=rows.shape[0]), [rows.shape[0], 1])
    t.mutate(cache, t.node("index_put", cache, rows, batches, indices, axis=0))
    return [None]


@translates("llama.custom_sdpa", data_ints=True)
def _custom_sdpa(
    t: Translator,
    q: Value,
    k: Value,
    v: Value,
    start: Operand,
    mask: Value | None,
    _dropout: float,  # ExecuTorch's kernel ignores it too
    causal: bool,
    scale: float | None,
) -> Value:
    if mask is not None and causal:
        raise Unsupported("it has both a mask and is_causal", "pass only one of them")
    if mask is None:
        mask = _filled_mask(t, start, q.shape[1], k.shape[1], causal)
    if scale is None:
        scale = 1 / math.sqrt(int(q.shape[3]))
    return t.node("attention", q, k, v, mask, scale=scale)


@translates("llama.sdpa_with_kv_cache", data_ints=True)
def _sdpa_with_kv_cache(
    t: Translator,
    q: Value,
    k: Value,
    v: Value,
    key_cache: Value,
    value_cache: Value,
    start: Operand,
    _length: Operand,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Value:
    keys, values = _written(t, key_cache, k, start), _written(t, value_cache, v, start)
    return _custom_sdpa(t, q, keys, values, start, mask, dropout, causal, scale)
