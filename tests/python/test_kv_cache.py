"""The cache's ops and options, on graphs built directly, against float64."""

import math
import resource
import sys

import numpy as np
import pytest

from helpers import require_simd
from lanewise import Error
from lanewise._graph import FROM_NUMPY, DType, Graph
from lanewise._library import call
from lanewise._runtime import Model

TYPES = ["model", "fp16", "int8"]
WAYS = [{}, {"isa": "avx2"}, {"engines": "fallback"}]


def stored(rows, kv_cache):
    """What a cache of that type gives back."""
    if kv_cache != "int8":
        return rows.astype(np.float16 if kv_cache == "fp16" else rows.dtype).astype(np.float64)
    blocks = np.split(rows.astype(np.float32), range(32, rows.shape[-1], 32), -1)
    scales = [np.abs(block).max(-1, keepdims=True) / np.float32(127) for block in blocks]
    rounded = [np.rint(block / scale) * scale for block, scale in zip(blocks, scales, strict=True)]
    return np.concatenate(rounded, -1).astype(np.float64)


class Layer:
    """One cached attention, which keeps every key and value beside the model to check it."""

    def __init__(
        self,
        heads=(6, 2),
        widths=(64, 64),
        declared=16,
        longest=512,
        mask=None,
        sinks=None,
        dtype=np.float32,
        attributes=None,
        **options,
    ):
        self.heads, self.widths, self.dtype, self.sinks = heads, widths, dtype, sinks
        self.attributes = {"scale": 1 / math.sqrt(widths[0]), **(attributes or {})}
        self.kv_cache = options.get("kv_cache", "model")
        self.random = np.random.default_rng(0)
        self.history = [np.zeros((0, 0, heads[1], width)) for width in widths]
        g = self.graph = Graph()
        kind = FROM_NUMPY[np.dtype(dtype)]
        batch, length = g.symbol(1, 8), g.symbol(0, longest)
        q = g.input("q", kind, [batch, length, heads[0], widths[0]])
        rows = [g.input("rows", kind, [batch, length, heads[1], width]) for width in widths]
        positions = g.input("positions", DType.I64, [length])
        sources = g.input("sources", DType.I64, [batch])
        caches = []
        for name, new, width in zip("kv", rows, widths, strict=True):
            state = g.state(name, g.array(np.zeros((1, heads[1], declared, width), dtype)))
            caches.append(g.node("cache_write", state, new, positions, sources))
            g.update_state(state, caches[-1])
        self.mask = mask
        if mask is not None:
            mask = g.input("mask", FROM_NUMPY[mask.dtype], [*mask.shape[:3], g.symbol(1)])
        sinks = None if sinks is None else g.array(sinks)
        g.output(g.node("cache_attention", q, *caches, positions, mask, sinks, **self.attributes))
        self.model = Model(g, options)

    @property
    def node(self):
        return next(node for node in self.model.nodes() if node.op == "cache_attention")

    def inputs(self, start, count, batch=1, sources=None):
        shapes = zip((0, 1, 1), (0, 0, 1), strict=True)
        drawn = [
            self.random.standard_normal((batch, count, self.heads[h], self.widths[w]))
            for h, w in shapes
        ]
        return [
            *(x.astype(self.dtype) for x in drawn),
            np.arange(start, start + count),
            np.arange(batch) if sources is None else np.array(sources),
            *([] if self.mask is None else [self.mask]),
        ]

    def expected(self, q, positions):
        k, v = (np.repeat(x, self.heads[0] // self.heads[1], 2) for x in self.history)
        scores = np.einsum("bqhd,bkhd->bhqk", q.astype(np.float64), k)
        scores *= self.attributes["scale"]
        if cap := self.attributes.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        distance = positions[:, None] - np.arange(k.shape[1])
        seen = (distance >= 0) & (distance < self.attributes.get("window", math.inf))
        if self.mask is not None:
            mask = self.mask[..., : k.shape[1]]
            if self.attributes.get("relative"):
                mask = self.mask[:, :, 0, -1 - distance.clip(0)]
            if mask.dtype == bool:
                seen = seen & mask
            else:
                scores = scores + mask
        weights = np.exp(np.where(seen, scores, -np.inf))
        total = weights.sum(-1, keepdims=True)
        if self.sinks is not None:
            total += np.exp(self.sinks.astype(np.float64))[:, None, None]
        return np.einsum("bhqk,bkhd->bqhd", weights / np.maximum(total, 1e-300), np.nan_to_num(v))

    def check(self, start, count, batch=1, sources=None, inputs=None):
        inputs = inputs or self.inputs(start, count, batch, sources)
        (actual,) = self.model(*inputs)
        for i, (past, new) in enumerate(zip(self.history, inputs[1:3], strict=True)):
            past = [past[inputs[4], :start]] if start else []
            self.history[i] = np.concatenate([*past, stored(new, self.kv_cache)], 1)
        tolerance = 1e-5 if self.dtype == np.float32 else 2e-3
        np.testing.assert_allclose(actual, self.expected(inputs[0], inputs[3]), 0, tolerance)
        return actual

    def feed(self, *counts, batch=1):
        starts = np.cumsum([0, *counts])
        return [self.check(start, count, batch) for start, count in zip(starts, counts)]  # noqa: B905


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("kv_cache", TYPES)
@pytest.mark.parametrize(
    ("heads", "widths"),
    [((6, 2), (64, 64)), ((2, 2), (5, 37)), ((7, 1), (80, 96)), ((4, 2), (128, 16))],
)
def test_prompts_and_single_tokens_match_float64(heads, widths, kv_cache, way):
    layer = Layer(heads, widths, context=300, kv_cache=kv_cache, **way)
    layer.feed(1, 70, 1, 2, 0, 130, 1, 3, batch=2)
    name = {"model": "float32", "fp16": "float16", "int8": "int8"}[kv_cache]
    assert f"the cache is {name}, for 300 tokens" in layer.node.reason


@pytest.mark.parametrize(("kv_cache", "name"), [("fp16", "f16"), ("int8", "int8")])
def test_vector_kernels_read_and_write_the_smaller_types(kv_cache, name):
    require_simd()
    kernels = [node.kernel for node in Layer(longest=1, kv_cache=kv_cache).model.nodes()]
    assert sum(kernel.startswith(f"cache_rows.{name}.") for kernel in kernels) == 2
    assert sum(kernel.startswith(f"attention.f32.kv_{name}.split_k.") for kernel in kernels) == 1


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_infinity_counts_at_a_key_whose_weight_underflows_but_not_at_a_hidden_one(way):
    mask = np.array([0, 0, np.finfo(np.float32).min], np.float32).reshape(1, 1, 1, 3)
    layer = Layer((1, 1), (1, 2), mask=mask, **way)
    q, k, v, *rest = layer.inputs(0, 3)
    q[:], k.flat, v.flat = 1, [0, -1e4, 0], [1, 2, np.inf, 3, 4, np.inf]
    (actual,) = layer.model(q, k, v, *rest)
    np.testing.assert_array_equal(actual[0, :, 0], [[1, 2], [np.nan, 2], [np.nan, 2]])


def test_long_parts_of_a_cache_are_cut_at_whole_blocks():
    layer = Layer((16, 16), (4, 4), context=700, kv_cache="fp16")
    layer.feed(170, 170, 170, 1, 1, 1, 126, 1, 1)


@pytest.mark.parametrize("kv_cache", TYPES)
def test_a_16_bit_model(kv_cache):
    Layer(dtype=np.float16, context=99, kv_cache=kv_cache).feed(40, 1, 1)


@pytest.mark.parametrize("kv_cache", TYPES)
def test_the_thread_count_changes_no_bit(kv_cache):
    layers = (Layer((3, 1), context=999, kv_cache=kv_cache, threads=n) for n in (1, 3))
    one, three = (layer.feed(330, 1, 2) for layer in layers)
    assert all(map(np.array_equal, one, three))


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("kv_cache", ["model", "int8"])
def test_a_window_is_a_ring_even_for_prompts_longer_than_it(kv_cache, way):
    attributes = {"window": 100}
    layer = Layer((2, 1), (8, 8), context=9999, attributes=attributes, kv_cache=kv_cache, **way)
    assert "for 9999 tokens in a ring of 640" in layer.node.reason
    layer.feed(512, 127, 1, 1, 2, 40, 512, 100, 1)
    layer.check(1296 - 512, 3)
    with pytest.raises(Error, match=r"cannot go back to position 700.*dropped"):
        layer.check(700, 1)
    layer.feed(5, 1)


def test_a_window_of_unbounded_prompts_keeps_the_whole_context():
    layer = Layer((1, 1), (4, 4), longest=2**20, context=900, attributes={"window": 7})
    assert "ring" not in layer.node.reason
    layer.feed(800, 1)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("window", [{}, {"window": 30}], ids=str)
def test_padding_never_leaks(window, way):
    mask = np.ones((3, 1, 1, 128), bool)
    mask[0, ..., :9] = mask[1, ..., 50:53] = False
    layer = Layer(context=100, mask=mask, attributes=window, kv_cache="fp16", **way)
    inputs = layer.inputs(0, 70, 3)
    for rows in inputs[1:3]:
        rows[~mask[:, 0, 0, :70]] = np.nan
    assert not layer.check(0, 70, inputs=inputs)[0, :9].any()
    layer.check(70, 1, 3)
    layer.mask = mask[..., :71]
    with pytest.raises(Error, match="position 71 is outside the mask, which has 71 keys"):
        layer.check(71, 1, 3)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("relative", [False, True])
def test_a_bias_a_softcap_and_sinks(relative, way):
    bias = np.random.default_rng(1).standard_normal((1, 6, 1, 91), np.float32)
    sinks = np.array([0, 3, -2, 9, -np.inf, 200], np.float32)
    attributes = {"relative": relative, "softcap": 1.5}
    Layer(context=91, mask=bias, sinks=sinks, attributes=attributes, **way).feed(1, 66, 1, 22, 1)


@pytest.mark.parametrize("kv_cache", TYPES)
@pytest.mark.parametrize("window", [{}, {"window": 20}], ids=str)
def test_beams_fan_out_and_change_places(window, kv_cache):
    layer = Layer((2, 2), (40, 8), context=2000, attributes=window, kv_cache=kv_cache)
    layer.feed(400, 300)
    for step, sources in enumerate(
        [[0, 0, 0, 0], [0, 1, 2, 3], [1, 2, 3, 0], [3, 3, 0, 1], [1, 0]]
    ):
        layer.check(700 + step, 1, len(sources), sources)
    with pytest.raises(Error, match="source 2 is outside the batch of 2"):
        layer.check(705, 1, 2, [0, 2])


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([15, 16], "position 16 is outside the context of 16 tokens"),
        ([-1], "position -1 is outside"),
        ([2**63 - 1, 0], "is outside"),
        ([3, 5], "5 follows 3"),
        ([11], "starts at position 11, but the cache holds only 10 tokens"),
    ],
)
def test_bad_positions_are_refused_and_change_nothing(positions, message):
    layer = Layer()
    layer.feed(10)
    inputs = layer.inputs(0, len(positions))
    inputs[3] = np.array(positions)
    with pytest.raises(Error, match=message):
        layer.model(*inputs)
    layer.check(10, 6)
    layer.check(4, 1)


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_fp16_refuses_a_value_past_its_range(way):
    layer = Layer(kv_cache="fp16", **way)
    inputs = layer.inputs(0, 3)
    inputs[2][0, 1, 1, 63] = -65520
    with pytest.raises(Error, match=r"-65520 is too large for a cache of fp16.*kv_cache=model"):
        layer.model(*inputs)
    layer.feed(3, 1)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("value", [1e30, 1e-30, 0, np.inf, np.nan])
