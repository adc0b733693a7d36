"""Plain-text layout."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numbers: int = 0) -> list[str]:
    """Lines with aligned columns. The first `numbers` columns are flush right."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = ">" * numbers + "<" * (len(widths) - numbers)
    return ["  " + "  ".join(map("{:{}{}}".format, row, aligns, widths)).rstrip() for row in cells]


def printable(text: str) -> str:
    """Names come from the model's file, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)
