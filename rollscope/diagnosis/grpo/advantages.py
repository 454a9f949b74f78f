"""Replay a step's advantages from its rewards, and name the formula that gives them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rollscope.diagnosis.grpo.step import Floats, Indices, Step, centred, group_sums
from rollscope.diagnosis.verdicts import Verdict, departs, matches

_GRPO = "GRPO or DAPO: the group's mean as the baseline, divided by the group's deviation"
_MULTIPLE = "the group's mean as the baseline, times a factor for the whole step"
_GDPO = "GDPO: a weighted sum of components, each standardised within the group"

_TOLERANCE = 0.03  # of the usual advantage, which bfloat16 stays within
_EPSILONS = (1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_MOST_SHOWN = 16


class Advantages:
    """Judges step after step. Several formulas may fit one step, so the closest over all of them is named."""

    def __init__(self) -> None:
        self._closeness: dict[str, float] = defaultdict(float)

    def judge(self, step: Step) -> Verdict | None:
        """Give a verdict, or None where the step has nothing to show."""
        if step.advantages is None:
            return None
        replay = _Replay(step.advantages, step.rewards, step.cut_offs)
        has_signal = _has_signal(step.rewards, step.groups)
        errors = replay.errors(step.groups) if replay.counts.any() else {}
        if errors and not has_signal.any() and min(errors.values()) <= 1:
            return None
        errors = _fitting(errors) or _other_right_readings(step, replay)
        if not errors:
            return _departure(step, replay) if replay.counts.any() else None
        for name, error in errors.items():
            self._closeness[name] += 2 - round(error, 2)
        return matches(max(self._closeness, key=self._closeness.__getitem__))


class _Replay:
    """Compares advantages with what each right formula makes of these rewards."""

    def __init__(self, advantages: Floats, rewards: Floats, cut_offs: Floats) -> None:
        self.advantages, self.rewards = advantages, rewards
        # DAPO leaves out the rollouts that were cut off, by an advantage of 0.
        self.counts = ~np.isnan(rewards) & ~((cut_offs == 1) & (advantages == 0))

    def errors(self, groups: Indices) -> dict[str, float]:
        """Give each right formula's largest error, in tolerances."""
        errors: dict[str, float] = {}
        is_flat = ~_has_signal(self.rewards, groups)
        for name, expected in _right_formulas(self.rewards, groups, self.advantages):
            error = float(self.misses(np.where(is_flat, 0, expected), is_flat).max())
            errors[name] = min(error, errors.get(name, np.inf))
        return errors

    def misses(self, expected: Floats, is_flat: np.ndarray | bool = False) -> Floats:
        """Measure each rollout's error in tolerances."""
        found, usual = self.advantages, np.sqrt(np.mean(expected[self.counts] ** 2))
        if (largest := np.abs(found[self.counts]).max()) >= 3:  # some trainers clip them
            expected = np.clip(expected, -largest, largest)
        # Equal rewards in float32 differ from their mean by rounding, which a small epsilon magnifies.
        allowed = _TOLERANCE * (np.abs(expected) + usual) + np.where(is_flat, 0.15, 1e-6)
        return np.where(self.counts, np.nan_to_num(np.abs(found - expected) / allowed, nan=np.inf), 0)

    def fits(self, expected: Floats) -> bool:
        """Say whether the advantages are a positive multiple of these values."""
        return bool(self.misses(_scaled(expected, self.advantages)).max() <= 1)


def _right_formulas(rewards: Floats, groups: Indices, advantages: Floats) -> Iterator[tuple[str, Floats]]:
    gaps, sizes = centred(rewards, groups), group_sums(1.0 - np.isnan(rewards), groups)
    squares, others = group_sums(gaps**2, groups), np.maximum(sizes - 1, 1)
    left_out = gaps * sizes / others
    deviations = np.sqrt(squares / others), np.sqrt(squares / sizes)
    for deviation in deviations:
        yield from ((_GRPO, gaps / (deviation + epsilon)) for epsilon in _EPSILONS)
    yield "Dr. GRPO: the group's mean as the baseline, with no scaling", gaps
    yield "RLOO: the mean of the group's other rollouts as the baseline", left_out
    for baseline, values in ("the group's mean", gaps), ("the mean of the group's other rollouts", left_out):
        name = f"{baseline} as the baseline, divided by the batch's deviation"
        for spread in np.nanstd(rewards), np.nanstd(values):
            yield name, values / (spread + 1e-8)
            yield name, values / (spread * np.sqrt(len(rewards) / max(len(rewards) - 1, 1)) + 1e-4)
    of_others = np.sqrt(np.maximum(squares - gaps * left_out, 0) / np.maximum(sizes - 2, 1))
    for deviation in *deviations, np.where(of_others > 1e-6 * deviations[0], of_others, 1):  # as in NeMo RL
        yield "RLOO's baseline, divided by the group's deviation", left_out / (deviation + 1e-6)
    yield _MULTIPLE, _scaled(gaps, advantages)


def _fitting(errors: dict[str, float]) -> dict[str, float]:
    """Keep the formulas that fit. One with a free factor is always closest, so it gets the worst mark."""
    return {name: 1 if name == _MULTIPLE else error for name, error in errors.items() if error <= 1}


