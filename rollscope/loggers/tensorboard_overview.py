"""TensorBoard's first screen. It sorts charts by name, so the headlines get copies that sort first."""

import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rollscope.core.host.scores import DIVERGED, outcome_text
from rollscope.core.logger import Outcome
from rollscope.core.records import Table, Video
from rollscope.core.wording import counted
from rollscope.loggers.glossary import BOUNDS, FINAL_SCORE
from rollscope.loggers.trackers import BOUND_NAMES, HEADLINES, SUMMARY_MEMBERS

SECTIONS = _FIRST, _SECOND = "0 overview/", "1 IQM over seeds, between the ends of its 95% interval/"
RANKING_TAG, SCORE_TAG, OUTCOME_TAG = (
    _FIRST + name for name in ("0 best setting", "0 final score", "3 outcome")
)
_NAMES = {
    key: f"{place} {label.replace('/s', ' a second')}"
    for place, (key, label) in zip((1, 2, 4, 5, 6, 7, 8, 9), HEADLINES.items(), strict=True)
}
TAGS = (RANKING_TAG, SCORE_TAG, OUTCOME_TAG, *(part + name for part in SECTIONS for name in _NAMES.values()))

_WIDTH, _LINE_HEIGHT, _LEAST_LINES, _COLUMNS, _RANKED = 624, 38, 8, 40, 6


def copies(keys: Collection[str], member: str) -> Iterator[tuple[str, str]]:
    """Yield the tag and the key of each copy that a seed, a summary or a bound has of these keys."""
    sections = [_FIRST] * (member not in BOUND_NAMES) + [_SECOND] * (member in SUMMARY_MEMBERS)
    return ((section + name, key) for section in sections for key, name in _NAMES.items() if key in keys)


def layout(keys: Collection[str], member: str) -> Mapping[str, Mapping[str, object]]:
    """Lay out the Custom Scalars tab, with a band for each key whose bounds are among the keys."""
    charts: dict[str, dict[str, object]] = {}
    for tag, key in copies(keys, member):
        bounds = [key + bound for bound in BOUNDS]
        is_band = tag.startswith(_SECOND) and bounds[0] in keys
        chart = ["Margin", [tag, *bounds]] if is_band else ["Multiline", [f"^{re.escape(tag)}$"]]
        charts.setdefault(tag[2:].partition("/")[0], {})[HEADLINES[key]] = chart
    return charts


def outcome_card(outcome: Outcome) -> Video:
    seeds = f", the IQM of {outcome.seeds} seeds" * (outcome.seeds > 1)
    lines = [f"Final score{seeds}: {outcome_text(outcome)}", *outcome.headlines]
    if outcome.headlines:
        lines += ["", "The whole diagnosis is in the Text tab."]
    return _card([outcome.group] * bool(outcome.group) + lines)


def ranking_card(outcomes: Sequence[Outcome]) -> Video:
    lines = []
    for env, of_env in groupby(outcomes, lambda outcome: outcome.env):
        best, *others = of_env
        is_tied = bool(others) and others[0].score == best.score
        if best.score is None or best.score == DIVERGED:
            lines += [
                "No setting has a finite final score. A run that was resumed late has one in rollscope plot."
            ]
        else:
            lines += [f"Best{f' in {env}' * bool(env)}{', in a tie' * is_tied}: {best.group}"]
        ranked = enumerate([best, *others][:_RANKED], start=1)
        lines += ["", *(f"{place}. {each.group}: {outcome_text(each)}" for place, each in ranked), ""]
    spread = f"IQM of {counted(outcomes[0].seeds, 'seed')} [95% interval]. " * (outcomes[0].seeds > 1)
    return _card(
        [*lines, f"Return in the last tenth of the steps. {spread}The Text tab has the whole ranking."]
    )


def ranking_table(outcomes: Sequence[Outcome]) -> Table:
    rows = tuple((outcome.group, outcome.seeds, outcome_text(outcome)) for outcome in outcomes)
    return Table(("Setting, best first", "Seeds", "Final score [95% interval]"), rows, FINAL_SCORE)


def _card(paragraphs: Sequence[str]) -> Video:
    """Draw text with its first paragraph in bold, since the first screen shows pictures, but no text."""
    lines = [
        (line, place == 0)
        for place, text in enumerate(paragraphs)
        # The font has no other letters.
        for line in textwrap.wrap(text.encode("ascii", "backslashreplace").decode(), _COLUMNS) or [""]
    ]
    picture = Image.new("RGB", (_WIDTH, _LINE_HEIGHT * (max(len(lines), _LEAST_LINES) + 1)), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(28)
    for row, (line, is_bold) in enumerate(lines):
        weight = 1 if is_bold else 0.4  # the page shrinks pictures without smoothing, which breaks thin lines
        pen.text((10, 20 + row * _LINE_HEIGHT), line, "black", font, stroke_width=weight)
    return Video.of([np.asarray(picture)])
