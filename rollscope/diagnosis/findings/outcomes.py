"""Findings that say how the return went."""

from collections.abc import Iterator, Mapping

import numpy as np

from rollscope.diagnosis.findings import keys
from rollscope.diagnosis.findings.curves import FAIR_TRIAL_STEPS, Conclusion, RunCurves
from rollscope.diagnosis.verdicts import CannotTell, number

_PRECURSORS = {
    keys.KL: "the approximate KL",
    keys.GRAD_NORM: "the gradient norm",
    keys.CRITIC_LOSS: "the critic's loss",
    keys.ENTROPY: "the entropy",
}


def return_not_finite(run: RunCurves) -> Conclusion | None:
    """Wait for most reports, since a loop may log NaN for one in which no episode ended."""
    broken, reports = run.seed.broken_returns, run.seed.returns
    if broken < 3 or broken <= reports / 2:
        return None
    return Conclusion(
        run.seed.rows[-1].step if run.seed.rows else 0,
        f"The return was not finite in {broken:,} of {reports:,} reports, so the others say little. Look "
        "for a NaN in the rewards. If it only means that no episode ended, leave the key out of those "
        "reports.",
    )


def never_learnt(run: RunCurves, *, has_cause: bool) -> Conclusion | None:
    """Ask for more than a flat return if no cause is known: it may be a slow start, or a solved task."""
    if not run.is_flat:
        return None
    returns = run.returns
    step = int(returns.curve.steps[-1])
    seen = (
        f"The return was {number(returns.start)} at first and {number(returns.end)} by step {step:,}, "
        f"while episodes differ by {number(returns.spread)}."
    )
    if has_cause:
        return Conclusion(
            step, f"{seen} The policy is no better than it was, so mend the cause and run again."
        )
    if returns.creeps_up:
        return None
    if not (run.had_a_fair_trial or run.has_fallen):
        raise CannotTell(f"{FAIR_TRIAL_STEPS:,} steps")
    if not (run.has_no_reward or run.has_fallen or (returns.headroom or 0) > 2 or run.began_untrained):
        raise CannotTell("a sign that a higher return is possible")
    return Conclusion(
        step,
        f"{seen} Usually the reward does not reach the policy's gradient, or is too rare to be found. Check "
        "the reward's sign, the discount and the observations, and try the loop on an easy task.",
    )


def collapsed(run: RunCurves) -> Conclusion | None:
    if run.fall is None:
        return None
    returns = run.returns
    peak, step = int(returns.smooth.argmax()), returns.step_of(run.fall)
    _, first = min(_precursors(run, step), default=(0, ""))
    return Conclusion(
        step,
        f"The return rose from {number(returns.start)} to {number(returns.smooth[peak])} by step "
        f"{returns.step_of(peak):,}, had lost half of that by step {step:,}, and ended at "
        f"{number(returns.end)}. {first}Usually a few large updates destroyed the policy. Go back to the "
        "best checkpoint, and try a lower or annealed learning rate, or fewer epochs.",
    )


def _precursors(run: RunCurves, step: int) -> Iterator[tuple[int, str]]:
    """Say when each signal left its earlier range, in the last reports up to `step`."""
    for key, label in _PRECURSORS.items():
        curve = run.seed.curve(key)
        values = curve.between(last=step)
        settled = len(values) - min(10, len(values) // 2)
        if not settled or (usual := float(np.median(values[:settled][-10:]))) <= 0:
            continue
        for at, value in zip(curve.steps[settled:].tolist(), values[settled:], strict=False):
            if value < usual / 3 if key == keys.ENTROPY else value > 5 * usual:
                change = f"from {number(usual)} to {number(value)} at step {at:,}"
                yield at, f"First to move was {label}, {change}. "


def evaluation_flat(run: RunCurves) -> Conclusion | None:
    training, evaluation = run.returns, run.evaluation
    if evaluation is training:
        raise CannotTell(f"{keys.RETURN}/mean (EPISODES)")
    if evaluation is None or evaluation.reports < 4:
        raise CannotTell(f"4 evaluations ({keys.EVAL_RETURN}/mean)")
    first, last = evaluation.curve.steps[[0, -1]].tolist()
    levels = np.interp([first, last], training.curve.steps[training.width - 1 :], training.smooth)
    gain = levels[1] - levels[0]
    # A greedy policy is often at its best long before the one that explores.
    is_behind = evaluation.end < levels[0] + gain / 2
    was_best = evaluation.is_constant and evaluation.end > 0
    rose = evaluation.gain > min(gain / 4, max(evaluation.spread, 0.1 * abs(evaluation.start)))
    if not training.is_clear(gain, 2) or not is_behind or was_best or rose:
        return None
    return Conclusion(
        last,
        f"Between steps {first:,} and {last:,} the training return rose from {number(levels[0])} to "
        f"{number(levels[1])}, but the evaluation return went from {number(evaluation.start)} to "
        f"{number(evaluation.end)}. Either the policy exploits a shaped reward or the training envs, or "
        "evaluation runs it differently. Check that evaluation gets the latest parameters and observation "
        "normaliser, and try sampling its actions.",
    )


def seed_differs(runs: Mapping[int, RunCurves]) -> tuple[int, Conclusion] | None:
    """Find a seed that has made under half of the progress on which all the others agree."""
    if len(runs) < 3:
        raise CannotTell("3 seeds")
    trends = {seed: run.returns for seed, run in runs.items()}
    worst, *others = sorted(trends, key=lambda seed: trends[seed].end)
    odd, low, high = (trends[seed].end for seed in (worst, others[0], others[-1]))
    gap, progress = low - odd, low - float(np.median([trends[seed].start for seed in others]))
    is_clear = all(trends[seed].is_clear(gap, 2) for seed in others)
    if gap < max(2 / 3 * progress, 3 * (high - low)) or not is_clear:
        return None
    step = int(trends[worst].curve.steps[-1])
    return worst, Conclusion(
        step,
        f"By step {step:,} its return was {number(odd)}, and that of the {len(others)} others from "
        f"{number(low)} to {number(high)}. If they share their settings, these work only with luck, and a "
        "mean over seeds hides it. Run more seeds, and try more exploration or a lower learning rate.",
    )