def _other_right_readings(step: Step, replay: _Replay) -> dict[str, float]:
    advantages, groups = replay.advantages, step.groups
    if replay.counts.any():
        # A prompt that was drawn twice is two groups with one id.
        sizes, order = np.bincount(groups), np.argsort(groups, kind="stable")
        size = sizes.min()
        has_doubles = 1 < size < sizes.max() and not (sizes % size).any()
        if has_doubles and (errors := _fitting(replay.errors(np.argsort(order) // size))):
            return errors
        if np.isnan(step.rewards).any():
            as_zero = _Replay(advantages, np.nan_to_num(step.rewards), step.cut_offs)
            if errors := _fitting(as_zero.errors(groups)):
                return errors
    return _as_gdpo(step, advantages)


def _as_gdpo(step: Step, advantages: Floats) -> dict[str, float]:
    groups = step.groups
    gaps = np.array([centred(scores, groups) for scores in step.components.values()]).reshape(-1, len(groups))
    if not (2 <= len(gaps) <= len(groups) / 8 and np.isfinite(advantages).all() and advantages.any()):
        return {}
    scores = np.nan_to_num([gap / (np.sqrt(group_sums(gap**2, groups)) + 1e-4) for gap in gaps]).T
    weights = np.linalg.lstsq(scores, advantages)[0]
    is_close = np.abs(scores @ weights - advantages).max() < _TOLERANCE * advantages.std()
    return {_GDPO: 0} if is_close and (weights > _TOLERANCE).sum() > 1 else {}


def _departure(step: Step, replay: _Replay) -> Verdict:
    rewards, groups, advantages = step.rewards, step.groups, replay.advantages
    is_flat = ~_has_signal(rewards, groups)
    right = _right_formulas(rewards, groups, advantages)
    formulas = [np.where(is_flat, 0, values) for name, values in right if name != _MULTIPLE]
    expected = min(formulas, key=lambda values: np.minimum(replay.misses(values, is_flat), 10).sum())
    group = int(groups[replay.misses(expected, is_flat).argmax()])
    own = np.flatnonzero(groups == group)[:_MOST_SHOWN]
    cause = _cause(step, replay, groups == group)
    detail = (
        "The advantages are no right function of their own group's rewards. The rewards "
        f"{_listed(rewards[own])} have the advantages {_listed(advantages[own])}, where "
        f"{_listed(expected[own])} would be right. "
    )
    unknown = "No known mistake fits. If this is no method of your own, check the baseline and the scaling."
    counted = np.where(replay.counts, advantages, np.nan)
    is_sure = cause is not None or _reverses_a_group(rewards, counted, groups)
    return departs(detail + (cause or unknown), is_final=is_sure, group=group)


def _cause(step: Step, replay: _Replay, worst: np.ndarray) -> str | None:
    """Name the known mistake that gives these advantages, if one does."""
    rewards, groups, advantages = step.rewards, step.groups, replay.advantages
    is_lost = ~np.isfinite(advantages[worst]).all() or not advantages[worst].any()
    if is_lost and np.isnan(rewards).any():
        return "A missing reward has spoilt the others. Leave it out of the mean and the deviation."
    gaps = centred(rewards, groups)
    variances = group_sums(gaps**2, groups) / np.bincount(groups)[groups]
    for cause, values in (
        ("Their sign is reversed.", -gaps),
        ("Their sign is reversed.", -gaps / (np.sqrt(variances) + 1e-6)),
        ("The baseline is the whole batch's mean, and not the group's.", rewards - np.nanmean(rewards)),
        ("No baseline was subtracted.", rewards),
        ("They are divided by the variance, and not by its root.", gaps / (variances + 1e-6)),
    ):
        if replay.fits(values):
            return cause
    if regrouping := _wrong_groups(groups, replay):
        return regrouping
    with_signal = _Replay(advantages, np.where(_has_signal(rewards, groups), rewards, np.nan), step.cut_offs)
    only_flat_groups_miss = not with_signal.counts.any() or _fitting(with_signal.errors(groups))
    if only_flat_groups_miss or not np.abs(advantages[worst]).max() < 100 * (1 + np.nanmax(np.abs(gaps))):
        return "They were divided by a deviation near zero. Add an epsilon such as 1e-4 to it."
    return None


def _wrong_groups(groups: Indices, replay: _Replay) -> str | None:
    count = len(groups)
    sizes, places = np.bincount(groups), np.arange(count)
    for size in sorted({*sizes.tolist(), *(n for n in range(2, min(count, 129)) if count % n == 0)} - {0, 1}):
        if size < count and _fitting(replay.errors(places // size)):
            truth = "the groups are uneven" if np.ptp(sizes) else f"a prompt has {sizes[0]}"
            truth = "the prompts are tiled or shuffled" if (np.diff(groups) < 0).any() else truth
            return f"Each {size} rollouts in a row were taken for a group, but {truth}."
        if count % size == 0 and (stride := count // size) > 1 and _fitting(replay.errors(places % stride)):
            return f"One rollout in every {stride} was taken for a group, as if the prompts were tiled."
    return None


def _has_signal(rewards: Floats, groups: Indices) -> np.ndarray:
    """Say of each rollout whether its group's rewards differ by more than float32's rounding."""
    spread = np.sqrt(group_sums(centred(rewards, groups) ** 2, groups))
    return spread > 1e-6 * np.sqrt(group_sums(rewards**2, groups))


def _reverses_a_group(rewards: Floats, advantages: Floats, groups: Indices) -> bool:
    """Say whether some rollout is clearly favoured over a better one of its group."""
    order = np.lexsort((advantages, rewards, groups))
    falls = np.diff(advantages[order]) < -0.25 * np.nanstd(advantages)
    return bool((falls & (np.diff(groups[order]) == 0)).any())


def _scaled(values: Floats, advantages: Floats) -> Floats:
    """Multiply the values by the positive factor that brings them closest to the advantages."""
    factor = np.nansum(values * advantages) / np.nansum(values**2)
    return values * (factor if factor > 0 else 1)


def _listed(values: Floats) -> str:
    return f"[{', '.join(f'{value + 0.0:.3g}' for value in values)}]"
