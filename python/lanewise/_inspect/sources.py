"""Reads the methods of a program, a saved graph or a host's file. Each imports only its needs."""

import contextlib
import importlib.util
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lanewise._inspect.method import Delegate, Method
from lanewise._library import Error, Status
from lanewise._stored import StoredGraph

PathLike = str | os.PathLike[str]


def read(source: Any, data: PathLike | None = None) -> list[Method]:
    """`data` is a .pte's data file, if not those beside it."""
    if not isinstance(source, str | os.PathLike):
        return _from_object(source)
    path = Path(source)
    with path.open("rb") as file:
        start = file.read(8)
    if start[4:6] == b"ET":
        from lanewise._executorch import pte

        files = [Path(data).resolve(strict=True)] if data else sorted(path.parent.glob("*.ptd"))
        return pte.read(path.read_bytes(), map(Path.read_bytes, files))
    if path.suffix.lower() == ".onnx":  # the format has no signature
        from lanewise._inspect import onnx_file

        return onnx_file.read(path)
    if start.startswith(b"PK"):
        return _from_object(_load_exported(path))
    return [Method("forward", [Delegate(StoredGraph(path))], [])]


def read_call(source: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Method]:
    """Calls a result of torch.compile, and gives what ran, with that call's data as examples."""
    from lanewise._dynamo import build, history

    if not any(history.contexts(source)):
        raise TypeError(
            f"only a result of torch.compile takes arguments here, not {type(source).__name__}"
        )
    with build.keeping_arguments(), history.afresh(source):
        source(*args, **kwargs)
        return history.methods(source)


def _is_pickle(path: Path) -> bool:
    """Whether torch.save wrote it."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "data.pkl" for name in archive.namelist())
    return False


def _load_exported(path: Path) -> object:
    if _is_pickle(path):
        raise Error(
            f"{path} is a state dict or a model from torch.save or torch.jit.save, not an exported "
            "program. Export the model with torch.export.export, and use torch.export.save."
        )
    import torch

    if importlib.util.find_spec("torchao"):
        importlib.import_module("torchao.quantization")  # defines a quantized program's operators
    try:
        return torch.export.load(path)
    except Exception as error:  # the reader fails in many ways
        raise Error(f"{path} is not a whole exported program: {error}", Status.DAMAGED) from error


def _from_object(source: Any) -> list[Method]:
    from torch.export import ExportedProgram

    from lanewise._compile import Compiled
    from lanewise._dynamo import history

    if isinstance(source, ExportedProgram):
        return [_from_exported(source)]
    if isinstance(source, Compiled):
        return [Method("forward", [Delegate(source._graph, source._options)], [])]
    if any(history.contexts(source)):
        return history.methods(source)
    if hasattr(source, "executorch_program"):
        from lanewise._compat import data_files
        from lanewise._executorch import pte

        return pte.read(source.buffer, map(bytes, data_files(source)))
    raise TypeError(
        "expected an exported program, a result of torch.compile or a file's path, "
        f"not {type(source).__name__}"
    )


def _from_exported(exported: Any) -> Method:
    from lanewise._compat import pytree
    from lanewise._torch.assumptions import assumptions_of
    from lanewise._torch.plan import plan, regions_of
    from lanewise._torch.program import Program
    from lanewise._torch.region import RegionTranslator

    assumptions = assumptions_of(exported)
    program = Program.from_aten(exported)
    found = plan(program.graph, program.constants(), drops_assertions=True)
    examples = dict(zip(program.inputs, pytree.tree_leaves(exported.example_inputs), strict=False))
    delegates = []
    for region in regions_of(program, found):
        known = [examples[node] for node in region.inputs if node in examples]
        graph = RegionTranslator(assumptions=assumptions).build(region)
        delegates.append(Delegate(graph, {}, known if len(known) == len(region.inputs) else None))
    return Method("forward", delegates, found.leftovers)
