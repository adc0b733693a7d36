"""`lanewise bench`. No test depends on how long anything takes."""

import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from lanewise._bench import cases, measure
from lanewise._cli import main

QUICK = ["bench", "--seconds", "0", "--threads", "1"]


@pytest.fixture
def few_cases(monkeypatch):
    chosen = [cases._linear("fp32", 5, 64, 48), cases._linear("dynamic int8", 1, 64, 48)]
    monkeypatch.setattr(cases, "CASES", chosen)
    monkeypatch.setattr(measure, "READ_BYTES", 1 << 20)
    return chosen


def test_every_case_is_right_on_every_kernel_without_torch(tmp_path):
    script = (
        "import sys; from lanewise._cli import main; status = main(sys.argv[1:]);"
        "assert not {'torch', 'executorch', 'torchao'} & set(sys.modules); sys.exit(status)"
    )
    environment = os.environ | {"LANEWISE_CACHE": str(tmp_path)}
    command = [sys.executable, "-c", script, *QUICK, "--json"]
    report = json.loads(subprocess.check_output(command, env=environment))
    results, tiers = report["results"], report["machine"]["tiers"].split(", ")

    assert {c["name"] for c in report["ceilings"]} >= {"fp32", "int8", "read"}
    assert all(item["rate"] > 0 for item in report["ceilings"] + results)
    assert all(result["right"] and result["error"] < 0.01 for result in results)
    assert [line for line in report["skipped"] if "out of time" not in line] == []
    defaults = [result["case"] for result in results if result["default"]]
    assert defaults == [
        case.name for case in cases.CASES[: len(cases.CASES) - len(report["skipped"])]
    ]
    assert {result["engine"] for result in results} == {"simd", "xnnpack"}
    assert {result["kernel"].rpartition(".")[2] for result in results} >= {tiers[0], tiers[-1]}


def test_the_markdown_has_the_machine_and_whole_tables(few_cases, capsys):
    assert main(QUICK) == 0
    text = capsys.readouterr().out
    for words in ("- cpu: ", "- self-check: ", "- tuning: none", "| read ", "answers are right"):
        assert words in text
    table = [line for line in text.partition("## Kernels")[2].splitlines() if line[:1] == "|"]
    assert len({len(line) for line in table}) == 1
    assert [line.split("|")[1].strip() for line in table[2:] if line[2] != " "] == [
        case.name for case in few_cases
    ]
    assert sum(" * " in line for line in table) == len(few_cases)


@pytest.mark.parametrize("fault", [1e-3, np.nan])
def test_a_wrong_answer_is_marked_and_fails_the_command(few_cases, capsys, fault):
    layer = few_cases[0].build()
    layer.inputs[0][-1, -1] += fault * 10
    few_cases[0] = dataclasses.replace(few_cases[0], build=lambda: layer)
    assert main(QUICK) == 1
    output = capsys.readouterr()
    assert "**WRONG" in output.out and "wrong answers: linear.f32" in output.err
    assert "int8" not in output.err


def test_the_star_and_the_choices_follow_a_pin(few_cases, capsys, monkeypatch):
    monkeypatch.delenv("LANEWISE_TUNING")
    assert main([*QUICK, "--json", "--tuning", "linear.f32:xnnpack"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert next(result for result in report["results"] if result["default"])["engine"] == "xnnpack"
    assert report["tuning"] == ["linear.f32:xnnpack (pinned)"]
    assert report["machine"]["tuning"] == "linear.f32:xnnpack"


def test_without_vectors_or_time_it_says_what_is_left_out(few_cases, capsys, monkeypatch):
    assert main([*QUICK, "--isa", "scalar", "--engines", "simd,fallback"]) == 0
    assert "- tiers: none" in capsys.readouterr().out
    monkeypatch.setattr(measure, "LIMIT_SECONDS", 0)
    assert main(QUICK) == 0
    assert capsys.readouterr().out.count(": out of time") == len(few_cases)


@pytest.mark.parametrize("seconds", ["-1", "nan", "inf", "soon"])
def test_seconds_are_checked(seconds, capsys):
    with pytest.raises(SystemExit):
        main(["bench", f"--seconds={seconds}"])
    assert "not a number of seconds" in capsys.readouterr().err
