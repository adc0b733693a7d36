"""Stands in for transformers' cache, causal mask and attention while a decoder is traced.

Each leaves one operator, which becomes the library's `cache_write` or `cache_attention`.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor, fx, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from lanewise._aten import Translator, Unsupported, Value
from lanewise._aten.nodes import TORCH_TYPES, is_arithmetic
from lanewise._compat import attention_set_to
from lanewise._graph import DType

_NAME = "lanewise"
_TRACED_CONTEXT = 16  # the `context` option replaces it at load
# What a model may tell its attention function without changing what ours must compute.
_HARMLESS = {"position_ids", "use_cache", "sliding_window", "is_causal", "logits_to_keep"}


class OwnAttention(Exception):
    """The model's attention is more than `cache_attention` computes."""


@torch.library.custom_op("lanewise::cache_write", mutates_args=())
def _write(rows: Tensor, positions: Tensor, sources: Tensor, slots: int) -> Tensor:
    raise NotImplementedError("this operator is only traced")


@_write.register_fake
def _(rows: Tensor, positions: Tensor, sources: Tensor, slots: int) -> Tensor:
    return rows.new_empty(*rows.shape[:2], slots, rows.shape[3])


@torch.library.custom_op("lanewise::causal_mask", mutates_args=())
def _causal_mask(real: Tensor, positions: Tensor, window: int) -> Tensor:
    raise NotImplementedError("this operator is only traced")


@_causal_mask.register_fake
def _(real: Tensor, positions: Tensor, window: int) -> Tensor:
    return real.new_empty(real.shape[0], 1, positions.shape[0], real.shape[1])


@torch.library.custom_op("lanewise::cache_attention", mutates_args=())
def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    raise NotImplementedError("this operator is only traced")


@_attend.register_fake
def _(q: Tensor, keys: Tensor, values: Tensor, *rest: object) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], values.shape[3])


_WRITE = torch.ops.lanewise.cache_write.default
_MASK = torch.ops.lanewise.causal_mask.default
_ATTEND = torch.ops.lanewise.cache_attention.default
OPERATORS = (_WRITE, _MASK, _ATTEND)


class _Stateless(transformers.Cache):
    """Also the cache of cross-attention, whose keys and values get a graph of their own."""

    def __init__(self) -> None:
        super().__init__(layers=[])

    def __bool__(self) -> bool:
        return True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


class TracedCache(_Stateless):
    def __init__(self, positions: Tensor, sources: Tensor, slots: int) -> None:
        super().__init__()
        self.positions, self._sources, self._slots = positions, sources, slots
        self.written: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if keys.dim() != 4 or values.dim() != 4:
            raise OwnAttention
        self.written += [
            _write(x, self.positions, self._sources, self._slots) for x in (keys, values)
        ]
        return self.written[-2], self.written[-1]

    def get_seq_length(self, layer_idx: object = 0) -> Tensor:
        return self.positions[0]

    def get_mask_sizes(self, query_length: int, layer_idx: object = 0) -> tuple[int, int]:
        return self._slots, 0


class CarriedCache(_Stateless):
    """For a model whose attention is its own: keys and values go into the graph and come out."""

    def __init__(self, earlier: list[Tensor]) -> None:
        super().__init__()
        self._earlier = earlier
        self.joined: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for new in (keys, values):
            parts = self._earlier[len(self.joined) : len(self.joined) + 1]
            self.joined.append(torch.cat([*parts, new], dim=2))
        return self.joined[-2], self.joined[-1]

    def get_seq_length(self, layer_idx: object = 0) -> int:
        return self._earlier[0].shape[2] if self._earlier else 0

    def get_mask_sizes(self, query_length: int, layer_idx: object = 0) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0


class _NeverUpdated:
    def get(self, *_: object) -> bool:
        return False

    def __setitem__(self, layer: object, updated: bool) -> None:
        pass


def with_cross_attention(cache: transformers.Cache) -> transformers.Cache:
    both = transformers.EncoderDecoderCache(cache, _Stateless())
    both.is_updated = _NeverUpdated()
    return both


class Recorder:
    """What one trace has seen."""

    cache: TracedCache

    def __init__(self) -> None:
        self.rules: list[tuple[Callable[..., Tensor], int]] = []  # of each mask, with its window


_recorder: ContextVar[Recorder] = ContextVar("recorder")


