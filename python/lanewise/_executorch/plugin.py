"""Loads the plugin, which registers LanewiseBackend with ExecuTorch's runtime."""

import ctypes
import importlib
import importlib.metadata

from lanewise import _library

SERIES = "1.6"  # ExecuTorch promises no C++ ABI between minor versions


def load() -> None:
    try:
        version = importlib.metadata.version("executorch")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError("ExecuTorch is missing: pip install 'lanewise[executorch]'") from None
    if version.split(".")[:2] != SERIES.split("."):
        raise ImportError(
            f"Lanewise's plugin is built for ExecuTorch {SERIES}, but {version} is installed: "
            f"pip install 'executorch=={SERIES}.*'"
        )
    path = _library.path("lanewise_executorch")
    if not path.exists():
        raise ImportError(f"Lanewise was built without its ExecuTorch plugin: {path} is missing")
    # This loads the runtime's libraries, wherever the two packages are installed.
    importlib.import_module("executorch.extension.pybindings.portable_lib")
    ctypes.CDLL(str(path))
