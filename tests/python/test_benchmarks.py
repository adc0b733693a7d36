"""The benchmark suite's own arithmetic and checks, on made-up figures."""

import re

import numpy as np
import pytest

from benchmarks import cache, cases, charts, runtimes, tables, targets, worker
from benchmarks.results import Results
from manual import PAGES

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


def test_a_short_call_is_held_to_its_idle_time():
    medians = {"idle": 2, "same": 4, "other": 6, "short": 8, "long": 200}
    row = {f"{name}_median": time / 1e3 for name, time in medians.items()}
    row |= {f"{name}_p99": 3 * time / 1e3 for name, time in medians.items()}
    row |= {"runtime": "lanewise", "rate": 150}
    report = tables.report(Results(MACHINE, serving=[row]))
    assert re.search(r"lanewise +\| 2 / 6 +\| 4 / 12 +\| 6 / 18 +\| 150 +\| 8 / 24 ", report)
    assert re.search(r"the same model: 99th percentile .*\| 6 +\| yes", report)
    assert re.search(r"another model: 99th percentile .*\| 9 +\| \*\*no", report)


def transformers_beside_stock():
    run = Results(MACHINE)
    for model, stock in (("minilm", 1), ("vit", 2), ("whisper", 4)):
        run.add_models([result(f"{model}/fp32/lanewise", 1), result(f"{model}/fp32/stock", stock)])
    return run


def figures(run):
    values = ((target, target.value(run)) for target in targets.every())
    return {t.label: (value, t.is_met(value)) for t, value in values if value is not None}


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


def test_options_load_the_same_file_and_meet_the_like_of_their_error():
    int8, plain = (cases.Case("vit", name, "lanewise") for name in ("fp32+int8", "fp32"))
    assert (int8.stored, int8.options, plain.options) == (plain, {"precision": "int8"}, {})
    assert (int8.reference.format, int8.truth.format) == ("8da8w", "fp32")


@pytest.mark.parametrize(("name", "right"), [("fp32+skip", True), ("fp32", False)])
def test_only_skip_padding_may_give_zeros_for_padding(name, right, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "directory", lambda: tmp_path)
    case, mask = cases.Case("padded-states", name, "lanewise"), np.array([[1, 1], [1, 0]])
    np.savez(cache.file(case.truth), mask, mask, output=np.ones((2, 2, 3)))
    subject = worker._Model(case)
    subject.warm_up(lambda ids, mask: np.ones((2, 2, 3)) * mask[..., None])
    assert subject.check()["right"] is right


def test_texts_are_called_one_by_one_without_their_padding(monkeypatch):
    output = np.zeros((1, 2))

    def run(ids, mask):
        output[0] = ids.sum(), mask.size
        return output

    monkeypatch.setattr(runtimes, "_executorch", lambda *_: lambda: run)
    ids, mask = np.array([[1, 2, 3], [4, 9, 9]]), np.array([[1, 1, 1], [1, 0, 0]])
    assert runtimes._one_by_one(None, 1)()(ids, mask).tolist() == [[6, 3], [4, 1]]


def test_a_run_with_avx512_hidden_has_its_own_figures_and_goals(tmp_path):
    def vit(int8_dot, ours):
        run = Results(MACHINE | {"int8_dot": int8_dot})
        run.add_models([result("vit/fp32+int8/lanewise", ours)])
        for peer in cases.PEERS:
            run.add_models([result(f"vit/fp32/{peer}", 12 if peer == "openvino" else 24)])
        return run

    run = vit(True, 3)
    run.hidden = vit(False, 6)
    run.write(tmp_path / "results.json")
    report = " ".join(tables.report(Results.read(tmp_path / "results.json")).split())
    assert "| measured | met | AVX-512 hidden | met |" in report
    assert "with VNNI: speed over the fastest peer's fp32 | ≥ 5 | 4 | **no** | | |" in report
    assert "no VNNI: speed over the fastest peer's fp32 | ≥ 1.9 | | | 2 | yes |" in report
    assert "over fp32 | 8.00 (4.00) | 8.00 (4.00) | 4.00 (2.00) |" in report


