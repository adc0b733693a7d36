"""LSTM, GRU and RNN layers, at any length."""

import contextlib
import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, _patches

import lanewise
from helpers import ROUTES, check, export, lower, require_simd
from lanewise._graph import DType, Graph
from lanewise._runtime import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*(_flat_weights|projections)")
LAYERS = {
    "lstm": lambda: nn.LSTM(7, 45, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(7, 70, 2, bias=False, batch_first=True, proj_size=33),
    "gru": lambda: nn.GRU(7, 34, 2, batch_first=True, bidirectional=True),
    "tanh": lambda: nn.RNN(7, 1, bias=False),
    "relu": lambda: nn.RNN(7, 20, nonlinearity="relu", bidirectional=True),
}


@contextlib.contextmanager
def any_length(name):
    """Torch's switch leaves the operator's cache as it is, so it would act on the wrong tests."""
    cache = getattr(torch.ops.aten, name).input._dispatch_cache
    cache.clear()
    try:
        with getattr(_patches, f"register_{name}_while_loop_decomposition")():
            yield
    finally:
        cache.clear()


def initial_state(layer, batch, dtype=torch.float32):
    count = layer.num_layers * (1 + layer.bidirectional)
    h = torch.randn(count, batch, layer.proj_size or layer.hidden_size, dtype=dtype)
    c = torch.randn(count, batch, layer.hidden_size, dtype=dtype)
    return (h, c) if isinstance(layer, nn.LSTM) else h


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_within_a_few_roundings_of_float64(name, dtype):
    layer = LAYERS[name]().to(dtype)
    x = torch.randn(3, 3, 7, dtype=dtype)
    inputs = (x, initial_state(layer, 3, dtype))
    wide = torch.utils._pytree.tree_map(torch.Tensor.double, inputs)
    expected = torch.utils._pytree.tree_leaves(copy.deepcopy(layer).double()(*wide))
    exported, error = export(layer, inputs), 8 * torch.finfo(dtype).eps
    for engines in ("simd,fallback", "fallback"):
        lowered = lower(exported, engines=engines)
        is_vector = engines != "fallback" and dtype != torch.float64
        lowered.assert_ran("recurrent", "simd" if is_vector else "fallback")
        assert sum(node.op == "linear" for node in lowered.nodes) == layer.num_layers
        actual = [result.double() for result in lowered(*inputs)]
        torch.testing.assert_close(actual, expected, rtol=error, atol=error)


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_an_exported_length_varies(kind, route):
    layer = kind(4, 6, batch_first=True, bidirectional=kind is nn.GRU)
    export(layer, (torch.randn(2, 6, 4),))  # which fills that cache
    with any_length(kind.__name__.lower()):
        exported = export(layer, (torch.randn(2, 6, 4),), [{1: Dim("steps", min=1, max=40)}])
    lowered = lower(exported, route)
    assert (lowered.delegate_calls, lowered.host_operators) == (1, [])
    lowered.assert_ran("recurrent", "simd")
    for x in (torch.randn(2, length, 4) for length in (6, 1, 40)):
        torch.testing.assert_close(lowered(x), torch.utils._pytree.tree_leaves(layer(x)))


@pytest.mark.parametrize("name", ["lstm", "projected", "gru", "relu"])
def test_torch_compile_takes_every_length_in_one_graph(name):
    torch.compiler.reset()
    layer = LAYERS[name]().eval()
    compiled = torch.compile(layer, backend="lanewise", dynamic=True, fullgraph=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Lanewise")
        for length in (6, 9, 30):
            x = torch.randn((3, length, 7) if layer.batch_first else (length, 3, 7))
            with torch.compiler.set_stance("fail_on_recompile" if length > 6 else "default"):
                torch.testing.assert_close(compiled(x), layer(x))
    assert "recurrent" in repr(lanewise.explain(compiled))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_the_formulas(fn, reverse, x, weight, h, c, bias, projection, lengths):
    directions, _, width = h.shape
    h, c, y = h.astype(float), c.astype(float), np.zeros((*x.shape[:2], directions * width))
    for d in range(directions):
        w, b = np.split(weight, directions)[d], np.split(bias, directions)[d]
        for t in range(len(x))[:: -1 if reverse != d else 1]:
            given, a, live = np.split(x[t], directions, 1)[d], h[d] @ w.T + b, t < lengths
            if fn == "lstm":
                i, f, g, o = np.split(given + a, 4, 1)
                cell = sigmoid(f) * c[d] + sigmoid(i) * np.tanh(g)
                new = sigmoid(o) * np.tanh(cell) @ np.split(projection, directions)[d].T
                c[d, live] = cell[live]
            else:
                r, z, _ = np.split(sigmoid(given + a), 3, 1)
                n = r * a[:, 2 * width :]
                if fn == "gru_reset_first":
                    n = (r * h[d]) @ w[2 * width :].T + b[2 * width :]
                new = (1 - z) * np.tanh(given[:, 2 * width :] + n) + z * h[d]
            h[d, live] = y[t, live, d * width : (d + 1) * width] = new[live]
    return [y, h, c][: 2 + (fn == "lstm")]


# These sizes are cut into groups of rows and slices of columns, of which the last is short.
@pytest.mark.parametrize(
    ("directions", "batch", "units"), [(1, 1, 330), (2, 35, 70), (1, 9, 150), (2, 2, 3)]
)
@pytest.mark.parametrize("fn", ["lstm", "gru", "gru_reset_first"])
def test_the_op_follows_its_formulas_whatever_the_threads(fn, directions, batch, units):
    require_simd()
    random, is_lstm, reverse = np.random.default_rng(units), fn == "lstm", units % 3 == 0
    width, columns = units - is_lstm, directions * (3 + is_lstm) * units

    def normal(*shape, scale=1.0):
        return (random.normal(size=shape) * scale).astype(np.float32)

    x, bias = normal(4, batch, columns), normal(columns)
    h, c = normal(directions, batch, width), normal(directions, batch, units)
    weight = normal(columns, width, scale=width**-0.5)
    projection = normal(directions * width, units, scale=units**-0.5)
    lengths = np.resize([3, 0, 4, 1, 9], batch)
    expected = by_the_formulas(fn, reverse, x, weight, h, c, bias, projection, lengths)

    def run(constant, **options):
        g = Graph()
        varying = [x] if constant else [x, weight, projection]
        given = [g.input("", DType.F32, array.shape) for array in varying]
        source, matrix, last = [*given, g.array(weight), g.array(projection)][:3]
        cell, last = (g.array(c), last) if is_lstm else (None, None)
        operands = source, matrix, g.array(h), cell, g.array(bias), last, g.array(lengths)
        for result in g.nodes("recurrent", len(expected), *operands, fn=fn, reverse=reverse):
            g.output(result)
        model = Model(g, options)
        assert {n.engine for n in model.nodes()} == {"view", options.get("engines", "simd")}
        results = model(*varying)
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=5e-6, rtol=0)
        return results

    run(True, engines="fallback")
    alone = run(True, threads=1)
    for constant, threads in ((True, 2), (True, 3), (False, 2)):
        np.testing.assert_equal(run(constant, threads=threads), alone)


def test_nan_and_infinity_stay_in_their_sequence():
    x = torch.randn(3, 4, 7)
    x[0, 1, 2], x[1, 2, 0] = torch.nan, torch.inf
    check(LAYERS["gru"](), (x,)).assert_ran("recurrent", "simd")