def test_int8_keeps_any_magnitude_and_never_hides_what_is_not_finite(value, way):
    layer = Layer(kv_cache="int8", **way)
    inputs = layer.inputs(0, 1)
    inputs[2][..., :32] = value
    actual = layer.model(*inputs)[0]
    np.testing.assert_allclose(actual[..., :32], value if np.isfinite(value) else np.nan, 1e-6)
    assert np.isfinite(actual[..., 32:]).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_touched_only_as_the_cache_fills():
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    before = resident()
    layer = Layer(context=2**18)  # 256 MiB for each sequence
    layer.feed(50, 1)
    layer.feed(9, 1, batch=2)
    assert resident() - before < 48 << 20


def test_a_cache_that_something_else_reads_stays_as_declared_and_says_why():
    layer = Layer()
    g = layer.graph
    g.name = "peek"
    g.output(g.node("unary", g._describe(6), fn="abs"))
    layer.model = Model(g, {"kv_cache": "int8", "context": 99})
    assert "the cache is as declared: it is also read by unary 'peek'" in layer.node.reason
    with pytest.raises(Error, match="outside the context of 16"):
        layer.model(*layer.inputs(0, 17))
    with pytest.raises(Error, match="holds 1 sequences, not 2"):
        layer.model(*layer.inputs(0, 1, 2))


