"""A ranking as cells and sentences, for the terminal and the figure."""

import math

from rollscope.core.wording import printable
from rollscope.runs.ranking import Ranking

COLUMNS = ("Setting", "Seeds", "IQM", "95% interval", "P(best beats it)")


def rows_of(ranking: Ranking) -> list[tuple[str, ...]]:
    decimals = _decimals(ranking)

    def number(value: float) -> str:
        return f"{value:.4g}" if decimals is None else f"{value:,.{decimals}f}"

    return [
        (
            printable(standing.name),
            str(len(standing.scores)),
            number(standing.score),
            " to ".join(map(number, standing.interval or ())),
            f"{ranking.chance_that_the_best_beats(standing):.2f}" if place else "",
        )
        for place, standing in enumerate(ranking.standings)
    ]


def caption_of(ranking: Ranking) -> str:
    return (
        f"A seed's score is its mean {printable(ranking.key)} over steps {ranking.first_step:,} to "
        f"{ranking.last_step:,}. {'Lower' if ranking.lower_is_better else 'Higher'} is better."
    )


def as_text(ranking: Ranking) -> str:
    rows = [COLUMNS, *rows_of(ranking)]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip() for name, *cells in rows]
    return "\n".join([*lines, "", caption_of(ranking), *map(printable, ranking.notes)])


def _decimals(ranking: Ranking) -> int | None:
    """Enough to tell the seeds apart, as for 1000.2 and 1000.4. None where the scores need exponents."""
    scores = [score for standing in ranking.standings for score in standing.scores.tolist()]
    size = max(map(abs, scores))
    if not 1e-3 <= size < 1e12:
        return None
    spread = max(scores) - min(scores) or size
    return min(max(3 - math.floor(math.log10(spread)), 0), 8)
