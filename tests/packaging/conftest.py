"""Builds the distributions and installs them outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEVELOPER = f"-DLANEWISE_DEVELOPER={os.environ.get('DEVELOPER', 'OFF')}"
NO_COMPILER = {"CC": "false", "CXX": "false"}


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return tmp_path_factory.mktemp("packaging")


@pytest.fixture(scope="session")
def run(workspace):
    """Runs a command away from the checkout, and gives its output, or its errors if it `fails`."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["TMPDIR"] = str(workspace)
    if shutil.which("ccache"):
        # With the options and the depth of the Makefile's tree, these builds reuse its objects.
        environment |= {
            "CMAKE_C_COMPILER_LAUNCHER": "ccache",
            "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
            "CCACHE_BASEDIR": str(workspace),
            "CCACHE_NOHASHDIR": "1",
            "CC": os.environ.get("CC", "cc"),
            "SKBUILD_BUILD_DIR": "build/native",
            "CMAKE_ARGS": DEVELOPER,
        }

    def run(*command, fails=False, **variables):
        done = subprocess.run(
            command, cwd=workspace, env=environment | variables, capture_output=True, text=True
        )
        assert done.returncode == fails, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        return done.stderr if fails else done.stdout

    return run


@pytest.fixture(scope="session")
def sdist(run, workspace):
    build = "import os, sys, scikit_build_core.build as b; os.chdir(sys.argv[1]); "
    run(sys.executable, "-c", build + "b.build_sdist(sys.argv[2])", ROOT, workspace)
    (path,) = workspace.glob("lanewise-*.tar.gz")
    return path


@pytest.fixture(scope="session")
def wheel(run, workspace, sdist):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist)
    (path,) = workspace.glob("lanewise-*.whl")
    return path


@pytest.fixture(scope="session")
def install(run, workspace):
    """Installs a requirement into a new environment, and returns that environment's folder."""

    def install(name, requirement, **variables):
        folder = workspace / name
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        # PyTorch and ExecuTorch are gigabytes, so they are borrowed from this environment.
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
        pip = [folder / "bin/python", "-m", "pip", "install", "--no-cache-dir"]
        run(*pip, f"lanewise[executorch] @ {requirement}", **variables)
        return folder

    return install


@pytest.fixture(scope="session")
def wheel_environment(install, wheel):
    return install("from-wheel", wheel.as_uri(), **NO_COMPILER)


@pytest.fixture(scope="session")
def exported(run, workspace, wheel_environment):
    """The folder into which the installed wheel exported the files of job.py."""
    job = Path(__file__).with_name("job.py")
    python = wheel_environment / "bin/python"
    run(python, job, "lanewise-first", workspace / "exported", **NO_COMPILER)
    return workspace / "exported"


@pytest.fixture(scope="session")
def cmake_prefix(run, workspace, sdist):
    """Where plain CMake, with no Python package in sight, installed the C library."""
    with tarfile.open(sdist) as archive:
        archive.extractall(workspace / "plain", filter="data")
    (source,) = (workspace / "plain").iterdir()
    options = ["-G", "Ninja", DEVELOPER, "-DCMAKE_DISABLE_FIND_PACKAGE_executorch=ON"]
    run("cmake", "-S", source, "-B", source / "build/native", *options)
    run("cmake", "--build", source / "build/native")
    run("cmake", "--install", source / "build/native", "--prefix", workspace / "prefix")
    shutil.rmtree(source)
    return workspace / "prefix"
