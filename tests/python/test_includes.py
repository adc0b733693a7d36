"""`make lint` refuses an include that points the wrong way."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[1] / "includes.py"
TREE = {
    "include/lanewise.h": ["<stddef.h>"],
    "base/tensor.h": ['"lanewise.h"'],
    "base/parallel.h": ['"base/tensor.h"'],
    "graph/graph.h": ['"base/tensor.h"'],
    "fallback/walk.h": ['"base/parallel.h"'],
    "simd/vec/vec.h": ['"base/tensor.h"'],
    "simd/conv/conv.h": ['"base/parallel.h"'],
    "simd/conv/tile.h": ['"simd/conv/tile.h"'],
    "simd/conv/ukernels/int8/tile.c": ['"simd/vec/vec.h"', '"simd/conv/tile.h"'],
    "partitioner/claim.h": ['"graph/graph.h"'],
    "backend/step.h": ['"partitioner/claim.h"', '"simd/conv/conv.h"', '"fallback/walk.h"'],
    "hosts/one/own.h": ['"lanewise.h"'],
    "hosts/one/plugin.cpp": ['"hosts/one/own.h"'],
    "hosts/two/plugin.cpp": ['"lanewise.h"'],
    "tests/harness.h": ['"backend/step.h"'],
}


def check(root, tree):
    for name, headers in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f"#include {header}\n" for header in headers))
    return subprocess.run([sys.executable, CHECK, root], capture_output=True, text=True)


def test_a_good_tree_passes(tmp_path):
    done = check(tmp_path, TREE)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_empty_tree_does_not(tmp_path):
    assert check(tmp_path, {}).returncode == 1


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("hosts/one/own.h", '"base/tensor.h"', "own.h:2: hosts/one/ may not include base/tensor.h"),
        ("hosts/two/plugin.cpp", '"hosts/one/own.h"', "hosts/two/ may not include hosts/one"),
        ("include/lanewise.h", '"base/tensor.h"', "include/ may not include base"),
        ("base/tensor.h", '"graph/graph.h"', "base/ may not include graph"),
        ("graph/graph.h", "<partitioner/claim.h>", "graph/ may not include partitioner"),
        ("fallback/walk.h", '"../graph/graph.h"', "fallback/ may not include graph"),
        ("simd/conv/conv.h", '"fallback/walk.h"', "simd/ may not include fallback"),
        ("partitioner/claim.h", '"backend/step.h"', "partitioner/ may not include backend"),
        ("backend/step.h", '"tests/harness.h"', "backend/ may not include tests"),
        ("simd/vec/vec.h", '"base/parallel.h"', "vec.h:2: a microkernel may not reach the pool"),
        (
            "simd/conv/tile.h",
            '"conv.h"',
            "tile.c:2: a microkernel may not reach the pool: "
            "simd/conv/tile.h -> simd/conv/conv.h -> base/parallel.h",
        ),
    ],
)
def test_a_bad_include_is_named(tmp_path, name, header, message):
    done = check(tmp_path, TREE | {name: [*TREE[name], header]})
    assert done.returncode == 1
    assert message in done.stderr
