"""Saving never loses the old file, and loading maps a file rather than copying it."""

import os
import resource
import stat
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import lanewise
from helpers import export
from lanewise._runtime import Model
from lanewise._stored import StoredGraph


@pytest.fixture(scope="module")
def compiled():
    return lanewise.compile(export(nn.Linear(256, 256), (torch.ones(1, 256),)))


@pytest.mark.parametrize("old", [b"the old file", None])
def test_a_failed_save_leaves_the_folder_as_it_was(compiled, tmp_path, old):
    path = tmp_path / "model.lw"
    if old:
        path.write_bytes(old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(lanewise.Error, match="model.lw: File too large"):
            compiled.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == ([old] if old else [])


def test_a_save_keeps_links_and_permissions(compiled, tmp_path):
    path, link, new = (tmp_path / name for name in ("model.lw", "link", "n" * 255))
    path.touch(0o600)
    link.symlink_to(path)
    umask = os.umask(0o027)
    try:
        compiled.save(link)
        compiled.save(new)
    finally:
        os.umask(umask)
    assert link.is_symlink() and path.read_bytes() == new.read_bytes()
    assert [stat.S_IMODE(file.stat().st_mode) for file in (path, new)] == [0o600, 0o640]


def test_a_pipe_is_written_to_and_a_missing_folder_is_named(compiled, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=compiled.save, args=(pipe,))
    writer.start()
    assert pipe.read_bytes().startswith(b"LANEWISE")
    writer.join()
    with pytest.raises(lanewise.Error, match="nowhere/model.lw: .*No such file"):
        compiled.save(tmp_path / "nowhere" / "model.lw")


def test_a_loaded_file_may_be_replaced_but_not_rewritten(compiled, tmp_path):
    compiled.save(path := tmp_path / "model.lw")
    before = StoredGraph(path)
    compiled.save(path)
    after = StoredGraph(path)
    path.write_bytes(b"")
    assert Model(before, {}).input_count == 1
    with pytest.raises(lanewise.Error, match="written to after it was loaded"):
        Model(after, {})


MEASURE = """
import re, sys
from lanewise._runtime import Model
from lanewise._stored import StoredGraph

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

before = peak()
Model(StoredGraph(sys.argv[1]), {})
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
def test_loading_does_not_hold_the_file_beside_the_packed_weights(tmp_path):
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    lanewise.compile(export(layers, (torch.ones(1, 1024),))).save(path := tmp_path / "model.lw")
    growth = int(subprocess.check_output([sys.executable, "-c", MEASURE, path]))
    assert growth < 1.4 * path.stat().st_size
