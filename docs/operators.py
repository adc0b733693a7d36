"""Rewrites the table in operators.md from the translations that the package registers."""

import re
import sys
from collections import defaultdict
from pathlib import Path

from lanewise._aten.registry import TRANSLATIONS

PAGE = Path(__file__).with_suffix(".md")
GENERATED = re.compile(r"(?<=<!-- make operators-doc -->\n).*(?=<!-- end -->)", re.DOTALL)


def table() -> str:
    """A row for each module of translations, headed by its docstring's first line."""
    kinds: dict[str, set[str]] = defaultdict(set)
    for name, translation in TRANSLATIONS.items():
        function = getattr(translation.function, "func", translation.function)
        kind = str(sys.modules[function.__module__].__doc__).splitlines()[0].removesuffix(".")
        namespace, operator, *_ = name.split(".")
        kinds[kind].add(operator if namespace == "aten" else f"{namespace}::{operator}")
    rows = [
        f"| {kind} | {' '.join(f'`{name}`' for name in sorted(names))} |\n"
        for kind, names in sorted(kinds.items())
    ]
    return "".join(["| kind | operators |\n", "|---|---|\n", *rows])


def current_page() -> str:
    return GENERATED.sub(lambda _: table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