def _mask(*, q_offset: object, **arguments: Any) -> Tensor | None:
    if not isinstance(q_offset, Tensor):  # no cache is involved
        return sdpa_mask(q_offset=q_offset, **arguments)  # type: ignore[no-any-return]
    if (real := arguments["attention_mask"]) is None:
        raise OwnAttention
    recorder, window = _recorder.get(), arguments.get("local_size") or 0
    recorder.rules.append((arguments["mask_function"], window))
    return _causal_mask(real, recorder.cache.positions, window)  # type: ignore[no-any-return]


def _attention(
    module: nn.Module,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    if any(v is not None and v is not False and name not in _HARMLESS for name, v in rest.items()):
        raise OwnAttention
    if not any(keys is written for written in _recorder.get().cache.written):
        if softcap or s_aux is not None:
            raise OwnAttention
        return sdpa_attention_forward(  # type: ignore[no-any-return]
            module, q, keys, values, attention_mask, 0.0, scaling, None, position_bias
        )
    if attention_mask is None:
        raise OwnAttention
    scale = q.shape[3] ** -0.5 if scaling is None else scaling
    return _attend(q, keys, values, attention_mask, position_bias, s_aux, scale, softcap or 0), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _mask)


@contextlib.contextmanager
def replaced(model: nn.Module) -> Iterator[Recorder]:
    """Has the model call the functions above. It raises OwnAttention if they do not suit it."""
    recorder = Recorder()
    token = _recorder.set(recorder)
    try:
        with attention_set_to(_NAME, (getattr(part, "config", None) for part in model.modules())):
            yield recorder
    finally:
        _recorder.reset(token)
    if not all(_is_causal(rule, window) for rule, window in recorder.rules):
        raise OwnAttention


def _is_causal(rule: Callable[..., Tensor], window: int) -> bool:
    """Tells a sliding window from chunks, say, which transformers gives the same size."""
    keys = torch.arange(2 * window + 8)[None]
    queries = torch.tensor([0, 1, window // 2, window, window + 1, 2 * window + 3])[:, None]
    expected = (keys <= queries) & (keys > queries - window if window else True)
    first = torch.zeros(1, 1, dtype=torch.long)
    try:
        return torch.equal(rule(first, first, queries, keys), expected)
    except Exception:  # it depends on tensors of the trace
        return False


def check_uses(graph: fx.Graph) -> None:
    """Only attention may read a cache or a causal mask, since neither exists as a tensor."""
    attentions = graph.find_nodes(op="call_function", target=_ATTEND)
    for node in attentions:
        if [getattr(source, "target", None) for source in node.args[1:4]] != [
            _WRITE,
            _WRITE,
            _MASK,
        ]:
            raise OwnAttention
    for target in (_WRITE, _MASK):
        for node in graph.find_nodes(op="call_function", target=target):
            if not all(user.target is _ATTEND or is_arithmetic(user) for user in node.users):
                raise OwnAttention
    if not attentions:
        raise OwnAttention


def has_window(graph: fx.Graph) -> bool:
    return any(node.args[2] for node in graph.find_nodes(op="call_function", target=_MASK))


def translate(t: Translator, node: fx.Node) -> object:
    """For one of OPERATORS."""
    if node.target is _MASK:
        return t.operand(node.args)
    return (_emit_write if node.target is _WRITE else _emit_attention)(t, *t.operand(node.args))


def _by_position(t: Translator, x: Value) -> Value:
    return t.permute(x, (0, 2, 1, 3))


def _emit_write(t: Translator, rows: Value, positions: Value, sources: Value, _: object) -> Value:
    _, heads, _, width = rows.shape
    if not (isinstance(heads, int) and isinstance(width, int)):
        raise Unsupported("the shape of a key depends on the inputs")
    shape = [1, heads, _TRACED_CONTEXT, width]
    zeros = t.constant(torch.zeros(shape, dtype=TORCH_TYPES[rows.dtype]))
    state = t.state(t.name, zeros)
    content = t.node("cache_write", state, _by_position(t, rows), positions, sources)
    t.update_state(state, content)
    return content


def _emit_attention(
    t: Translator,
    q: Value,
    keys: Value,
    values: Value,
    rule: Any,
    bias: Value | None,
    sinks: Value | None,
    scale: float,
    softcap: float,
) -> Value:
    real, positions, window = rule
    mask = t.reshape(t.cast(real, DType.BOOL), [real.shape[0], 1, 1, real.shape[1]])
    if bias is not None:
        mask = t.node("where", mask, bias, t.tensor(-torch.inf, bias.dtype))
    inputs = _by_position(t, q), keys, values, positions, mask, sinks and t.cast(sinks, DType.F32)
    return t.node("cache_attention", *inputs, scale=scale, window=window, softcap=softcap)
