"""Print text that comes from plugins and users, without letting it steer the terminal."""

from collections.abc import Sequence


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def say_table(rows: Sequence[Sequence[object]]) -> None:
    """Aligned columns that are never wrapped, so that `grep` finds whole rows."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
