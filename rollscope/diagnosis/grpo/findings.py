"""What the curves of a run's groups show: a reward that is hacked, lengths that run away, or no signal."""

import re
from typing import NamedTuple

import numpy as np

from rollscope.diagnosis.findings import group_keys as keys
from rollscope.diagnosis.findings.curves import LEAST_REPORTS, Conclusion, RunCurves
from rollscope.diagnosis.findings.history import Curve, Seed
from rollscope.diagnosis.verdicts import CannotTell, number

STAGE_NEEDS = {
    "rollout": "needs the completions, their lengths or log_probs",
    "advantages": "needs advantages, in groups whose rewards differ",
    "ratio": "needs log_probs and sampler_log_probs",
}

_BETTER_LOW = re.compile(
    r"(^|_)(penal|(over)?long|len|trunc|err|fail|time|num|turn|token|tool|invalid|cost|kl|rep)"
)
_STARTS = (0, 0.25, 0.5)
"""A run may learn first and go wrong later, so changes are measured from these shares of it to its end."""


class Change(NamedTuple):
    """A curve's mean over a tenth of the run, and over its last tenth. `luck` is what noise could explain."""

    before: float
    after: float
    luck: float

    def rose(self, by: float = 0) -> bool:
        return self.after - self.before > max(by, self.luck)

    def fell(self, by: float = 0) -> bool:
        return self.before - self.after > max(by, self.luck)

    def __str__(self) -> str:
        return f"from {number(self.before)} to {number(self.after)}"


def change_of(curve: Curve, start: float = 0, errors: float = 4, width: float = 0.1) -> Change:
    if len(curve.values) < 2:
        return Change(np.nan, np.nan, np.nan)
    early, late = curve.part(start, start + width), curve.part(0.9, 1)
    noise = np.abs(np.diff(curve.values)).mean() * np.sqrt(np.pi) / 2  # a sudden change hardly moves it
    luck = errors * noise * np.sqrt(1 / len(early) + 1 / len(late)) + 1e-6 * np.abs(curve.values).max()
    return Change(float(early.mean()), float(late.mean()), float(luck))


def has_groups(run: RunCurves) -> bool:
    """Say whether the run's reports are those of groups, and not a dataset's profile beside another run."""
    with_groups = sum(any(key.startswith(keys.GROUPS) for key in row.values) for row in run.seed.rows)
    has_episodes = run.any_returns is not None and run.any_returns.name != keys.REWARD
    return 2 * with_groups > len(run.seed.rows) and not has_episodes


def components_of(seed: Seed) -> dict[str, Curve]:
    names = sorted({key for row in seed.rows for key in row.values if key.startswith(keys.COMPONENT)})
    return {name.removeprefix(keys.COMPONENT): seed.curve(name) for name in names}


def success_of(seed: Seed) -> tuple[str, Curve] | None:
    """Find the share of right answers: a component that is named so, or else the pass rate."""
    for name, curve in components_of(seed).items():
        if keys.ACCURACY.fullmatch(name) and 0 <= curve.values.min() <= curve.values.max() <= 1:
            return name, curve
    curve = seed.curve(keys.PASS_RATE)  # it ends early where rewards turn out not to be pass or fail
    return ("the pass rate", curve) if curve.steps.size and curve.steps[-1] == seed.rows[-1].step else None


def progress_of(seed: Seed) -> tuple[str, Curve]:
    return success_of(seed) or ("the reward", seed.curve(f"{keys.REWARD}/mean"))


def reward_hacking(run: RunCurves) -> Conclusion | None:
    seed, rewards = run.seed, _curve(run, f"{keys.REWARD}/mean", "rewards")
    success, components = success_of(seed), components_of(seed)
    if not (components or seed.curve(keys.LENGTH).values.size):
        raise CannotTell("components or lengths")
    for start in _STARTS:
        reward = change_of(rewards, start)
        if not reward.rose() or (success and change_of(success[1], start, errors=2).rose(0.05)):
            continue
        if cause := _paid_for_length(seed, start) or _component_given_up(components, start):
            return _with_example(seed, "reward_hacking", f"The reward rose {reward}, while {cause}")
    return None


