"""`make skipped` reads the logs of ctest and pytest."""

import subprocess
import sys
from pathlib import Path

C_LOG = """\
[       OK ] tiles_are_exact/avx2
[  SKIPPED ] pairs_are_exact/avx2
[  SKIPPED ] 1 test(s), listed below:
[  SKIPPED ] pairs_are_exact/avx2
[  SKIPPED ] tiles_are_exact/avx512
[  SKIPPED ] pairs_are_exact/avx512
[  SKIPPED ] only_on_arm
"""

PYTHON_TESTS = """\
import pytest
def test_passes(): pass
@pytest.mark.xfail
def test_fails(): raise ValueError
@pytest.mark.parametrize("case", [1, 2])
def test_skips(case): pytest.skip("no such peer")
"""


def test_each_skip_is_named(tmp_path):
    for tree, log in (("native", C_LOG), ("simde", "[       OK ] tiles_are_exact/avx512\n")):
        folder = tmp_path / tree / "Testing" / "Temporary"
        folder.mkdir(parents=True)
        (folder / "LastTest.log").write_text(log)
    (tmp_path / "test_some.py").write_text(PYTHON_TESTS)
    pytest = [sys.executable, "-m", "pytest", "--junitxml=pytest/test-python.xml", "test_some.py"]
    subprocess.run(pytest, cwd=tmp_path, check=True)
    script = Path(__file__).parents[1] / "skipped.py"
    assert subprocess.check_output([sys.executable, script, tmp_path], text=True).splitlines() == [
        "Skipped in the last native run:",
        "  every kernel test, for avx512",
        "  only_on_arm",
        "  pairs_are_exact, for avx2",
        "Skipped in the last simde run: nothing",
        "Skipped in the last test-python run:",
        "  2 × no such peer",
    ]


def test_a_tier_is_skipped_only_if_no_emulated_cpu_ran_it(tmp_path):
    last = "[       OK ] tiles_are_exact/i8mm\n[  SKIPPED ] tiles_are_exact/sme\n"
    first = "[  SKIPPED ] tiles_are_exact/i8mm\n[  SKIPPED ] pairs_are_exact/i8mm\n"
    for name, log in (("Temporary/LastTest", last), ("cpus/first", first), ("cpus/last", last)):
        path = tmp_path / "arm" / "Testing" / f"{name}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(log)
    script = Path(__file__).parents[1] / "skipped.py"
    assert subprocess.check_output([sys.executable, script, tmp_path], text=True).splitlines() == [
        "Skipped in the last arm run:",
        "  every kernel test, for sme",
        "  pairs_are_exact, for i8mm",
    ]
