"""The benchmark of every op leaves none out, and notices a wrong answer."""

import re
from pathlib import Path

import torch

from benchmarks import tables
from benchmarks.operators import cases, measure
from benchmarks.operators.case import Case, tensor

ROOT = Path(__file__).parents[2]


def public_ops():
    """As `explain` names them: with each function, for an op that has some."""
    table = (ROOT / "docs/c-api.md").read_text().split("<!-- make operators-doc -->")[1]
    ops = re.findall(r"^\| `(\w+)`", table.split("<!-- end -->")[0], re.MULTILINE)
    headers = "".join(path.read_text() for path in (ROOT / "base").glob("*.h"))
    rows = "".join(path.read_text() for path in (ROOT / "graph/ops").glob("*.c"))
    lists = dict(re.findall(r"#define (\w+_FUNCTIONS)\(X\)((?:.*\\\n)*.*)", headers + rows))
    names = set()
    for op in ops:
        row = re.search(rf"DEFINE_OP\(\s*{op},[^;]*;", rows).group()
        listed = re.search(r"FUNCTIONS\((\w+)\)", row)
        functions = re.findall(r'X\(\w+, "(\w+)"', lists[listed.group(1)]) if listed else []
        names |= {f"{op}.{function}" for function in functions} or {op}
    return names


def test_every_public_op_and_function_has_a_case():
    assert {"unary.erfc", "scan.sum", "gather", "grid_sample.cubic"} <= public_ops()
    covered = {case.op for case in cases.every_case()}
    # A scan shares the reductions' list, and refuses these.
    covered |= {f"scan.{fn}" for fn in ("mean", "variance")}
    covered.add("recurrent.gru_reset_first")  # PyTorch has no such cell
    covered.add("hadamard")  # nor this transform, which only our quantizer emits
    assert public_ops() - covered == set()


def test_names_are_distinct_and_filters_select():
    names = [case.name for case in cases.every_case()]
    assert len(names) == len(set(names))
    found = [case.name for case in cases.select(["reduce.max,reduce.min/int64/outer"])]
    assert found == ["reduce.max/int64/outer", "reduce.min/int64/outer"]


def test_cases_are_checked_and_timed():
    def flaky(x):
        return x.exp() + (not torch.compiler.is_exporting())

    trials = [
        Case("unary.exp", "right", torch.exp, [tensor(8)]),
        Case("unary.exp", "wrong", flaky, [tensor(8)]),
        Case("unary.log", "other", torch.exp, [tensor(8)]),
    ]
    right, wrong, other = results = measure.measure(trials, torch.get_num_threads(), 1e-4)
    assert 0 < right["interval"][0] <= right["speedup"] <= right["interval"][1]
    assert (wrong["failure"], other["failure"]) == ("wrong output", "it has no unary.log")
    assert "wrong output" in tables.operators(results)


def test_an_interval_tells_a_tie_from_a_loss():
    # Of fifteen coins, up to three fall heads 1.8% of the time, and up to four 5.9%.
    assert measure.interval(range(15, 0, -1)) == (4, 12)
    assert measure.interval([3, 1, 5, 2, 4]) == (1, 5)
    times = {"case": "", "lanewise_seconds": 1, "eager_seconds": 1, "speedup": 1, "kernels": []}
    for verdict, interval in ("slower", (0.9, 0.99)), ("tie", (0.9, 1.1)), ("faster", (1.01, 2)):
        assert f"| {verdict} " in tables.operators([times | {"interval": interval}])
