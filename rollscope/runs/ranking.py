"""The settings in order, within one env or across several."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.host.scores import DIVERGED, estimate, merit
from rollscope.runs.envs import Scale, reference_of
from rollscope.runs.groups import grouped, listed
from rollscope.runs.run import Run
from rollscope.runs.scoring import Scored, scored


@dataclass(frozen=True)
class Standing:
    """One setting's place in a ranking.

    Attributes:
        by_env: Its seeds in each env that it has.
        scores: The seeds' scores, normalised if the ranking is, and signed so that higher is better.
        score: Their IQM, in the key's own units unless it is normalised. It is infinite if too many seeds
            diverged, and None if the setting lacks an env.
        interval: Its 95% interval, which takes two seeds in each env.
        env_scores: If the ranking is normalised, the IQM in each env, in the key's own units.
    """

    name: str
    by_env: dict[str, list[Scored]]
    scores: dict[str, np.ndarray]
    score: float | None
    interval: tuple[float, float] | None
    env_scores: dict[str, float]

    @property
    def seeds(self) -> int:
        """Count the seeds in the env that has fewest."""
        return min(map(len, self.by_env.values()))

    def shares_above(self, thresholds: np.ndarray) -> np.ndarray:
        """Return the performance profile: the share of seeds above each threshold. Envs weigh the same."""
        return np.mean(
            [np.greater.outer(own, thresholds).mean(axis=0) for own in self.scores.values()], axis=0
        )


@dataclass(frozen=True)
class Ranking:
    """The settings, best first.

    Attributes:
        sign: -1 if lower is better, and otherwise 1.
        last_steps: For each env, the step at which it is scored.
        scales: For each env, the scores that count as 0 and 1. It is empty if scores are not normalised.
        has_reference: Whether the user gave those.
    """

    key: str
    sign: int
    last_steps: dict[str, int]
    scales: dict[str, Scale]
    has_reference: bool
    standings: list[Standing]
    notes: list[str]

    def chance_that_the_best_beats(self, other: Standing) -> float | None:
        """Return the probability of improvement, for any env and a seed of each. A tie counts half."""
        best = self.standings[0]
        if other is best or other.score is None:
            return None
        pairs = (np.meshgrid(best.scores[env], other.scores[env]) for env in self.last_steps)
        return float(np.mean([((ours > theirs) + (ours == theirs) / 2).mean() for ours, theirs in pairs]))


def ranking_of(
    runs: Sequence[Run],
    key: str,
    *,
    by: Sequence[str] | None = None,
    at: int | None = None,
    lower_is_better: bool = False,
    reference: Mapping[str, Scale] | None = None,
) -> Ranking:
    """Rank the settings by their final score in `key`, taken at the step `at` if that is given."""
    sign, grouping = -1 if lower_is_better else 1, grouped(runs, by)
    notes, envs = [*grouping.ambiguities], defaultdict(list)
    for seed in grouping.seeds:
        envs[seed.env].append(seed)
    if len(envs) > 1 and "" in envs:
        unknown = listed(seed.run.source for seed in envs.pop(""))
        notes.append(f"Left out, as neither their settings nor their folders name an env: {unknown}.")

    groups: defaultdict[str, dict[str, list[Scored]]] = defaultdict(dict)
    last_steps = {}
    for env in sorted(envs):
        seeds, last_step = scored(envs[env], key, sign, at, notes)
        for each in seeds:
            groups[each.group].setdefault(env, []).append(each)
            last_steps[env] = last_step
    if not groups:
        raise InputError(f"No run can be ranked by {key!r}. Name one key, and no pattern. {notes[-1]}")
    whole = {name: by_env for name, by_env in groups.items() if len(by_env) == len(last_steps)}
    for name in (name for name in groups if name not in whole):
        lacked = listed(env for env in last_steps if env not in groups[name])
        notes.append(f"{name} has no run of {lacked}, so it has no score across the envs.")

    scales = {}
    for env in last_steps if len(last_steps) > 1 or reference is not None else ():
        seeds = [seed for by_env in (whole or groups).values() for seed in by_env.get(env, ())]
        scales[env] = _own_scale(seeds, sign) if reference is None else reference_of(env, reference, sign)
    standings = [_standing(name, by_env, scales, sign, name in whole) for name, by_env in groups.items()]
    standings.sort(key=lambda each: (len(each.by_env), merit(*_pooled(each.scores))), reverse=True)
    notes = list(dict.fromkeys([*notes, *grouping.assumptions]))
    return Ranking(key, sign, last_steps, scales, reference is not None, standings, notes)


def _own_scale(seeds: Sequence[Scored], sign: int) -> Scale:
    """Scale from the runs' first values to the best score, so that noise among solved runs stays small."""
    if not (sound := [seed for seed in seeds if seed.score > DIVERGED]):
        return 0, sign
    scores, starts = [seed.score for seed in sound], sorted(float(seed.curve.values[0]) for seed in sound)
    return sign * min(*scores, starts[len(starts) // 2]), sign * max(scores)


def _standing(
    name: str, by_env: dict[str, list[Scored]], scales: Mapping[str, Scale], sign: int, is_whole: bool
) -> Standing:
    scores = {env: np.array([seed.score for seed in seeds]) for env, seeds in by_env.items()}
    env_scores = {env: sign * estimate(scores[env].tolist())[0] for env in scales if env in scores}
    for env in env_scores:
        poor, good = (sign * end / 2 for end in scales[env])  # halves, so that no difference overflows
        scores[env] = (scores[env] / 2 - poor) / (good - poor or 1)
    score, interval = estimate(*_pooled(scores)) if is_whole else (None, None)
    if score is not None and sign < 0 and not scales:
        score, interval = -score, interval and (-interval[1], -interval[0])
    return Standing(name, by_env, scores, score, interval, env_scores)


def _pooled(scores: Mapping[str, np.ndarray]) -> tuple[list[float], list[int] | None]:
    """Return all the scores and, if there are several envs, the index of each one's env."""
    envs = [index for index, own in enumerate(scores.values()) for _ in own]
    return np.concatenate([*scores.values()]).tolist(), envs if len(scores) > 1 else None
