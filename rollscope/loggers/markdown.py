"""Markdown that TensorBoard shows as the text it was given: no emphasis, links, images or tags."""

import re

from rollscope.core.records import Cell, Table

# Character references pass through Markdown untouched, where backslashes cover only some of its syntax.
_REFERENCES = {ord(char): f"&#{ord(char)};" for char in "\\`*_[]()<>#+-.!|&~="} | {ord("\n"): "<br>"}


def escaped(text: str) -> str:
    """Write running text, which wraps."""
    return "\n".join(text.strip().splitlines()).translate(_REFERENCES)


def verbatim(text: str) -> str:
    """Write a block that keeps its spaces and line breaks."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}\n{text}\n{fence}"


def table(source: Table) -> str:
    rows = [map(escaped, source.columns), ["---"] * len(source.columns)]
    rows += [map(_cell, row) for row in source.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{grid}\n\n{escaped(source.note)}".rstrip()


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return escaped(cell)
    if cell is None:
        return ""
    return f"{cell:.6g}" if isinstance(cell, float) else escaped(str(cell))
