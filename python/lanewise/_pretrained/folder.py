"""The folder that an exported model is kept in."""

import dataclasses
import json
import mmap
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from lanewise._library import Error, Status
from lanewise._stored import StoredGraph

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MANIFEST = "lanewise.json"
FORMAT = 1  # of the manifest, and of the graphs' inputs and outputs


@dataclass(frozen=True)
class Recipe:
    """All that an export depends on, beside the checkpoint and the code."""

    weights: str | None
    architecture: str | None
    calibration: tuple[str, ...]

    @property
    def is_quantized(self) -> bool:
        return is_quantized(self.weights)


def is_quantized(weights: str | None) -> bool:
    return weights is not None and weights not in FLOATS


@dataclass(frozen=True)
class Encoding:
    inputs: list[str]
    output_class: str  # module:name
    outputs: dict[str, int | None]  # each field's count of tensors, if it is a tuple


@dataclass(frozen=True)
class Decoding:
    context: int  # the default
    longest: int | None  # past which the graph would be wrong
    has_window: bool
    is_carried: bool  # the keys and values are inputs and outputs, rather than states


@dataclass(frozen=True)
class Manifest:
    architecture: str
    weights: str | None
    files: list[str]
    encoding: Encoding | None
    decoding: Decoding | None

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2)
        replace_file(folder / MANIFEST, text.encode())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT:
                raise Error(
                    f"{path} has format {version}, and this release reads up to {FORMAT}",
                    Status.NEWER_FORMAT,
                )
            for name, part in (("encoding", Encoding), ("decoding", Decoding)):
                fields[name] = fields[name] and part(**fields[name])
            manifest = cls(**fields)
            if any(Path(name).name != name for name in manifest.files):
                raise ValueError("it names a file outside its folder")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(f"{path} is damaged: {error}", Status.DAMAGED) from None
        return manifest


def graph_file(name: str) -> str:
    return f"{name}.lw"


def check_destination(folder: Path) -> None:
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise Error(f"{folder} holds a checkpoint, which an exported model would hide")


def replace_file(path: Path, content: bytes | mmap.mmap) -> None:
    """Readers see the old file or the whole new one, and those who mapped the old one keep it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        Path(staging, path.name).write_bytes(content)
        Path(staging, path.name).replace(path)


class Saved:
    """An open folder. It can still be copied after its files were replaced or deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self._contents = {name: _mapped(folder / name) for name in self.manifest.files}

    def graph(self, name: str) -> StoredGraph:
        return StoredGraph(self.folder / graph_file(name))

    def copy_to(self, folder: Path, context: int | None) -> None:
        """`context` becomes the copy's default."""
        check_destination(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MANIFEST).unlink(missing_ok=True)  # so that no mix of two models ever loads
        for name, content in self._contents.items():
            replace_file(folder / name, content)
        decoding = self.manifest.decoding
        if decoding and context:
            decoding = dataclasses.replace(decoding, context=context)
        dataclasses.replace(self.manifest, decoding=decoding).write(folder)


def _mapped(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return b""
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
