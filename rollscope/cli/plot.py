"""`rollscope plot`."""

import math
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rollscope.atomic import replacing
from rollscope.cli._arguments import CommaSeparated, Flag
from rollscope.core.errors import InputError, require

_FIGURE_FORMATS = (".pdf", ".svg", ".png")


def plot(
    *runs: Path,
    key: str = "episode/return/mean",
    output: Annotated[list[Path] | None, Parameter(negative=())] = None,
    by: CommaSeparated = None,
    at: float | None = None,
    lower_is_better: Flag = False,
    reference: Path | None = None,
    wall_time: Flag = False,
    width: float = 3.25,
    json: Flag = False,
) -> None:
    """Draw the learning curves of stored runs, and rank their settings.

    Example: `rollscope plot runs/sweep runs/baseline --output curves.pdf --output table.tex`

    Args:
        runs: Run folders, metrics.jsonl files, TensorBoard's event files, or folders of runs.
        key: What to draw and rank.
        output: A PDF, SVG or PNG file for the figure, or a .tex, .md or .csv file for the table. May be
            repeated. The default is curves.pdf, or none with --json.
        by: The settings that make a group, or "folder". By default, all that vary but the seed and the env.
        at: The step at which to rank. By default, the last that every run has reached.
        lower_is_better: Rank the lowest score first, as for a loss.
        reference: A YAML or JSON file with the scores that count as 0 and 1 in each env.
        wall_time: Draw the curves against the seconds of training.
        width: The figure's width, in inches. The default fits one column of a paper's two.
        json: Print the ranking as one JSON object.
    """
    from rollscope.core.wording import printable
    from rollscope.runs import table
    from rollscope.runs.envs import read_reference
    from rollscope.runs.loading import check_keys, load
    from rollscope.runs.ranking import ranking_of
    from rollscope.runs.scoring import FAULTY

    outputs, formats = output or [Path("curves.pdf")] * (not json), [*_FIGURE_FORMATS, *table.FORMATS]
    for path in outputs:
        if path.suffix.lower() not in formats:
            raise InputError(f"The name of {path} must end in one of {', '.join(formats)}.")
    if at is not None and not 0 <= at < math.inf:
        raise InputError(f"--at must be a step, not {at}.")
    if not 2 <= width <= 30:
        raise InputError(f"--width must be from 2 to 30 inches, not {width:g}.")
    try:
        scales = read_reference(reference.expanduser()) if reference else None
        loaded, notes = load(runs, [key, FAULTY], needs_times=wall_time)
        check_keys(loaded, [key], runs)
        ranking = ranking_of(
            loaded,
            key,
            by=by and [name.strip() for names in by for name in names.split(",")],
            at=None if at is None else int(at),
            lower_is_better=lower_is_better,
            reference=scales,
        )
    except InputError as error:  # it quotes paths and the files' own text
        raise InputError(printable(str(error))) from None
    ranking.notes[:0] = notes
    print(table.as_json(ranking) if json else table.as_text(ranking))
    for path in (path.expanduser() for path in outputs):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                if (suffix := path.suffix.lower()) in table.FORMATS:
                    draft.write_text(table.FORMATS[suffix](ranking), "utf-8")
                else:
                    draw = require("rollscope.runs.figure", extra="plot").draw
                    draw(ranking, draft, suffix, width, by_time=wall_time)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
        print(f"Wrote {path}", file=sys.stderr if json else sys.stdout)
