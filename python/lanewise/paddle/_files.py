"""Finds the two files of a model, given one of them, their folder or their prefix."""

from pathlib import Path

from lanewise._library import Error, Status

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # in order of preference
_PARAMETER_SUFFIX = ".pdiparams"
# Paddle 1 gave its files no suffix.
_BARE_NAMES = {"__model__": "__params__", "model": "params"}


def _beside(folder: Path, stem: str, suffix: str) -> Path | None:
    """In any capitals."""
    found = (p for p in sorted(folder.glob("*.*")) if (p.stem, p.suffix.lower()) == (stem, suffix))
    return next(found, None)


def _with_prefix(folder: Path, stem: str) -> Path | None:
    return next(filter(None, (_beside(folder, stem, s) for s in _PROGRAM_SUFFIXES)), None)


def _in_folder(folder: Path) -> Path:
    # A .json file without parameters is likelier to be a configuration.
    stems = {p.stem for p in folder.glob("*.*") if p.suffix.lower() in (".pdmodel", ".pdiparams")}
    programs = [found for stem in sorted(stems) if (found := _with_prefix(folder, stem))]
    programs += [folder / name for name in _BARE_NAMES if (folder / name).is_file()]
    if len(programs) > 1:
        names = ", ".join(program.name for program in programs)
        raise Error(f"{folder} holds several Paddle models, so name one of {names}")
    if not programs:
        raise Error(f"{folder} holds no .pdmodel file, nor a .json with a .pdiparams", Status.IO)
    return programs[0]


def find_program(path: Path) -> Path:
    suffix = path.suffix.lower()
    if suffix in _PROGRAM_SUFFIXES or (path.name in _BARE_NAMES and path.is_file()):
        return path
    stem = path.stem if suffix == _PARAMETER_SUFFIX else path.name
    if found := _with_prefix(path.parent, stem):
        return found
    if path.is_dir():
        return _in_folder(path)
    raise Error(
        f"{path} is not a Paddle model: a .json or .pdmodel file, its folder, or its name without "
        "the suffix"
    )


def find_parameters(program: Path) -> Path:
    """The file need not exist."""
    if program.name in _BARE_NAMES:
        return program.with_name(_BARE_NAMES[program.name])
    found = _beside(program.parent, program.stem, _PARAMETER_SUFFIX)
    return found or program.with_suffix(_PARAMETER_SUFFIX)
