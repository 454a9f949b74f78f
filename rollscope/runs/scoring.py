"""The step at which the runs of one env are compared, and each seed's score there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollscope.core.errors import InputError
from rollscope.core.host.scores import DIVERGED, RETURN, final_score
from rollscope.runs.groups import Seed, listed
from rollscope.runs.run import Curve, Run, joined

FAULTY = "episode/faulty"
_REACHED = 0.99  # a run that ends after whole updates may fall a little short of a round number


@dataclass(frozen=True)
class Scored:
    """One seed. Its curve and score are signed so that higher is better, and are -inf once it diverged."""

    run: Run
    group: str
    curve: Curve
    score: float


def scored(
    seeds: Sequence[Seed], key: str, sign: int, at: int | None, notes: list[str]
) -> tuple[list[Scored], int]:
    """Score the runs of one env at the step `at`, or else at the last that all of them reach.

    Each run that is left out, or that moves that step, is named in `notes`.
    """
    longest = max(seed.run.last_step for seed in seeds)
    if at is not None and longest < _REACHED * at:
        where = f" of {seeds[0].env}" * bool(seeds[0].env)
        raise InputError(f"No run{where} reaches step {at:,}. The longest ends at step {longest:,}.")
    curves, lacking, short = [], [], []
    for seed in seeds:
        curve = _curve_of(seed.run, key, sign, longest)
        if not curve.steps.size:
            lacking.append(seed.run.name)
        elif seed.is_superseded or (curve.values[-1] > DIVERGED and _ends_early(seed, seeds, longest, at)):
            short.append(f"{seed.run.name} (step {seed.run.last_step:,})")
        else:
            curves.append((seed, curve))
    whole = [seed.run for seed, curve in curves if curve.values[-1] > DIVERGED]
    shortest = min(whole, key=lambda run: run.last_step, default=None)
    last = at if at is not None else shortest.last_step if shortest else longest
    if at is None and shortest and last < 0.9 * longest:
        notes.append(
            f"{shortest.name} ends at step {last:,}, and the longest run at {longest:,}. "
            "All are scored where the shortest ends. Choose another step with --at."
        )
    result = []
    for seed, curve in curves:
        finite = curve.where(curve.values > DIVERGED)
        if not finite.steps.size or (curve.values[-1] == DIVERGED and curve.steps[-1] <= last / _REACHED):
            notes.append(f"{seed.run.name} diverged at step {curve.steps[-1]:,}, and counts as the worst.")
            result.append(Scored(seed.run, seed.group, curve, DIVERGED))
        elif finite.steps[0] > last:
            lacking.append(seed.run.name)
        else:
            if curve.values[-1] == DIVERGED:
                notes.append(f"{seed.run.name} diverged at step {curve.steps[-1]:,}, after it was scored.")
            result.append(Scored(seed.run, seed.group, curve, final_score(*finite, last)))
    if short:
        notes.append(f"Left out, as they ended early: {', '.join(short)}.")
    if lacking:
        notes.append(f"Left out, for want of {key} by step {last:,}: {listed(lacking)}.")
    return result, last


def _curve_of(run: Run, key: str, sign: int, longest: int) -> Curve:
    """Return the finite values and, if the run did not come back from NaN, one of -inf where that began."""
    pieces = [Curve(run.clock.steps[:0], np.zeros(0))]
    if key == RETURN and FAULTY in run.curves:  # episodes whose rewards are not finite have no return
        steps = run.curves[FAULTY].steps[run.curves[FAULTY].values > 0]
        pieces.append(Curve(steps, steps * math.nan))
    curve = joined([*pieces, run.curves.get(key, pieces[0])])
    finite = curve.where(np.isfinite(curve.values))
    broken = curve.steps[curve.steps > finite.steps.max(initial=-1)].tolist()
    if "nonfinite" in run.alarms and run.last_step < _REACHED * max(longest, run.total_steps or 0):
        broken.append(run.alarms["nonfinite"][0])  # the alarm stopped it before its returns could show it
    if not broken:
        return Curve(finite.steps, sign * finite.values)
    steps, values = finite.where(finite.steps < broken[0])
    return Curve(np.append(steps, broken[0]), np.append(sign * values, DIVERGED))


def _ends_early(seed: Seed, seeds: Sequence[Seed], longest: int, at: int | None) -> bool:
    """Tell whether a run falls short of `at`, or else is too short for all to be cut to its length."""
    if at is not None:
        return seed.run.last_step < _REACHED * at
    siblings = (other.run.last_step for other in seeds if other.group == seed.group)
    return seed.run.last_step < max(*siblings, min(seed.run.total_steps or 0, longest)) / 2
