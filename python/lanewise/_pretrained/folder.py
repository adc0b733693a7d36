"""The folder that an exported model is kept in."""

import contextlib
import dataclasses
import json
import mmap
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from lanewise._library import Error, Status
from lanewise._stored import StoredGraph

FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
MANIFEST = "lanewise.json"
FORMAT = 1  # of the manifest, and of the graphs' inputs and outputs
# What a tokenizer or a processor reads. With these, a saved folder stands alone.
COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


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

    def __post_init__(self) -> None:
        if self.context > (self.longest or self.context):
            raise Error(
                f"context is {self.context}, but past {self.longest} tokens this model changes its "
                "RoPE frequencies, which Lanewise does not"
            )


@dataclass(frozen=True)
class Manifest:
    architecture: str
    weights: str | None
    files: list[str]
    encoding: Encoding | None
    decoding: Decoding | None

    def with_context(self, context: int | None) -> "Manifest":
        if not (self.decoding and context):
            return self
        decoding = dataclasses.replace(self.decoding, context=context)
        return dataclasses.replace(self, decoding=decoding)

    def write(self, folder: Path) -> None:
        text = json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2)
        (folder / MANIFEST).write_text(text + "\n")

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
            if not (manifest.encoding or manifest.decoding):
                raise ValueError("it describes neither an encoder nor a decoder")
            if any(Path(name).name != name for name in manifest.files):
                raise ValueError("it names a file outside its folder")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(f"{path} is damaged: {error}", Status.DAMAGED) from None
        return manifest


def graph_file(name: str) -> str:
    return f"{name}.lw"


def _holds_checkpoint(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def is_exported(folder: Path) -> bool:
    """It refuses a folder that may be either a checkpoint or an export."""
    has_manifest, has_checkpoint = (folder / MANIFEST).exists(), _holds_checkpoint(folder)
    if has_manifest and has_checkpoint:
        raise Error(f"{folder} holds both a checkpoint and an exported model; remove one")
    if not has_manifest and not has_checkpoint and any(folder.glob(graph_file("*coder"))):
        raise Error(f"{folder} lacks {MANIFEST}, so it was not saved whole", Status.DAMAGED)
    return has_manifest


def check_destination(folder: Path) -> None:
    if _holds_checkpoint(folder):
        raise Error(f"{folder} holds a checkpoint, which an exported model would hide")


def replace_file(path: Path, content: bytes) -> None:
    """Readers see the old file or the whole new one, and those who mapped the old one keep it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        Path(staging, path.name).write_bytes(content)
        Path(staging, path.name).replace(path)


class Saved:
    """An open folder. It can still be copied after its files were replaced or deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        # The user may have saved another tokenizer here since.
        names = [name for name in self.manifest.files if name not in COMPANIONS]
        names += [name for name in COMPANIONS if (folder / name).exists()]
        self.contents = {name: _content(folder / name) for name in sorted(names)}

    def graph(self, name: str) -> StoredGraph:
        return StoredGraph(self.folder / graph_file(name))

    def copy_to(
        self, folder: Path, context: int | None, amend: Callable[[Path], None] = lambda _: None
    ) -> None:
        """`context` becomes the copy's default. `amend` may rewrite files in the folder it gets.

        A model that `folder` holds stays until all of this one is written.
        """
        check_destination(folder)
        manifest = dataclasses.replace(self.manifest.with_context(context), files=[*self.contents])
        earlier: list[str] = []
        with contextlib.suppress(Error, OSError):
            earlier = Manifest.read(folder).files
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            for name, content in self.contents.items():
                Path(staging, name).write_bytes(content)
            amend(Path(staging))
            manifest.write(Path(staging))
            # The manifest goes first and comes last, so that no mix of two models ever loads.
            for name in (MANIFEST, *earlier):
                (folder / name).unlink(missing_ok=True)
            for name in (*self.contents, MANIFEST):
                Path(staging, name).replace(folder / name)


def _content(path: Path) -> bytes | mmap.mmap:
    """Only a graph is mapped, since transformers rewrites the other files in place."""
    if path.suffix != ".lw" or path.stat().st_size == 0:
        return path.read_bytes()
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
