"""The routes by which cmake/Fetch.cmake finds a source, with local stand-ins for upstream."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

FETCH = Path(__file__).parents[2] / "cmake/Fetch.cmake"


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "sample"
    folder.mkdir()
    (folder / "sample.h").write_text("pinned")
    return folder


@pytest.fixture
def archive(source):
    return Path(shutil.make_archive(source, "gztar", source.parent, source.name))


def fetch(folder, pin, **variables):
    """Returns the header that was fetched, or else CMake's errors."""
    script = folder / "script.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        include("{FETCH}")
        function(_lw_download_from_debian name)
        endfunction()
        lw_pin(sample ARCHIVE sample.tar.gz {pin})
        lw_fetch(sample)
    """)
    environment = os.environ | {"LANEWISE_CACHE": str(folder / "cache"), "LANEWISE_SOURCES": ""}
    done = subprocess.run(
        ["cmake", "-P", script], env=environment | variables, capture_output=True, text=True
    )
    headers = [path.read_text() for path in folder.glob("cache/sources/*/sample.h")]
    assert len(headers) == (done.returncode == 0)
    return headers[0] if headers else " ".join(done.stderr.split())


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_folder_of_archives(tmp_path, archive):
    assert fetch(tmp_path, f"SHA256 {digest(archive)}", LANEWISE_SOURCES=str(tmp_path)) == "pinned"


def test_a_release_archive(tmp_path, archive):
    assert fetch(tmp_path, f"URL {archive.as_uri()} SHA256 {digest(archive)}") == "pinned"


def test_a_changed_archive_is_refused(tmp_path, archive):
    errors = fetch(tmp_path, f"URL {archive.as_uri()} SHA256 {'0' * 64}")
    assert f"has the SHA-256 {digest(archive)}" in errors


def test_a_missing_archive_names_the_remedy(tmp_path):
    errors = fetch(tmp_path, "SHA256 0", LANEWISE_SOURCES=str(tmp_path))
    assert "set LANEWISE_SOURCES to a folder that holds sample.tar.gz" in errors


def test_a_commit_behind_the_tip(tmp_path, source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.check_call(git + step)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (source / "sample.h").write_text("later")
    subprocess.check_call([*git, "commit", "-am", "second"])
    assert fetch(tmp_path, f"GIT {source.as_uri()} COMMIT {commit} SHA256 0") == "pinned"
