"""Reads an .onnx file by having the plugin save the regions that it would run."""

import tempfile
from pathlib import Path

from lanewise._inspect.method import Delegate, Leftover, Method
from lanewise._library import Error, Status
from lanewise._stored import StoredGraph
from lanewise.onnxruntime import InferenceSession


def _leftovers(listing: Path) -> list[Leftover]:
    """The host offers a graph again after inlining functions, so a node may be listed twice."""
    fields = listing.read_bytes().decode(errors="replace").split("\0") if listing.exists() else []
    nodes = zip(fields[0::3], fields[1::3], fields[2::3], strict=False)
    return list({(name, op): Leftover(name, op, why, "") for name, op, why in nodes}.values())


def read(path: Path) -> list[Method]:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("an .onnx file needs ONNX Runtime: pip install onnxruntime") from error
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings.add_session_config_entry("lanewise.inspection", name)
        try:
            InferenceSession(path, settings, threads=1)
        except Exception as error:  # the host's have no common base
            raise Error(f"ONNX Runtime cannot load {path}: {error}", Status.DAMAGED) from error
        files = sorted(folder.glob("*.lw"), key=lambda file: int(file.stem))
        delegates = [Delegate(StoredGraph(file)) for file in files]
        return [Method("forward", delegates, _leftovers(folder / "left.txt"))]
