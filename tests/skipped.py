"""Says what the last run of each kind skipped, from the logs in a build folder."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def c_skips(logs: list[str]) -> Iterator[str]:
    """Reads cmocka's output on each CPU, in which a kernel test's name ends in /INSTRUCTION_SET.

    A test is not skipped if another CPU ran all of it.
    """
    skipped, whole, ran = set[str](), set[str](), set[str]()
    for log in logs:
        results = re.findall(r"^\[ +(OK|FAILED|SKIPPED) +\] ([\w/]+)$", log, re.MULTILINE)
        skipped_here = {name for result, name in results if result == "SKIPPED"}
        skipped |= skipped_here
        whole |= {name for _, name in results} - skipped_here
        ran |= {name.partition("/")[2] for result, name in results if result != "SKIPPED"}
    sets: dict[str, set[str]] = defaultdict(set)
    for name in skipped - whole:
        test, _, isa = name.partition("/")
        sets["every kernel test" if isa and isa not in ran else test].add(isa)
    for test, names in sorted(sets.items()):
        isas = ", ".join(sorted(filter(None, names)))
        yield f"{test}, for {isas}" if isas else test


def python_skips(report: str) -> Iterator[str]:
    """Reads pytest's JUnit report."""
    reasons = Counter(
        skip.get("message", "")
        for skip in ElementTree.fromstring(report).iter("skipped")
        if skip.get("type") != "pytest.xfail"
    )
    for reason, count in sorted(reasons.items()):
        yield f"{count} × {reason}"


def show(run: str, skips: Iterator[str]) -> None:
    lines = [f"\n  {skip}" for skip in skips]
    print(f"Skipped in the last {run} run:{''.join(lines) or ' nothing'}")


def main(build: Path) -> None:
    for log in sorted(build.glob("*/Testing/Temporary/LastTest.log")):
        logs = [log, *log.parents[1].glob("cpus/*.log")]
        show(log.parents[2].name, c_skips([each.read_text(errors="replace") for each in logs]))
    for report in sorted(build.glob("pytest/*.xml")):
        show(report.stem, python_skips(report.read_text()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
