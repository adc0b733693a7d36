"""Estimates the cycles of one warm call on Arm CPUs, from instruction counts under qemu.

`make arm-cycles` builds what it needs. plugin.c has the formula. It sees no latency, cache or
memory, so trust only gaps of about 1.5 times, and never take its figures for timings.
"""

import argparse
import hashlib
import itertools
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parent.parent
_BUILD = _ROOT / "build"

_MODELS = (
    *(
        f"encoder-{name}"
        for name in ("fp32", "fp16", "bf16", "int8", "int4", "int8w", "int4w", "fp6")
    ),
    *(f"row-{name}" for name in ("fp32", "fp16", "int8", "int4", "int8w", "int4w", "fp6")),
    *(f"conv-{name}" for name in ("fp32", "fp16", "int8")),
)

# The qemu that has plugins cannot have SME without SVE, so there SVE is hidden instead.
_M4 = {
    "ARM_CPU": "max,sme_fa64=off,sme-default-vector-length=64,sve-default-vector-length=16",
    "HIDDEN_HWCAP": "0x400000",
    "HIDDEN_HWCAP2": "0x2",
}
_CPUS = {
    "apple-m4": _M4,
    "apple-m1": {"ARM_CPU": "apple-m1"},
    "graviton3": {"ARM_CPU": "graviton3"},
}

# The program, its options, and whether XNNPACK is asked first for every node.
_VARIANTS = {
    "default": ("bench_cycles", "", False),
    "simd": ("bench_cycles", "engines=simd,fallback", False),
    "xnnpack": ("bench_cycles", "engines=xnnpack,fallback", False),
    "xnnpack-first": ("bench_cycles", "", True),
    "stock": ("bench_cycles_stock", "fp16_accumulation=1", True),
}

# An M4 is published to run FMLA on streaming vectors at 31 GFLOPS, where the formula has 500.
_SCALABLE_CYCLES = 4
# No format is this far from eager PyTorch, unless the answer is wrong.
_LARGEST_ERROR = 0.05


@dataclass
class _Count:
    cycles: Counter[str] = field(default_factory=Counter)  # by function
    kernels: Counter[str] = field(default_factory=Counter)
    scalable: float = 0
    error: float = float("nan")

    @property
    def is_right(self) -> bool:
        return self.error < _LARGEST_ERROR

    def __str__(self) -> str:
        if not self.is_right:
            return f"WRONG ({self.error:.0e})" if self.kernels else "FAILED"
        total = self.cycles.total()
        slow = total + self.scalable * _SCALABLE_CYCLES
        bracket = f" [{slow / 1000:,.0f}]" if slow > 1.05 * total else ""
        return f"{total / 1000:,.0f}{bracket} ({self.error:.0e})"


def _exported(models: list[str]) -> Path:
    """The folder that holds the models. A stored graph keeps opening, so they are made once."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("LANEWISE_CACHE") or home / "lanewise")
    folder = cache / "cycles" / hashlib.sha256((_HERE / "models.py").read_bytes()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in models if not (folder / f"{name}.lw").exists()]:
        subprocess.run(["make", "--no-print-directory", "build"], cwd=_ROOT, check=True)
        export = [sys.executable, "-m", "benchmarks.cycles.models", str(folder), *missing]
        subprocess.run(export, cwd=_ROOT, check=True)
    return folder


def _count(model: Path, cpu: str, variant: str, more_options: str) -> _Count:
    program, options, xnnpack_first = _VARIANTS[variant]
    apple = "on" if cpu.startswith("apple") else "off"
    command = [
        f"{_ROOT}/cmake/toolchains/qemu",
        f"{_BUILD}/qemu-plugins/bin/qemu-execve-aarch64",
        *("-L", "/usr/aarch64-linux-gnu", "-plugin", f"{_BUILD}/cycles-plugin.so,apple={apple}"),
        *(
            f"{_BUILD}/arm/{program}",
            str(model),
            cpu,
            f"threads=1 tuning=off {options} {more_options}",
        ),
        *["xnnpack-first"] * xnnpack_first,
    ]
    count = _Count()
    run = subprocess.run(command, env=os.environ | _CPUS[cpu], stdout=subprocess.PIPE, check=False)
    for line in run.stdout.decode().splitlines():
        match line.split("\t"):
            case ["block", cycles, scalable, function]:
                count.cycles[function] += round(float(cycles))
                count.scalable += float(scalable)
            case ["kernel", name]:
                count.kernels[name] += 1
            case ["error", error]:
                count.error = float(error)
    return count


def _print_profile(title: str, count: _Count) -> None:
    print(f"\n{title}: {count}")
    print("  " + ", ".join(f"{times} × {name}" for name, times in count.kernels.items()))
    for function, cycles in count.cycles.most_common(12):
        print(f"  {cycles / 1000:9,.1f}  {function}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make arm-cycles ARGS=...", description=__doc__)
    axes = (_MODELS, tuple(_CPUS), tuple(_VARIANTS))
    parser.add_argument(
        "names",
        nargs="*",
        help="narrow the table to these, or to a word of theirs such as conv, int8 or m4: "
        + ", ".join(itertools.chain(*axes)),
    )
    parser.add_argument("--profile", action="store_true", help="list kernels and functions")
    parser.add_argument("--options", default="", help="more options for the context")
    arguments = parser.parse_args()

    def named(word: str, axis: tuple[str, ...]) -> list[str]:
        return [word] if word in axis else [name for name in axis if word in name.split("-")]

    for word in arguments.names:
        if not any(named(word, axis) for axis in axes):
            parser.error(f"no model, CPU or variant is called {word}")
    models, cpus, variants = (
        [name for name in axis if any(name in named(word, axis) for word in arguments.names)]
        or list(axis)
        for axis in axes
    )
    folder = _exported(models)

    print("Estimated thousands of cycles on one thread, with the (relative RMS error).")
    print(f"[In brackets]: if an operation on streaming vectors takes {_SCALABLE_CYCLES} more.")
    all_right = True
    for cpu in cpus:
        if not arguments.profile:
            print(f"\n| {cpu} | {' | '.join(variants)} |\n|---|{'--:|' * len(variants)}")
        for model in models:
            counts = {
                name: _count(folder / model, cpu, name, arguments.options) for name in variants
            }
            all_right &= all(count.is_right for count in counts.values())
            if arguments.profile:
                for variant, count in counts.items():
                    _print_profile(f"{model}, {cpu}, {variant}", count)
            else:
                print(f"| {model} | {' | '.join(map(str, counts.values()))} |", flush=True)
    if not all_right:
        sys.exit("Some calls failed, or gave wrong answers.")


if __name__ == "__main__":
    main()
