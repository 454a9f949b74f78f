"""A ranking as a table: for the terminal, a paper, a spreadsheet or a program."""

import csv
import io
import json
import math
import re
from collections.abc import Callable

import numpy as np

from rollscope.core.host.scores import first_scored, score_text
from rollscope.core.wording import aligned, printable
from rollscope.runs.ranking import Ranking, Standing

_MOST_ENV_COLUMNS = 5
_FIELDS = ("name", "seeds", "score", "low", "high", "p_best_beats_it")
_LATEX_LETTERS = {letter: f"\\{letter}" for letter in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}


def cells_of(ranking: Ranking) -> list[list[str]]:
    """Return the heading and the rows. Across a few envs, each has a column with the IQM in its own units."""
    envs = list(ranking.scales) if len(ranking.scales) <= _MOST_ENV_COLUMNS else []
    scores = {standing.score for standing in ranking.standings if standing.score is not None}
    digits = next((n for n in range(4, 9) if len({score_text(each, n) for each in scores}) == len(scores)), 4)
    measure = "Normalised IQM" if ranking.scales else "IQM"
    rows = [["Setting", "Seeds", measure, "95% interval", "P(best beats it)", *map(printable, envs)]]
    for standing in ranking.standings:
        chance = ranking.chance_that_the_best_beats(standing)
        rows.append(
            [
                printable(standing.name),
                _seeds_cell(standing),
                _score_cell(standing.score, digits),
                " to ".join(score_text(end, digits) for end in standing.interval or ()),
                "" if chance is None else f"{chance:.2f}",
                *(_score_cell(standing.env_scores.get(env), 4) for env in envs),
            ]
        )
    return rows


def _seeds_cell(standing: Standing) -> str:
    most = max(map(len, standing.by_env.values()))
    diverged = sum(int(np.isneginf(own).sum()) for own in standing.scores.values())
    spread = f"{standing.seeds} to {most}" if most > standing.seeds else str(most)
    return f"{spread} ({diverged} diverged)" if diverged else spread


def _score_cell(score: float | None, digits: int) -> str:
    return "" if score is None else score_text(score, digits) if math.isfinite(score) else "diverged"


def remarks_of(ranking: Ranking) -> list[str]:
    """Return the sentences that go under the table: how it was scored, and then the notes."""
    last, *others = set(ranking.last_steps.values())
    steps = "the last tenth of the steps" if others else f"steps {int(first_scored(last)):,} to {last:,}"
    better = "Lower" if ranking.sign < 0 else "Higher"
    remarks = [f"A seed's score is its mean {ranking.key} over {steps}. {better} is better."]
    if ranking.scales:
        own = "the median first value (or the worst score, if that is worse) and the best seed's score"
        remarks.append(
            f"In each env, 0 and 1 stand for {'the reference scores' if ranking.has_reference else own}:"
        )
    for env, (poor, good) in ranking.scales.items():
        step = f", at step {ranking.last_steps[env]:,}" * bool(others)
        remarks.append(f"  {env}: {score_text(poor)} and {score_text(good)}{step}")
    return [printable(remark) for remark in (*remarks, *ranking.notes)]


def as_text(ranking: Ranking) -> str:
    return "\n".join([aligned(cells_of(ranking), left=[0]), "", *remarks_of(ranking)])


def as_json(ranking: Ranking) -> str:
    groups = []
    for standing in ranking.standings:
        fields, envs = _fields_of(standing, ranking)
        groups.append(dict(zip(_FIELDS, fields, strict=True)) | ({"envs": envs} if envs else {}))
    return json.dumps({"groups": groups, "notes": remarks_of(ranking)}, indent=2)


def _fields_of(standing: Standing, ranking: Ranking) -> tuple[list[object], dict[str, float | None]]:
    """Return the values of `_FIELDS`, and each env's score. A number that is missing or infinite is None."""

    def finite(number: float | None) -> float | None:
        return number if number is not None and math.isfinite(number) else None

    numbers = (
        standing.score,
        *(standing.interval or (None, None)),
        ranking.chance_that_the_best_beats(standing),
    )
    envs = {env: finite(standing.env_scores.get(env)) for env in ranking.scales}
    return [standing.name, standing.seeds, *map(finite, numbers)], envs


def as_csv(ranking: Ranking) -> str:
    def text(cell: object) -> str:
        # An apostrophe keeps a spreadsheet from taking the text for a formula, a number or a date.
        return re.sub(r"^(?=[\s=+\-@\d.])", "'", printable(str(cell)))

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow([*_FIELDS, *map(text, ranking.scales)])
    for standing in ranking.standings:
        (name, *numbers), envs = _fields_of(standing, ranking)
        writer.writerow([text(name), *numbers, *envs.values()])
    return "\ufeff" * (not file.getvalue().isascii()) + file.getvalue()  # without it, Excel misreads UTF-8


def as_markdown(ranking: Ranking) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", cell.strip())

    heading, *rows = [[text(cell) for cell in row] for row in cells_of(ranking)]
    grid = [f"| {' | '.join(row)} |" for row in (heading, ["---", *["---:"] * (len(heading) - 1)], *rows)]
    return "\n".join([*grid, "", *(f"- {text(remark)}" for remark in remarks_of(ranking)), ""])


def as_latex(ranking: Ranking) -> str:
    """Write a `tabular` that needs no package, with the remarks as comments."""
    heading, *rows = cells_of(ranking)

    def number(cell: str) -> str:
        return re.sub(r"-?(inf|\d[\d,.]*(e[-+]\d+)?)", lambda match: f"${_latex_number(match[0])}$", cell)

    lines = [f"% {remark}" for remark in remarks_of(ranking)]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(heading) - 1)}}}", r"\hline"]
    lines += [" & ".join(map(_latex_text, heading)) + r" \\", r"\hline"]
    # In braces, a name that begins with [ or * is no argument of the line break before it.
    lines += [" & ".join([f"{{{_latex_text(name)}}}", *map(number, cells)]) + r" \\" for name, *cells in rows]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""])


def _latex_number(text: str) -> str:
    text = text.replace("inf", r"\infty").replace(",", "{,}")
    return re.sub(r"e([-+]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", text)


def _latex_text(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        if (letter := match[0]) in _LATEX_LETTERS:
            return _LATEX_LETTERS[letter]
        if letter.isascii():  # it would join with the next in a ligature, as in --
            return f"{letter}{{}}"
        # pdfLaTeX stops at most letters beyond ASCII, which XeLaTeX and LuaLaTeX set.
        return rf"\ifdefined\Umathcode {letter}\else[U+{ord(letter):04X}]\fi{{}}"

    return re.sub(r"""[#$%&_{}\\^~<>|"]|([-,'`])(?=\1)|[!?](?=`)|[^ -~À-ÏÑ-Ýß-ïñ-ý]""", escaped, text)


FORMATS: dict[str, Callable[[Ranking], str]] = {".tex": as_latex, ".md": as_markdown, ".csv": as_csv}
