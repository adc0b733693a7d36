"""The benchmark suite's own arithmetic and checks, on made-up figures."""

import numpy as np
import pytest

from benchmarks import cache, cases, charts, tables, targets, worker
from benchmarks.results import Results

MACHINE = {
    "cpu": "A CPU",
    "kernels": "avx2",
    "threads": 2,
    "system": "Linux",
    "versions": "torch 2",
}


def result(name, seconds, **more):
    fields = dict(zip(("model", "format", "runtime"), name.split("/"), strict=True))
    return fields | {"call": {"median": seconds, "spread": 0.1, "samples": 9}} | more


def transformers_beside_stock():
    run = Results(MACHINE)
    for model, stock in (("minilm", 1), ("vit", 2), ("whisper", 4)):
        run.add_models([result(f"{model}/fp32/lanewise", 1), result(f"{model}/fp32/stock", stock)])
    return run


def figures(run):
    return {target.label: (value, target.is_met(value)) for target, value in targets.evaluate(run)}


def test_filters():
    names = [case.name for case in cases.select(["vit/8da4w,int4/lanewise", "stock/add"])]
    assert names == ["vit/8da4w/lanewise", "vit/int4/lanewise", "add/fp32/stock"]
    assert cases.select(["vi"]) == []


def test_a_goal_needs_all_of_its_cases():
    run = transformers_beside_stock()
    label = "Transformers in fp32: speed over stock"
    assert figures(run) == {label: (pytest.approx(2), True)}
    run.add_models([result("whisper/fp32/stock", 0.5)])
    assert figures(run) == {label: (pytest.approx(1), False)}
    run.add_models([result("whisper/fp32/lanewise", 0.1, failure="wrong output")])
    assert figures(run)[label] == (pytest.approx(np.nan, nan_ok=True), False)
    assert "a case failed" in tables.report(run)
    del run.models[-2:]
    assert figures(run) == {}


def test_each_instruction_set_has_its_own_goal():
    run, case = Results(MACHINE), "quantized/8da4w/128x2048x2048"
    for isa, share in (("avx2", 0.9), ("avx512", 0.8), ("avx2", 0.4), ("xnnpack", 0.1)):
        run.add_kernels([{"case": case, "variant": isa, "share": share}])
    assert list(figures(run).values()) == [(0.4, False), (0.8, True)]


@pytest.mark.parametrize(("factor", "right"), [(1, True), (1.01, False), (np.nan, False)])
def test_outputs_are_checked(factor, right, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "directory", lambda: tmp_path)
    case, x = cases.Case("add", "fp32", "lanewise"), np.arange(8, dtype=np.float32)
    np.savez(cache.file(case.truth), x, x, output=x + x)
    subject = worker._Model(case)
    subject.warm_up(lambda a, b: (a + b) * factor)
    assert subject.check()["right"] is right


def test_divergence():
    fair, loaded = np.log([0.5, 0.5]), np.log([0.9, 0.1]) + 1000
    assert worker.divergence(loaded, fair) == pytest.approx(np.log(0.5 / 0.3))


def test_the_docs_are_filled_from_saved_results(tmp_path):
    transformers_beside_stock().write(tmp_path / "results.json")
    run = Results.read(tmp_path / "results.json")
    page = tables.fill((cache.ROOT / "docs" / "performance.md").read_text(), run)
    assert "| whisper | fp32   | 1000     | 4000  |" in page
    assert tables.fill(page, run) == page
    charts.draw(run, tmp_path)
    assert "whisper fp32" in (tmp_path / "speedups.svg").read_text()