def _paid_for_length(seed: Seed, start: float) -> str | None:
    length, tie = change_of(seed.curve(keys.LENGTH), start), seed.curve(keys.LENGTH_CORRELATION)
    correlation, success = float(tie.part(start, 1).mean()) if tie.values.size else 0, success_of(seed)
    pays_for_more = length.rose(0.25 * length.before) and correlation > (0.6 if success else 0.9)
    is_failing = success and change_of(success[1]).after < 0.5
    if pays_for_more or (is_failing and length.fell(0.5 * length.before) and correlation < -0.6):
        return (
            f"the mean length went {length}. Within a group the two have a correlation of {correlation:.2f}, "
            "so length alone earns the advantage: find what pays for it."
        )
    return None


def _component_given_up(components: dict[str, Curve], start: float) -> str | None:
    for name in sorted(components, key=lambda name: not keys.ACCURACY.fullmatch(name)):
        values, change = components[name].values, change_of(components[name], start)
        is_score = not _BETTER_LOW.search(name) and 0 <= values.min() <= values.max() <= 10
        if is_score and change.fell(max(0.2 * change.before, 0.05)):
            return (
                f"{name} fell {change}. The other parts pay for giving it up: weight it more, or pay them "
                "only for right answers."
            )
    return None


def length_runaway(run: RunCurves) -> Conclusion | None:
    seed, lengths = run.seed, _curve(run, keys.LENGTH, "lengths")
    name, progress = progress_of(seed)
    for start in _STARTS:
        length, cut_off = change_of(lengths, start), change_of(seed.curve(keys.CUT_OFF), start)
        gain = change_of(progress, start, errors=2)
        # Longer answers are often how a model gets better, and they cost little until they are cut off.
        growth = 0.25 if cut_off.rose(0.1) else 1 if np.isnan(cut_off.after) else 2
        if length.rose(growth * length.before) and not gain.rose(0.03) and not np.isnan(gain.after):
            cut = f" and the share cut off {cut_off}" * cut_off.rose()
            return _with_example(
                seed,
                "length_runaway",
                f"The mean length rose {length}{cut}, while {name} went {gain}. Look for repetition, "
                "penalise answers near the limit, and average the loss over tokens and not over answers.",
            )
    return None


def no_signal(run: RunCurves) -> Conclusion | None:
    seed, equal = run.seed, change_of(_curve(run, keys.NO_SIGNAL, "groups of several rollouts"))
    shaping = np.nan_to_num(change_of(seed.curve(keys.SHAPING_ONLY)).after)
    name, progress = progress_of(seed)
    gain = change_of(progress, errors=3)
    if equal.after + shaping < 0.75 or seed.alarms.keys() & {"identical_rollouts", "entropy_collapse"}:
        return None
    if gain.rose(0.05) or change_of(progress, errors=3, width=0).rose(0.05):  # it has learnt its tasks
        return None
    if gain.fell() and change_of(seed.curve(f"{keys.REWARD}/mean")).rose():  # it has learnt a hack
        return None
    level = gain.after if success_of(seed) else np.nan
    advice = "Keep the tasks whose rollouts are mixed, as `rollscope profile --subset` does."
    if gain.fell():
        advice = "The policy has got worse: go back to an earlier checkpoint, and lower the learning rate."
    elif level > 0.8:
        advice = "The tasks are too easy: train on harder ones."
    elif level < 0.2:
        advice = "The tasks are too hard, or the verifier passes nothing: try it on a right answer."
    shaped = f", and {shaping:.0%} differ only by shaping" * bool(shaping >= 0.05)
    went = f", while {name} went {gain}" * bool(progress.values.size)
    return _with_example(
        seed,
        "no_signal",
        f"At the end, {equal.after:.0%} of groups have equal rewards{shaped}{went}. {advice}",
    )


RULES = (reward_hacking, length_runaway, no_signal)


def _curve(run: RunCurves, key: str, wanted: str) -> Curve:
    curve = run.seed.curve(key)
    if len(curve.values) < LEAST_REPORTS:
        raise CannotTell(f"{LEAST_REPORTS} steps" if curve.values.size else wanted)
    return curve


def _with_example(seed: Seed, name: str, message: str) -> Conclusion:
    """Conclude at the last step, and add the run's example of this finding if it has one."""
    return Conclusion(seed.rows[-1].step, f"{message} {seed.examples.get(name, '')}".strip())
