"""Numbers and users' text, put into words for the terminal and the page."""

from collections.abc import Container, Sequence

from rich.cells import cell_len

from rollscope.core.records import Cell


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, so that a file cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def encodable(text: str) -> str:
    """Spell out lone surrogates, which come from broken file names and JSON and have no UTF-8 form."""
    return text.encode(errors="backslashreplace").decode()


def aligned(rows: Sequence[Sequence[str]], *, left: Container[int]) -> str:
    """Lay out rows of text in columns. Those with an index in `left` are flush left, the others right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column in left else gap + cell

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in rows)


def format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return _rounded(cell)
    return "" if cell is None else printable(cell) if isinstance(cell, str) else f"{cell:,}"


def _rounded(number: float) -> str:
    """Round a number, but never to a whole one that it is not: 0.9996 must not read as full marks."""
    for more in range(10):
        is_plain = 1 <= abs(number) < 1e15
        text = f"{number:,.{2 + more}f}".rstrip("0").rstrip(".") if is_plain else f"{number:.{3 + more}g}"
        if "." in text or "e" in text or float(text.replace(",", "")) == number:
            break
    return text


def format_interval(interval: Sequence[float] | None) -> str:
    return " to ".join(map(format_cell, interval or ()))
