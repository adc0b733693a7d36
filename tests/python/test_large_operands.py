"""The kernels of ops that move, index, rank and reduce, at sizes that reach each of their paths."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import lanewise
from helpers import Fn, check, export, lower

ENGINES = ("simd,fallback", "fallback")
EXACT = {"rtol": 0, "atol": 0}


def whole(*shape, dtype=torch.float32, limit=9):
    return torch.randint(-limit, limit, shape).to(dtype)


def bags(table, indices, offsets, weights):
    bag = partial(F.embedding_bag, indices, table, offsets)
    return [
        *(bag(mode=mode, padding_idx=p) for mode in ("sum", "mean", "max") for p in (None, -2)),
        bag(mode="mean", include_last_offset=True),
        bag(mode="sum", per_sample_weights=weights),
    ]


@pytest.mark.parametrize("engines", ENGINES)
@pytest.mark.parametrize(
    ("width", "dtype"), [(3, torch.int32), (64, torch.int64), (245, torch.int64)]
)
def test_embedding_bag(width, dtype, engines):
    def call(count, *offsets):
        indices = torch.randint(7, (count,), dtype=dtype)
        return (
            torch.randn(7, width),
            indices,
            torch.tensor(offsets, dtype=dtype),
            torch.randn(count),
        )

    calls = call(40, 0, 3, 3, 30, 40), call(40, 0, 0, 5, 6, 38)
    ran = check(bags, *calls, engines=engines)
    ran.assert_ran("embedding_bag", engines.split(",")[0])
    table, indices, offsets, weights = calls[0]
    with pytest.raises(lanewise.Error, match="index 7 is out of range"):
        ran(table, indices.index_fill(0, torch.tensor(35), 7), offsets, weights)
    for bad in ([0, 9, 3, 30, 40], [0, 3, 3, 30, 41], [1, 3, 3, 30, 40]):
        with pytest.raises(lanewise.Error, match="offsets must start at 0 and ascend"):
            ran(table, indices, torch.tensor(bad, dtype=dtype), weights)


def test_embedding_bag_and_cdist_in_executorch():
    def forward(table, indices):
        return torch.cdist(F.embedding_bag(indices, table), table, p=1)

    ran = check(forward, (torch.randn(7, 5), torch.randint(7, (4, 3))), route="executorch")
    ran.assert_ran("embedding_bag", "simd")


@pytest.mark.parametrize("width", [1, 4, 37, 3000])
def test_distances_are_not_stored(width):
    def distances(a, b):
        return [torch.cdist(a + p, b, p) for p in (1.0, 3.0)], torch.cdist(a, b, torch.inf)

    inputs = torch.randn(2, 5, width), torch.randn(70, width)
    ran = check(distances, inputs, engines="simd,fallback", rtol=1e-5, atol=1e-5)
    assert all(node.fused for node in ran.nodes if node.op.startswith("reduce"))


@pytest.mark.parametrize(
    "shape", [(1, 300, 70), (7, 129, 33), (270, 5, 67), (50, 131, 2), (3, 0, 4)]
)
def test_float64_products(shape):
    def products(x, weight, bias):
        return F.linear(x, weight, bias), x @ weight.T.contiguous(), x.mT @ x, weight @ x.mT

    m, k, n = shape
    inputs = [torch.randn(size, dtype=torch.float64) for size in ((2, m, k), (n, k), (n,))]
    check(products, inputs, rtol=1e-12, atol=1e-12).assert_ran("linear", "simd", "f64")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
)
def test_long_rows_are_reduced_in_pieces(dtype):
    def reductions(x):
        numbers = [] if dtype == torch.bool else [x.argmax(1), x.argmin(1)]
        floats = [x.mean(1), x.var(1), x.logsumexp(1)] if dtype.is_floating_point else []
        return [x.sum(1), x.amax(1), x.amin(1), x.any(1), x.all(1), x.sum(0), *numbers, *floats]

    x = whole(5, 70001)
    x[1, 40000] = x[1, 69000] = 50
    x[2] = x[2].abs() + 1
    if dtype.is_floating_point:
        x[3, 35000] = x[3, 68000] = torch.nan
        x[4, :40000] = -torch.inf
    check(reductions, (x.to(dtype),), engines="simd,fallback").assert_ran("reduce", "simd")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int16])
@pytest.mark.parametrize("threads", [1, 3])
def test_writes_are_shared_among_threads(dtype, threads):
    def updates(x, values, rows, spread):
        wide = rows[:, None].expand_as(values)
        reductions = [("sum", True), ("amax", False), ("amin", True), ("sum", False)]
        return [
            x.index_add(0, rows, values),
            x.index_put((rows - 50, rows * 3), values[:, 0], accumulate=True),
            x.index_reduce(0, rows, values, "amax"),
            x.gather(0, spread),
            x.T[:, rows.int()],
            *(
                x.scatter_reduce(0, index, values, how, include_self=keep)
                for index in (wide, spread)
                for how, keep in reductions
            ),
        ]

    x, values = whole(50, 200, dtype=dtype), whole(300, 200, dtype=dtype)
    rows, spread = torch.randint(50, (300,)), torch.randint(50, (300, 200))
    ran = check(updates, (x, values, rows, spread), threads=threads, **EXACT)
    spread[-1, -1] = 50
    with pytest.raises(lanewise.Error, match="index 50 is out of range"):
        ran(x, values, rows, spread)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("width", [2, 64, 200])
def test_more_rows_are_written_than_a_thread_lists_at_once(width, threads):
    def updates(x, values, rows):
        return x.index_put((rows,), values, accumulate=True)

    x, values, rows = whole(90, width), whole(2500, width), torch.randint(-90, 90, (2500,))
    ran = check(updates, (x, values, rows), threads=threads, **EXACT)
    rows[1777] = -91
    with pytest.raises(lanewise.Error, match="index -91 is out of range"):
        ran(x, values, rows)


def test_places_down_the_columns_of_a_large_table():
    def visits(x, rows):
        return x.gather(0, rows), x.scatter_add(0, rows, rows)

    x, rows = whole(3000, 401, dtype=torch.int64), torch.randint(3000, (5, 401))
    ran = check(visits, (x, rows), **EXACT)
    rows[2, 300] = 2**62
    with pytest.raises(lanewise.Error, match=f"index {2**62} is out of range"):
        ran(x, rows)


@pytest.mark.parametrize("threads", [2, 3, 5])
@pytest.mark.parametrize("shape", [(1021, 150), (707, 64), (9001, 4), (131, 130)])
def test_threads_transpose_stretches_of_pixels(shape, threads):
    check(lambda x: x.T.contiguous(), (torch.randn(shape),), threads=threads, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [2, 3, 4, 8])
def test_short_rows_are_reduced(width, dtype):
    def reductions(x):
        return x.sum(1), x.prod(1), x.amax(1), x.amin(1), x.square().sum(1), x[:, 1:].sum(1)

    x = whole(601, width, dtype=dtype, limit=2)
    x[5, 1], x[600, 0], x[300, -1] = torch.nan, torch.inf, -torch.inf
    check(reductions, (x,), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
def test_long_sorts_and_scans(dtype):
    def ranks(x):
        return [
            *(
                x.sort(dim=d, descending=down, stable=True)
                for d in (0, 1)
                for down in (False, True)
            ),
            *(x.topk(k).values for k in (1, 32, 33, 300)),
            *(scan(d) for scan in (x.cummax, x.cummin) for d in (0, 1)),
        ]

    x = torch.randn(12, 700).mul(300).round()
    if dtype.is_floating_point:
        x[::2, 5:600:99] = torch.tensor(
            [0.0, -0.0, torch.nan, torch.inf, 0.0, -torch.inf, -torch.nan]
        )
    check(ranks, (x.to(dtype),), **EXACT)


@pytest.mark.parametrize("shapes", [((2, 3, 701, 37), (3, 37, 1)), ((5, 901, 3, 4), (901, 4, 2))])
def test_small_products(shapes):
    inputs = [whole(*shape) for shape in shapes]
    check(torch.matmul, inputs, engines="simd", threads=3, **EXACT).assert_ran(
        "matmul", "simd", "small"
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_group_norm_far_from_zero(layout):
    x = (torch.randn(2, 12, 9, 7) + torch.arange(12)[:, None, None] + 100).to(memory_format=layout)
    inputs = x, torch.randn(12), torch.randn(12)
    got = lower(export(lambda x, w, b: F.group_norm(x, 3, w, b), inputs))(*inputs)[0]
    want = F.group_norm(x.double(), 3, *(v.double() for v in inputs[1:]))
    torch.testing.assert_close(got, want.float(), rtol=0, atol=3e-5)


def test_long_running_logsumexp():
    x = torch.randn(20, 500, dtype=torch.float64) * 4
    check(lambda x: [x.logcumsumexp(d) for d in (0, 1)], (x,), rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images_are_assembled_in_slabs(layout):
    def assembled(x):
        pads = [F.pad(x, [1, 3, 2, 0], mode) for mode in ("constant", "reflect", "replicate")]
        joins = [torch.cat((x, x.flip(3), x[:, :, :, :]), axis) for axis in range(4)]
        return pads, joins, torch.stack((x, -x), -1), F.max_pool2d(x, 3, 2, 1, return_indices=True)

    x = whole(2, 19, 50, 60).contiguous(memory_format=layout)
    x[0, :, 7, 7:9] = torch.nan
    ran = check(assembled, (x,), engines="simd,fallback", **EXACT)
    for op in ("pad", "concat", "pool"):
        ran.assert_ran(op, "simd")


def test_unfold_and_fold_at_any_size():
    def patches(x):
        geometry = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
        columns = F.unfold(x, **geometry)
        return columns, F.fold(columns, x.shape[2:], **geometry), F.unfold(x[0], 2)

    calls = (whole(2, 3, 9, 8),), (whole(2, 3, 6, 21),)
    check(patches, *calls, dynamic_shapes=[{2: Dim.AUTO, 3: Dim.AUTO}], **EXACT)


def test_a_zero_divisor_in_a_chain_is_named():
    a, b = torch.arange(-3000, 3000), torch.full([6000], 7)
    ran = lower(export(lambda a, b: (a + 1) // (b - 1) * 2, (a, b)), engines="simd,fallback")
    assert torch.equal(ran(a, b)[0], (a + 1) // 6 * 2)
    b[5000] = 1
    with pytest.raises(lanewise.Error, match=r"division by zero \(element 5000"):
        ran(a, b)


@pytest.mark.parametrize("shape", [(1, 100003), (7, 9001), (45, 2049)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_an_elementwise_op_on_rows_of_several_blocks(shape, dtype):
    x = whole(*shape, dtype=dtype)
    for other in (shape, shape[1:], (shape[0], 1)):
        y = whole(*other, dtype=dtype)
        run = lanewise.compile(export(Fn(torch.sub), (x, y)), threads=3)
        assert torch.equal(run(x, y), x - y)
