"""Checks which way the library's includes point, in this checkout or the one given."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder may include, besides itself and include/. Each host is a folder of its own.
LAYERS = {
    "include": (),
    "hosts": (),
    "base": (),
    "graph": ("base",),
    "simd": ("base",),
    "fallback": ("base",),
    "partitioner": ("base", "graph"),
    "backend": ("base", "graph", "simd", "fallback", "partitioner"),
}
POOL = Path("base/parallel.h")
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')

# For each file, the project's files that it includes, and on which line.
Includes = dict[Path, dict[Path, int]]


def read(root: Path) -> Includes:
    includes: Includes = {}
    for path in sorted(path for layer in LAYERS for path in (root / layer).rglob("*")):
        if path.suffix not in (".c", ".h", ".cpp", ".inc", ".def", ".S"):
            continue
        headers = includes[path.relative_to(root)] = {}
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if match := INCLUDE.match(line):
                folders = [path.parent] * (match[1] == '"') + [root, root / "include"]
                found = [folder / match[2] for folder in folders if (folder / match[2]).is_file()]
                if found:
                    headers.setdefault(Path(os.path.relpath(found[0], root)), number)
    return includes


def folder_of(path: Path) -> str:
    return "/".join(path.parts[: 2 if path.parts[0] == "hosts" else 1])


def route_to_pool(includes: Includes, path: Path, seen: set[Path]) -> list[Path]:
    """The headers through which `path` reaches the pool's, ending with that one, or none."""
    for header in includes.get(path, {}):
        if header == POOL:
            return [header]
        if header not in seen:
            seen.add(header)
            if rest := route_to_pool(includes, header, seen):
                return [header, *rest]
    return []


def faults(includes: Includes) -> Iterator[str]:
    for path, headers in includes.items():
        own = folder_of(path)
        for header, line in headers.items():
            if folder_of(header) not in (own, "include", *LAYERS[path.parts[0]]):
                yield f"{path}:{line}: {own}/ may not include {header}"
        is_microkernel = "ukernels" in path.parts or path.is_relative_to("simd/vec")
        if is_microkernel and (route := route_to_pool(includes, path, set())):
            steps = " -> ".join(map(str, route))
            yield f"{path}:{headers[route[0]]}: a microkernel may not reach the pool: {steps}"


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]
    includes = read(root)
    if POOL not in includes:
        sys.exit(f"{root} has no {POOL}")
    sys.exit("\n".join(faults(includes)) or None)


if __name__ == "__main__":
    main()
