"""What the compiler made of the shipped library."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

import lanewise

LIBRARY = Path(lanewise.__file__).parent / "lib" / "liblanewise.so"

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs GNU binutils")


def objdump(*flags):
    return subprocess.check_output(["objdump", *flags, LIBRARY], text=True)


def loops(function):
    """The instructions from each backward jump's target to that jump."""
    listing = objdump(f"--disassemble={function}", "--no-show-raw-insn")
    code = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.MULTILINE)}
    for end, text in code.items():
        if (jump := re.match(r"j\w+ +(\w+) <", text)) and int(jump[1], 16) < end:
            yield [code[at] for at in code if int(jump[1], 16) <= at <= end]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these microkernels are for x86-64")
@pytest.mark.parametrize(
    "microkernel",
    [
        "xnn_f32_gemm_minmax_ukernel_5x16__fma3_broadcast",
        "xnn_f32_igemm_minmax_ukernel_5x16__fma3_broadcast_prfm",
        "xnn_f32_qc8w_gemm_minmax_ukernel_5x16__avx2_broadcast",
    ],
)
def test_xnnpack_keeps_its_accumulators_in_registers(microkernel):
    """One accumulator on the stack leaves 40% of the speed."""
    inner = min((loop for loop in loops(microkernel) if "vfmadd" in "".join(loop)), key=len)
    assert [text for text in inner if re.search(r"%ymm\d+,\S*\(%rsp\)$", text)] == []


def test_the_library_has_no_assertions():
    imported = objdump("--dynamic-syms")
    assert "pthread_create" in imported and "__assert_fail" not in imported