@pytest.mark.parametrize("options", [{"kv_cache": "int4"}, {"context": -1}, {"context": 2**31 - 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(Error, match=next(iter(options))):
        Layer(**options)


def by_position(kv_cache, initial=0, writes="replace"):
    """A cache laid out as [B, C, G, D], with a mask that is an input."""
    g = Graph()
    length = g.symbol(1, 30)
    q, k, v = (g.input("x", DType.F32, [1, length, heads, 40]) for heads in (4, 2, 2))
    positions, mask = (
        g.input("positions", DType.I64, [length]),
        g.input("m", DType.BOOL, [length, 30]),
    )
    caches = []
    for name, rows in (("k", k), ("v", v)):
        state = g.state(name, g.array(np.full((1, 30, 2, 40), initial, np.float32)))
        g.name = "put"
        caches.append(g.node("index_put", state, rows, positions, axis=1, fn=writes))
        g.update_state(state, caches[-1])
    g.output(g.node("attention", q, *caches, mask, scale=1 / math.sqrt(40)))
    return Model(g, {"kv_cache": kv_cache})


@pytest.mark.parametrize("kv_cache", TYPES)
def test_any_state_that_is_written_by_position_takes_the_type(kv_cache):
    model = by_position(kv_cache)
    layer = Layer((4, 2), (40, 40), kv_cache=kv_cache)
    layer.model = lambda q, k, v, at, _: model(q, k, v, at, np.arange(30) <= at[:, None])
    layer.feed(20, 1, 2)


@pytest.mark.parametrize(
    ("changes", "why"),
    [({"initial": 1}, "it does not start as zeros"), ({"writes": "sum"}, "by position")],
)
def test_other_states_say_why_they_keep_their_type(changes, why):
    (node,) = (node for node in by_position("fp16", **changes).nodes() if node.op == "attention")
    assert "the cache is as declared: " in node.reason and why in node.reason


def test_models_share_a_cache_that_grows():
    first, second = (
        Layer(context=600, kv_cache="int8"),
        Layer(longest=1, context=600, kv_cache="int8"),
    )
    call("lw_model_share_state", second.model.handle, first.model.handle)
    second.history = first.history
    first.feed(300)
    second.check(300, 1, 3, [0, 0, 0])
    first.check(301, 2, 2, [1, 0])
