"""Shapes that depend on data, by each route."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lanewise
from helpers import Fn, check, export, lower, refusal

both_routes = pytest.mark.parametrize("route", ["compile", "executorch"])


def matrices(rows=(6, 6, 6, 6)):
    """Of which some, all, none and one of the elements are positive."""
    some, every, none, one = (torch.randn(n, 4) for n in rows)
    one = -one.abs()
    one[:1, 2] = 1
    return [(some,), (every.abs(),), (-none.abs(),), (one,)]


def labels(x):
    return (x.relu() * 2).long().clamp(max=5)


def count(x):
    return (x[:, 2] > 0).sum().item()


def bounded(y, most, axis=0):
    torch._check(y.shape[axis] <= most)
    return y


def assigned(x):
    y, rows = x.clone(), x[:, 2] > 0
    y[rows] = x[rows].cumsum(0)
    y[y > 1] += 2
    y[rows, 1] = 7
    return y


def split_by_counts(x):
    sizes = torch.stack([(x[:, 2] > 0).sum(), (x[:, 2] <= 0).sum()]).tolist()
    first, second = x.split(sizes)
    return torch.cat([second * 2, first])


def signed_slice(x):
    at = (x[:, 2] > 0).sum().item() - 3
    return x[at:] * 2, x[:at] + 1, x[at]


SELECTIONS = {
    "nonzero": lambda x: (x.relu().nonzero(), (x.T > 0).argwhere(), (x.sum() > 0).nonzero()),
    "where": lambda x: (*torch.where(x > 0), *(x[:, 0] > 0).nonzero(as_tuple=True)),
    "nonzero_static": lambda x: (x > 0).nonzero_static(size=5, fill_value=-7),
    "masks": lambda x: (x[x > 0], x[x[:, 2] > 0], x[:, x[0] > 0], x[None][:, x > 0]),
    "mask_beside_index": lambda x: x[x[:, 2] > 0, torch.tensor(1)],
    "masked_select": lambda x: (x.masked_select(x[0] > 0), x.T.masked_select(x.T > 0)),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x[x > 0] * 3),
    "assignment": assigned,
    "twice": lambda x: (y := x[x > 0])[y < 1].sort(),
    "arithmetic": lambda x: (y := x[x[:, 2] > 0]).softmax(0).T @ y / y.shape[0],
    "joined": lambda x: torch.cat([x[x > 0], x[x < -1]])[:5].repeat(2),
    "unique": lambda x: (*labels(x).unique(True, True, True), x.round().unique(), (x > 0).unique()),
    "unique_slices": lambda x: (x > 0).int().unique(True, True, True, dim=0),
    "unique_consecutive": lambda x: (
        *labels(x).unique_consecutive(True, True),
        *(x > 0).float().unique_consecutive(True, True, dim=1),
    ),
    "repeat_interleave": lambda x: (
        bounded(x.repeat_interleave(labels(x[:, 0]), 0), 99),
        bounded(torch.repeat_interleave(labels(x[0]).int()), 99),
        bounded(x.repeat_interleave(labels(x[0, 0])), 999),
    ),
    "bincount": lambda x: (
        bounded(labels(x).flatten().bincount(), 6),
        bounded(labels(x[:, 0]).bincount(x[:, 1], minlength=3), 6),
    ),
    "one_hot": lambda x: bounded(
        labels(x)[..., None] == torch.arange(labels(x).max().item() + 1), 6, axis=-1
    ),
    "slices": lambda x: (x[: count(x)] * 2, x.narrow(0, 0, count(x)) + 1),
    "signed_slice": signed_slice,
    "arange": lambda x: (torch.arange(count(x)), x.new_ones(2, count(x))),
    "split": split_by_counts,
    "topk": lambda x: x[:, 0].topk(count(x)),
    "pad": lambda x: F.pad(x, (0, 0, count(x), 1)),
    "from_a_float": lambda x: torch.ones(torch.sym_int(x.relu().mean().item() * 9)).cumsum(0).sum(),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_each_kind(name):
    check(SELECTIONS[name], *matrices())


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("masks", "slices") else pytest.param(name, marks=pytest.mark.full)
        for name in SELECTIONS
    ],
)
def test_each_kind_in_executorch(name):
    check(SELECTIONS[name], *matrices(), route="executorch")


@pytest.mark.full
@pytest.mark.parametrize("name", ["nonzero", "twice"])
def test_an_edge_graph(name):
    """ExecuTorch's own passes refuse many of the others."""
    check(SELECTIONS[name], *matrices(), route="edge")


