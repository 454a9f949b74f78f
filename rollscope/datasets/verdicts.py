"""What a task's rewards say about training on it."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

Verdict = Literal["mixed", "always_passes", "always_fails", "constant", "too_few"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)

MIN_ROLLOUTS = 2
"""One rollout cannot show whether rewards vary."""


def judge(
    count: ArrayLike, low: ArrayLike, high: ArrayLike, threshold: float | None, min_count: int = MIN_ROLLOUTS
) -> NDArray[np.intp]:
    """Each task's verdict, as an index into `VERDICTS`, from its count and its lowest and highest reward."""
    count, low, high = np.asarray(count), np.asarray(low), np.asarray(high)
    rules: dict[Verdict, NDArray[np.bool_]] = {"too_few": count < min_count}
    if threshold is None:
        rules["constant"] = low == high
    else:
        rules["always_passes"] = low >= threshold
        rules["always_fails"] = high < threshold
    return np.select(list(rules.values()), list(map(VERDICTS.index, rules)), VERDICTS.index("mixed"))


def verdict_counts(verdicts: NDArray[np.intp]) -> dict[Verdict, int]:
    return dict(zip(VERDICTS, np.bincount(verdicts, minlength=len(VERDICTS)).tolist(), strict=True))
