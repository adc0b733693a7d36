"""Reads the compiled NEON kernels' inner loops for spills, and estimates them with llvm-mca.

`python -m benchmarks.neon` runs on any machine with Clang, llvm-mca and C headers for 64-bit Arm.
"""

import argparse
import json
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_TARGET = "aarch64-linux-gnu"
_FLAGS = (
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-DLW_ISA_NEON",
    "-DLW_THIS_TIER=neon",
    "-I.",
    "-Iinclude",
    "-Ibuild/native/generated",
)
_BF16_FLAGS = ("-DLW_ISA_BF16", "-march=armv8.2-a+bf16")
_FOLDER_FLAGS = {
    "ukernels": (),
    "int8": ("-DLW_ISA_DOT", "-march=armv8.2-a+dotprod"),
    "fhm": ("-DLW_ISA_FHM", "-march=armv8.2-a+fp16fml"),
    "bf16": _BF16_FLAGS,
    "bfmmla": _BF16_FLAGS,
}
_FEATURES = "-mattr=+dotprod,+fp16fml,+bf16"
_PRODUCT = re.compile(r"(fml[as]|fmlal2?|bfdot|bfmmla|sdot|smlal2?|smull2?)\s+v")
_SPILL = re.compile(r"(ld|st)u?[rp]\s+[qd]\d+,.*\[(sp|x29)\b")
_BRANCH = re.compile(r"(b|b\.?(eq|ne|[lg][te]|h[is]|l[os]|mi|pl|c[cs])|[ct]bn?z)\s.*?(\.L\w+)$")


@dataclass(frozen=True)
class Loop:
    function: str
    instructions: list[str]

    def count(self, pattern: re.Pattern[str]) -> int:
        return sum(bool(pattern.match(line)) for line in self.instructions)


def inner_loops(assembly: str) -> Iterator[Loop]:
    """The runs from a label to a branch back to it that hold no other such run."""
    function, lines = "", list[str]()
    labels: dict[str, int] = {}
    for text in assembly.splitlines():
        line = text.split("//")[0].strip()
        if line.startswith(".L") and line.endswith(":"):
            labels[line[:-1]] = len(lines)
        elif line.endswith(":"):
            function, lines, labels = line[:-1], [], {}
        elif (branch := _BRANCH.match(line)) and branch[3] in labels:
            yield Loop(function, lines[labels[branch[3]] :])
            labels = {}
        elif line and not line.startswith((".", "#")) and not branch:
            lines.append(line)


def _cycles(loop: Loop, mca: str, cpu: str) -> float:
    command = [mca, f"-mtriple={_TARGET}", f"-mcpu={cpu}", _FEATURES, "-json"]
    # GCC writes a byte with its sign extended, which LLVM refuses.
    code = re.sub(r"(movi\s+v\d+\.16b, 0x)f{14}", r"\1", "\n".join(loop.instructions))
    report = subprocess.check_output(command, input=code, text=True)
    summary = json.loads(report)["CodeRegions"][0]["SummaryView"]
    return float(summary["TotalCycles"] / summary["Iterations"])


def _assembly(source: Path, compiler: str) -> str:
    target = [f"--target={_TARGET}"] if "clang" in compiler else []
    flags = _FOLDER_FLAGS[source.parent.name]
    command = [compiler, *target, *_FLAGS, *flags, "-S", "-o", "-", str(source)]
    return subprocess.check_output(command, cwd=_ROOT, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neon", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the kernels' files")
    parser.add_argument("--compiler", default="clang", help="or a GCC for Arm")
    parser.add_argument("--mca", default="llvm-mca", help="the program")
    parser.add_argument("--cpu", default="neoverse-v2", help="the core that it models")
    options = parser.parse_args()
    kernels = _ROOT / "simd"
    print(f"{'loop':44} instructions products stack accesses products a cycle (estimated)")
    for source in sorted(kernels.glob("*/ukernels/**/*.c")):
        if source.parent.name not in _FOLDER_FLAGS:
            continue
        if options.names and not any(name in source.name for name in options.names):
            continue
        for loop in inner_loops(_assembly(source, options.compiler)):
            products = loop.count(_PRODUCT)
            if products < 8 or any(line.startswith(("bl", "ret")) for line in loop.instructions):
                continue
            rate = products / _cycles(loop, options.mca, options.cpu)
            print(
                f"{f'{source.stem}: {loop.function}':44} {len(loop.instructions):12} {products:8}"
                f" {loop.count(_SPILL):14} {rate:16.2f}"
            )


if __name__ == "__main__":
    main()
