"""Argument types that the commands share. They import nothing heavy, so that `--help` stays quick."""

from typing import Annotated

from cyclopts import Parameter


def _refuse_options(_: object, value: str | tuple[str, ...] | None) -> None:
    """Refuse a mistyped option, which would pass as a file name since `-` is allowed."""
    for name in (value,) if isinstance(value, str) else value or ():
        if name.startswith("-") and name != "-":
            raise ValueError(f"Unknown option {name}.")


FileOrStdin = Parameter(allow_leading_hyphen=True, validator=_refuse_options)
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
Repeated = Annotated[tuple[str, ...], Parameter(negative=())]
CommaSeparated = Annotated[list[str] | None, Parameter(negative=())]
