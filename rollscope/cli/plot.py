"""`rollscope plot`."""

import math
from pathlib import Path

from rollscope.cli._arguments import CommaSeparated, Flag
from rollscope.core.errors import InputError


def plot(
    *runs: Path,
    key: str = "episode/return/mean",
    output: Path = Path("curves.pdf"),
    by: CommaSeparated = None,
    at: float | None = None,
    lower_is_better: Flag = False,
) -> None:
    """Draw the learning curves of stored runs, and rank their settings.

    Example: `rollscope plot runs/sweep --output ranking.pdf`

    Args:
        runs: Run folders, metrics.jsonl files, or folders of runs.
        key: What to draw and rank.
        output: A PDF, SVG or PNG file.
        by: The settings that make a group, or "folder". By default, all that vary but the seed.
        at: The step at which to rank. By default, the last that every run has reached.
        lower_is_better: As for a loss.
    """
    from rollscope.core.wording import printable
    from rollscope.runs.figure import check_output, draw
    from rollscope.runs.ranking import ranking_of
    from rollscope.runs.ranking_text import as_text
    from rollscope.runs.tables import read_tables

    check_output(output)
    if at is not None and not 0 <= at < math.inf:
        raise InputError(f"--at must be a step, not {at}.")
    settings = by and [name.strip() for names in by for name in names.split(",")]
    try:
        step = None if at is None else int(at)
        ranking = ranking_of(
            read_tables(runs, [key]), key, by=settings, at=step, lower_is_better=lower_is_better
        )
    except InputError as error:  # it quotes paths and the files' own text
        raise InputError(printable(str(error))) from None
    print(as_text(ranking))
    draw(ranking, output.expanduser())
    print(f"Wrote {output}")
