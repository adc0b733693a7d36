import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = Path(__file__).with_name("job.py")


@pytest.fixture
def libraries(wheel_environment):
    (folder,) = wheel_environment.glob("lib/python*/site-packages/lanewise/lib")
    return folder


def test_wheel_installs_without_a_compiler_and_runs(run, wheel_environment, exported):
    assert "linear" in run(
        wheel_environment / "bin/lanewise", "explain", "--json", exported / "model.lw"
    )


def test_sdist_installs_and_runs(run, install, sdist, tmp_path):
    environment = install("from-sdist", sdist.as_uri())
    run(environment / "bin/python", JOB, "torch-first", tmp_path / "files")


def test_git_url_installs_and_runs(run, install, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    # An older pip wants a host in a named requirement's URL.
    url = ROOT.as_uri().replace("file://", "git+file://localhost")
    environment = install("from-git", url)
    run(environment / "bin/python", JOB, "lanewise-first", tmp_path / "files")


def test_another_executorch_version_gets_a_message(run, wheel_environment, tmp_path):
    (tmp_path / "executorch-1.5.0.dist-info").mkdir()
    (tmp_path / "executorch-1.5.0.dist-info/METADATA").write_text(
        "Name: executorch\nVersion: 1.5.0"
    )
    python = wheel_environment / "bin/python"
    errors = run(python, "-c", "import lanewise.executorch", fails=True, PYTHONPATH=str(tmp_path))
    assert "built for ExecuTorch 1.6, but 1.5.0 is installed" in errors


def test_wheel_holds_the_licences(wheel):
    pinned = set(re.findall(r"lw_pin\((\w+)", (ROOT / "third_party/pins.cmake").read_text()))
    assert "xnnpack" in pinned
    with zipfile.ZipFile(wheel) as archive:
        for name in pinned - {"cmocka", "simde"}:  # those serve only the tests
            assert b"Copyright" in archive.read(f"lanewise/share/licenses/lanewise/{name}.txt")


def test_libraries_name_no_folder_of_the_build(libraries, workspace):
    shared = [library for library in libraries.glob("liblanewise*") if library.suffix != ".a"]
    assert len(shared) == 3
    for library in shared:
        content = library.read_bytes()
        assert bytes(workspace) not in content
        assert b"/lanewise/sources/" not in content


def global_names(library):
    dynamic = ["-D"] if library.suffix == ".so" else []
    listing = subprocess.check_output(["nm", "-gP", *dynamic, library], text=True)
    symbols = [line.split() for line in listing.splitlines() if not line.endswith(":")]
    prefix = "_" if sys.platform == "darwin" else ""
    return {line[0].removeprefix(prefix) for line in symbols if line and line[1] not in "Uwv"}


def test_only_the_public_functions_and_those_of_bench_are_exported(libraries):
    declared = {
        declaration.split("(")[0].split()[-1].lstrip("*")
        for header in [*(ROOT / "include").glob("*.h"), ROOT / "backend/tuning/bench.h"]
        for declaration in header.read_text().split("\nLW_API ")[1:]
    }
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    assert global_names(libraries / f"liblanewise{suffix}") == declared
    assert global_names(libraries / "liblanewise.a") == declared
    provider = global_names(libraries / f"liblanewise_onnxruntime{suffix}")
    assert provider == {"CreateEpFactories", "ReleaseEpFactory"}
    plugin = global_names(libraries / f"liblanewise_executorch{suffix}")
    assert [name for name in plugin if not name.startswith("lw_")] == []