def test_divergence():
    fair, loaded = np.log([0.5, 0.5]), np.log([0.9, 0.1]) + 1000
    assert worker.divergence(loaded, fair) == pytest.approx(np.log(0.5 / 0.3))


def test_the_docs_are_filled_from_saved_results(tmp_path):
    transformers_beside_stock().write(tmp_path / "results.json")
    run = Results.read(tmp_path / "results.json")
    page = tables.fill((cache.ROOT / "docs" / "performance.md").read_text(), run)
    assert "| whisper | fp32   | 1000     | 4000  |" in page
    assert tables.fill(page, run) == page
    assert "| SmolLM2-135M at 4 bits, prefill " in page  # which a run of core cases leaves alone
    charts.draw(run, tmp_path)
    assert "whisper fp32" in (tmp_path / "speedups.svg").read_text()


def test_a_further_run_rewrites_only_its_own_tables():
    run = Results(transformers_beside_stock().machine)
    run.add_models([result("rcnn/fp32/lanewise", 1), result("rcnn/fp32/eager", 4)])
    run.add_operators([{"case": "gather", "failure": "wrong output"}])
    old = (cache.ROOT / "docs" / "performance.md").read_text()
    page = tables.fill(old, run)
    assert "| rcnn  | fp32   | 1000     | 4000  |" in page
    assert "| 1     | 0.00            | 1         | 0 " in page
    further = re.compile("<!-- further .*?<!-- end -->", re.DOTALL)
    assert further.sub("", page) == further.sub("", old)


def test_a_run_of_language_models_rewrites_only_its_own_tables():
    row = {"model": "135M", "format": "int8", "runtime": "lanewise", "file_bytes": 7e6}
    run = Results(MACHINE, weights=[row], pretrained={"t5_over_eager": 2.5})
    old = "".join((cache.ROOT / page).read_text() for page in PAGES)
    page = tables.fill(old, run)
    assert "<!-- language machine -->\nA CPU" in page
    assert "| 135M | int8 | lanewise | 7 |" in " ".join(page.split())
    assert "over eager | ≥ 3 | 2.5 | **no** |" in " ".join(page.split())
    language = re.compile("<!-- language .*?<!-- end -->", re.DOTALL)
    assert language.sub("", page) == language.sub("", old)


def test_the_plugins_tables_and_goals():
    row = {"model": "piper", "format": "fp32", "distance": 1e-5, "cpu_distance": 2e-5}
    for name, ours, theirs in (("seconds", 1, 2), ("load_seconds", 2, 1), ("bytes", 2**20, 2**21)):
        row |= {f"lanewise_{name}": ours, f"cpu_{name}": theirs}
    run = Results(MACHINE, plugin=[row, {"model": "vit", "format": "fp32", "failure": "no run"}])
    piper = [figure for label, figure in figures(run).items() if "Piper" in label]
    assert piper == [(2, True), (2, False), (0.5, True)]
    old = "<!-- plugin --><!-- end --><!-- plugin_answers --><!-- end -->"
    page = " ".join(tables.fill(old, run).split())
    assert "| Piper | 2.00 | 1000 / 2000 | 2000 / 1000 | 1 / 2 |" in page
    assert "| Piper | 1.0e-05 | 2.0e-05 |" in page
    assert "| ViT-B/16 (no run) |" in page
    assert tables.fill(old, transformers_beside_stock()) == old


def test_a_headline_gives_a_peer_the_better_of_its_16_bit_and_fp32_times():
    run = transformers_beside_stock()
    for model, stock in (("minilm", 0.5), ("vit", 100), ("whisper", 100)):
        run.add_models(
            [result(f"{model}/bf16/lanewise", 0.5), result(f"{model}/bf16/stock", stock)]
        )
    page = tables.fill("<!-- core headlines --><!-- end --><!-- headlines --><!-- end -->", run)
    assert "OpenVINO" not in page
    assert "| transformers, fp32 | 2.00 " in page
    assert page.count("| transformers, fp32 ") == 1
    assert f"| transformers, bf16 | {(1 * 4 * 8) ** (1 / 3):.2f} " in page


