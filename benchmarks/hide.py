"""Hides AVX-512 and its kin from the processes that this one starts, whatever runs in them."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

LABEL = "AVX-512 hidden"

_SOURCE = Path(__file__).with_name("hide_avx512.c")
# The C library has read CPUID before any preloaded library runs.
_TUNABLES = "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD"


class CannotHideError(Exception):
    pass


def _check_cpu() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise CannotHideError("hiding AVX-512 needs Linux on x86-64")
    flags = Path("/proc/cpuinfo").read_text().split()
    if "avx512f" not in flags and "avx_vnni" not in flags:
        raise CannotHideError("this CPU has no AVX-512 or AVX-VNNI to hide")
    if "cpuid_fault" not in flags:
        raise CannotHideError("hiding AVX-512 needs `cpuid_fault`, which /proc/cpuinfo lacks")


def _joined(name: str, value: str) -> dict[str, str]:
    return {name: ":".join(filter(None, (os.environ.get(name), value)))}


@contextmanager
def avx512() -> Iterator[None]:
    _check_cpu()
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/hide_avx512.so"
        subprocess.run(
            ["cc", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, _SOURCE], check=True
        )
        variables = _joined("LD_PRELOAD", library) | _joined("GLIBC_TUNABLES", _TUNABLES)
        with mock.patch.dict(os.environ, variables):
            yield