@pytest.mark.parametrize(
    "name",
    [
        name if name == "twice" else pytest.param(name, marks=pytest.mark.full)
        for name in SELECTIONS
    ],
)
def test_each_kind_in_torch_compile(name):
    torch.compiler.reset()
    compiled = torch.compile(SELECTIONS[name], backend="lanewise", fullgraph=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Lanewise leaves")
        for (x,) in matrices():
            torch.testing.assert_close(compiled(x), SELECTIONS[name](x), equal_nan=True)


@both_routes
def test_the_inputs_sizes_vary_too(route):
    def forward(x, head):
        return head(x[x[:, 2] > 0]).relu(), labels(x).unique(return_counts=True)

    calls = matrices((6, 40, 0, 1))
    shapes = ({0: Dim("rows", min=0, max=40)},)
    check(Fn(forward, head=nn.Linear(4, 9)), *calls, route=route, dynamic_shapes=shapes)


def test_losses_over_the_rows_that_are_kept():
    """Torch expands these through operators that return named tuples."""

    def forward(x):
        y = x[x[:, 2] > 0]
        classes = labels(y[:, 0]) % 4
        return F.cross_entropy(y, classes), F.binary_cross_entropy_with_logits(y, y.sigmoid())

    check(forward, *matrices())


def test_long_masks():
    calls = [(torch.rand(7, 333) < share,) for share in (0.5, 0.002, 1)]
    check(lambda mask: (mask.nonzero(), mask.T.nonzero(), mask[:, 5:300].nonzero()), *calls)


def test_each_nan_is_unique():
    check(lambda x: x.unique(return_counts=True), (torch.tensor([1, torch.nan, 0, 1, torch.nan]),))


def test_what_one_mask_selects_shares_a_size():
    lowered = check(lambda x: (x[mask := x[:, 0] > 0], (x * 2)[mask]), *matrices())
    assert [node.op for node in lowered.nodes].count("set_size") == 1


@both_routes
@pytest.mark.parametrize(
    "function",
    [
        lambda x: bounded(x[x > 0], 20),
        lambda x: (torch._check((n := (x > 0).sum().item()) <= 20), torch.arange(n))[1],
    ],
)
def test_a_size_past_its_bound_is_an_error(function, route, capfd):
    some, every, *_ = matrices()
    lowered = check(function, some, route=route)
    with refusal(route, "assertion.*<= 20", capfd):
        lowered(*every)
    torch.testing.assert_close(lowered(*some), [function(*some)])


def test_sizes_that_the_model_calls_equal_are_compared():
    def forward(x, y):
        a, b = x[x > 0], y[y > 0]
        torch._check(a.shape[0] == b.shape[0])
        return a.sum() + b.sum()

    x = torch.tensor([1.0, -1, 2])
    lowered = check(forward, (x, x.flip(0)))
    with pytest.raises(lanewise.Error, match="assertion"):
        lowered(x, -x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.bincount(), "must not be negative"),
        (lambda x: x.repeat_interleave(x), "repeats must not be negative"),
        (lambda x: x.repeat_interleave(x.abs(), output_size=3), "must be the sum"),
        (lambda x: torch.ones(x[1].item()), "assertion|negative"),
    ],
)
def test_bad_counts_are_refused(function, words):
    lowered = check(function, (torch.tensor([1, 2]),))
    with pytest.raises(lanewise.Error, match=words):
        lowered(torch.tensor([1, -3]))


def test_executorch_needs_a_bound_only_for_results():
    x = torch.tensor([1, 2])
    check(lambda x: x.repeat_interleave(x).sum(), (x,), (x * 1000,), route="executorch")
    with pytest.raises(lanewise.Error, match=r"repeat_interleave.*upper bound.*torch._check"):
        lower(export(lambda x: x.repeat_interleave(x), (x,)), "executorch")


def test_executorch_plans_a_count_for_its_least_length(capfd):
    few, many = torch.tensor([1, 2]), torch.tensor([1, 7])
    lowered = check(lambda x: x.bincount(minlength=4), (few,), route="executorch")
    with refusal("executorch", "bincount.*<= 4.*a size of 8", capfd):
        lowered(many)
    check(lambda x: bounded(x.bincount(minlength=4), 8), (few,), (many,), route="executorch")


@pytest.mark.filterwarnings("ignore:Lanewise leaves")
def test_a_size_from_data_crosses_the_host():
    def forward(x):
        y = x[x[:, 2] > 0]
        return (y + torch.rand(y.shape).floor()).exp() * y, y.shape[0] * x

    assert check(forward, *matrices(), route="executorch", whole=False).delegate_calls == 2
