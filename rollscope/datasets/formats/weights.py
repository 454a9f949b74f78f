"""Find the weights of reward functions from the advantages that TRL made of their sum.

An advantage is the weighted sum, less its group's mean, divided by 1 or by a deviation plus `_EPSILON`.
"""

from itertools import compress

import numpy as np

from rollscope.diagnosis.grpo.step import Floats, Indices, centred, group_sums

_EPSILON = 1e-4
_TOLERANCE = 0.01


def fit_weights(
    names: list[str], scores: Floats, advantages: Floats, groups: Indices, batches: Indices
) -> tuple[bool, dict[str, float] | None]:
    """Say whether any weights explain the advantages, and give those that are not 0 if only one set does.

    `scores` has a column for each name. A column that never varies within a group does not show its weight.
    """
    gaps = np.array([centred(column, groups) for column in scores.T]).T.reshape(scores.shape)
    varies = np.abs(gaps).max(axis=0, initial=0) > 1e-9 * np.abs(scores).max(axis=0, initial=0)
    if not (varies.any() and np.isfinite(advantages).all() and advantages.any()):
        fits, weights = not (varies.any() or advantages.any()), None
    else:
        fits, weights = _fit(scores[:, varies], gaps[:, varies], advantages, groups, batches)
    if len(names) == 1 or not scores.any():
        return fits, dict.fromkeys(names, 1.0 if weights is None else float(weights[0]))
    if "reward" in names:  # the total in a loop of one's own, but maybe one function among others in TRL
        at = names.index("reward")
        siblings = np.array([name != "reward" and "reward" in name for name in names])
        alone = fit_weights(["reward"], scores[:, [at]], advantages, groups, batches)[0]
        if (alone and not (siblings & ~varies & scores.any(axis=0)).any()) or not (fits or siblings.any()):
            return alone, {"reward": 1.0}
    if weights is None or scores[:, ~varies].any():
        return fits, None
    shown = zip(compress(names, varies), weights.tolist(), strict=True)
    return fits, {name: weight for name, weight in shown if weight}


def _fit(
    scores: Floats, gaps: Floats, advantages: Floats, groups: Indices, batches: Indices
) -> tuple[bool, Floats | None]:
    spread, sizes = _deviations(advantages, groups), np.bincount(groups)[groups]
    has_signal = spread > 1e-6
    if not has_signal.any():
        return False, None
    population = spread * np.sqrt(1 - 1 / sizes)
    by_group = _are_mostly_one(spread[has_signal]) or _are_mostly_one(population[has_signal])
    # The epsilon leaves the advantages' deviation a little under 1, by an amount that tells the rewards' own.
    is_precise = not np.allclose(advantages, advantages.round(5), rtol=2e-7, atol=0)
    if by_group and is_precise and np.median(1 - spread[has_signal]) > 5e-6 and (spread < 1).all():
        divisors = _EPSILON / (1 - spread)
        divisors[~has_signal] = np.median(divisors[has_signal])
        scaled = gaps / divisors[:, None]
        weights, _, rank, _ = np.linalg.lstsq(scaled, advantages)
        if np.linalg.norm(scaled @ weights - advantages) < _TOLERANCE * np.linalg.norm(advantages):
            # Weights in the hundreds mean that some other loop wrote this, with a smaller epsilon.
            weights /= largest if (largest := np.abs(weights).max()) > 50 else 1
            return True, _tidy(weights.astype(float), scaled) if rank == len(weights) else None
    for blocks in [groups] if by_group else [batches, groups]:
        fits, direction = _direction(gaps, advantages, blocks)
        if fits:
            break
    if direction is None or by_group:
        return fits, None if direction is None else _tidy(direction, gaps)
    divisors = _slopes(gaps @ direction, advantages, groups)[has_signal]
    deviations = _deviations(scores @ direction, batches)[has_signal]
    if _are_mostly_one(divisors / deviations):  # scaled by the batch
        gap = np.median(divisors - deviations)
        return True, _tidy(direction * (_EPSILON / gap if is_precise and gap > 2e-6 else 1), gaps)
    is_unscaled = np.ptp(divisors) < _TOLERANCE * np.median(divisors)
    return True, _tidy(direction / (np.median(divisors) if is_unscaled else 1), gaps)


def _direction(gaps: Floats, advantages: Floats, blocks: Indices) -> tuple[bool, Floats | None]:
    """Find the weights, with the largest at 1, that make the rewards proportional in each block."""
    norms = np.linalg.norm(gaps, axis=0)
    rest = (
        np.array([column - _slopes(column, advantages, blocks) * advantages for column in gaps.T]).T / norms
    )
    squares, vectors = np.linalg.eigh(rest.T @ rest)
    if (count := (squares < _TOLERANCE**2).sum()) != 1:
        return bool(count), None
    weights = vectors[:, 0] / norms
    slopes = _slopes(gaps @ weights, advantages, blocks)[advantages != 0]
    if not ((slopes > 1e-9).all() or (slopes < -1e-9).all()):
        return False, None
    return True, weights * np.sign(slopes[0]) / np.abs(weights).max()


def _tidy(weights: Floats, columns: Floats) -> Floats:
    """Round each weight to as few digits as the fit allows, since people set weights such as 0.1."""
    effects = np.abs(weights) * np.linalg.norm(columns, axis=0)
    roundings = np.array([[float(f"{weight:.{digits}g}") for weight in weights] for digits in (1, 2, 3)])
    shortest = np.isclose(roundings, weights, rtol=_TOLERANCE / 2, atol=0).argmax(axis=0)
    return np.where(effects < 2e-3 * effects.max(), 0, np.choose(shortest, roundings))


def _are_mostly_one(values: Floats) -> bool:
    return bool(np.quantile(np.abs(values - 1), 0.8) < _TOLERANCE)


def _deviations(values: Floats, blocks: Indices) -> Floats:
    """Give each row the sample standard deviation of its block."""
    squares = group_sums(centred(values, blocks) ** 2, blocks)
    return np.sqrt(squares / np.maximum(np.bincount(blocks)[blocks] - 1, 1))


def _slopes(values: Floats, advantages: Floats, blocks: Indices) -> Floats:
    """Give each row the least-squares slope of its block's values against the advantages."""
    return group_sums(values * advantages, blocks) / np.maximum(group_sums(advantages**2, blocks), 1e-30)