def test_a_whole_run_publishes_each_case_once():
    run = transformers_beside_stock()
    run.hidden = transformers_beside_stock()
    run.add_models([result("vit/bf16/lanewise", 0.5)])
    page = "<!-- core models --><!-- end --><!-- models --><!-- end --><!-- targets --><!-- end -->"
    page = " ".join(tables.fill(page, run).split())
    assert page.count("| vit | fp32 | lanewise |") == page.count("| vit | bf16 | lanewise |") == 1
    assert "hidden" not in page


def test_a_loss_is_to_the_best_peer_in_the_same_format():
    run = Results(MACHINE)
    for name, seconds, load in (
        ("vit/fp32/lanewise", 2, 3),
        ("vit/fp32/stock", 4, 2),
        ("vit/fp32/eager", 8, 1),
        ("vit/bf16/stock", 1, 0.1),
        ("minilm/fp32/lanewise", 1, 1),
        ("minilm/fp32/stock", 4, 2),
    ):
        run.add_models([result(name, seconds, load_seconds=load)])
    report = " ".join(tables.report(run).split())
    assert "| time of a call | 0 of 2 models | 0.50 of stock's, on vit in fp32 |" in report
    assert "| load time | 1 of 2 models | 3.00 of eager's, on vit in fp32 |" in report


def test_each_marker_in_the_manual_names_a_table():
    text = "".join((cache.ROOT / page).read_text() for page in PAGES)
    names = {name for _, name in tables.MARKER.findall(text)}
    assert {"losses", "plugin", "serving", "loading", "weights"} <= names <= set(tables._SECTIONS)


def test_decoding_is_set_beside_llama_cpp():
    def row(name, seconds):
        times = {"seconds_at_128": seconds, "seconds_at_4000": seconds + 1}
        return {"model": "135M", "format": name} | times

    run = Results(MACHINE, weights=[row("int4", 1), row("fp6", 5), row("q4_0", 2)])
    assert "| SmolLM2-135M | 2.00 | 1.50 |" in " ".join(tables._decoding(run).split())


def test_a_page_keeps_the_tables_that_are_not_the_suite_s():
    page = "<!-- make operators-doc -->\nops\n<!-- end -->\n<!-- core machine -->\n<!-- end -->"
    assert "ops\n<!-- end -->\n<!-- core machine -->\nA CPU" in tables.fill(
        page, transformers_beside_stock()
    )


def test_a_baseline_has_its_own_files_and_shares_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "directory", lambda: tmp_path)
    ours, theirs, peer = cases.select(["add"], str(tmp_path))
    assert (ours.baseline, theirs.runtime, peer.runtime) == ("", "lanewise", "stock")
    assert cache.file(ours) != cache.file(theirs)
    assert ours.reference == theirs.reference
    for case in (ours, theirs):
        cache.file(case).touch()
        cache.write_record(case, {})
    (tmp_path / "graph").mkdir()
    (tmp_path / "graph" / "write.c").write_text("changed")
    cache.source_digest.cache_clear()
    assert (cache.is_current(ours), cache.is_current(theirs)) == (True, False)


def test_a_baseline_is_compared_turn_by_turn():
    def timed(turns, **more):
        row = result("add/fp32/lanewise", np.median(turns), load_seconds=1, **more)
        row["call"]["turns"] = turns
        return row

    run = Results(MACHINE)
    run.add_models([timed([1.1, 2.2, 3.3, 1.1]), timed([1, 2, 3], baseline="/old")])
    assert len(run.models) == 1
    assert "| add/fp32/lanewise | call  | 1.10 " in tables.report(run)
    run.add_models([timed([1], baseline="/old", failure="wrong output")])
    assert "wrong output" in tables.report(run)
