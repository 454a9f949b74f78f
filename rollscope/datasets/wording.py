"""Numbers and users' text, put into words for the terminal and the page."""

from collections.abc import Sequence

from rollscope.core.records import Cell


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a file cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.2f}".rstrip("0").rstrip(".") if 1 <= abs(cell) < 1e15 else f"{cell:.3g}"
    return "" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"


def format_interval(interval: Sequence[float] | None) -> str:
    return " to ".join(map(format_cell, interval or ()))
