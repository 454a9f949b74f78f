"""Judge what a task's rewards say about training on it."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollscope.datasets.config import MIN_ROLLOUTS

Verdict = Literal["mixed", "always_passes", "always_fails", "constant", "too_few"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)


def passes(rewards: ArrayLike, threshold: float) -> NDArray[np.bool_]:
    """Say whether each reward reaches the threshold, or misses it only by rounding."""
    return (np.asarray(rewards) >= threshold) | same(rewards, threshold)


def same(first: ArrayLike, second: ArrayLike) -> NDArray[np.bool_]:
    """Say whether rewards differ by no more than rounding, as `0.1 + 0.2` and `0.3` do."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(first - second)
        if not ((gap > 0) & (gap < 1e-6 * (1 + np.abs(first)))).any():
            return gap == 0
        return gap <= np.maximum(_rounding(first), _rounding(second))


def _rounding(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Bound each value's rounding. A whole number has none, and one that fits float32 probably has its."""
    relative = np.where(values.astype(np.float32) == values, 2.5e-7, 1e-12)
    return np.where(values == np.rint(values), 0, relative * np.abs(values) + 1e-15)


def judge(
    count: ArrayLike, low: ArrayLike, high: ArrayLike, threshold: float | None, min_count: int = MIN_ROLLOUTS
) -> NDArray[np.intp]:
    """Give each task's verdict, as an index into `VERDICTS`, from its count and its range of rewards."""
    rules: dict[Verdict, NDArray[np.bool_]] = {"too_few": np.asarray(count) < min_count}
    if threshold is None:
        rules["constant"] = same(low, high)
    else:
        rules["always_passes"] = passes(low, threshold)
        rules["always_fails"] = ~passes(high, threshold)
    return np.select(list(rules.values()), list(map(VERDICTS.index, rules)), VERDICTS.index("mixed"))


def verdict_counts(verdicts: NDArray[np.intp]) -> dict[Verdict, int]:
    return dict(zip(VERDICTS, np.bincount(verdicts, minlength=len(VERDICTS)).tolist(), strict=True))
