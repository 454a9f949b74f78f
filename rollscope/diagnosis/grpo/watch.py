"""Watch a run's groups step by step, and add alarms, stages and examples to its records."""

import shlex
from collections import deque
from contextlib import suppress

import numpy as np

from rollscope.core.records import Alarm, Record, StageState, Table
from rollscope.diagnosis.findings import group_keys as keys
from rollscope.diagnosis.findings.curves import RunCurves
from rollscope.diagnosis.findings.history import Seed
from rollscope.diagnosis.grpo import findings
from rollscope.diagnosis.grpo.advantages import Advantages
from rollscope.diagnosis.grpo.sampling import Sampler, Variety, drift_of, entropy_of
from rollscope.diagnosis.grpo.step import Floats, Step, centred, group_sums
from rollscope.diagnosis.verdicts import CannotTell, Verdict, number

_ALARM_OF = {"rollout": "identical_rollouts", "advantages": "advantage_mismatch", "ratio": "sampler_mismatch"}
_WINDOW = 5
_COLLAPSED_SHARE, _COLLAPSED_ENTROPY = 0.1, 0.1
_NEARLY_SOLVED = 0.8
_FAIR_TRIAL = 50
"""After this many steps without progress, a departure that may be someone's own method is an alarm."""


class Watch:
    """Judges the steps of one run. Each alarm fires once.

    Args:
        prefix: What the keys of the run's figures start with.
        viewer: The command that shows the run's rollouts, if they are in files.
    """

    def __init__(self, prefix: str, viewer: str | None = None) -> None:
        self._prefix, self._viewer = prefix.rstrip("/"), viewer
        self._variety, self._advantages, self._sampler = Variety(), Advantages(), Sampler()
        self._history, self._steps = Seed(), 0
        self._stages: dict[str, StageState] = {}
        self._fired: set[str] = set()
        self._latest: Step | None = None
        self._entropies: deque[float] = deque(maxlen=_WINDOW)
        self._highest_entropy = 0.0
        self._reward_range = np.inf, -np.inf

    def observe(self, step: Step, record: Record) -> None:
        """Judge a step, whose figures the record already has."""
        if not len(step.groups):
            return
        self._history.add(record)
        self._latest, self._steps = step, self._steps + 1
        with np.errstate(all="ignore"):  # a broken run's values may be anything
            drift, entropy = (drift_of(step.tokens), entropy_of(step.tokens)) if step.tokens else (None, None)
            kl, ess = drift[:2] if drift else (None, None)
            record.add({self._prefix: {"entropy": entropy, "sampler_kl": kl, "sampler_ess": ess}})
            self._file("rollout", self._variety.judge(step), step, record)
            if "advantage_mismatch" not in self._fired:  # looking for a cause takes a while
                self._file("advantages", self._advantages.judge(step), step, record)
            self._file("ratio", self._sampler.judge(step, drift), step, record)
            if entropy is not None and (message := self._entropy_collapse(step, entropy)):
                self._raise("entropy_collapse", message, step, _flattest_failure(step), record)

    def examples(self) -> dict[str, Table]:
        """Point each finding so far to a group of the latest step that shows it."""
        rows, run, step = [], RunCurves(self._history, {}), self._latest
        with np.errstate(all="ignore"):
            for rule in findings.RULES:
                with suppress(CannotTell):
                    if step and rule(run):
                        group = _EXAMPLE_OF[rule.__name__](step)
                        rows.append((rule.__name__, self._pointer(step, group)))
        return {"examples": Table(keys.EXAMPLE_COLUMNS, tuple(rows))} if rows else {}

    def _file(self, stage: str, verdict: Verdict | None, step: Step, record: Record) -> None:
        """Record a stage's state where it has changed. A departure stands for good."""
        before = self._stages.get(stage)
        if not verdict:
            state = before or StageState(stage, "not judged", findings.STAGE_NEEDS[stage])
        elif verdict.departs:
            state = StageState(stage, "departs", f"{verdict.detail} {self._pointer(step, verdict.group)}")
            if verdict.is_final or (self._steps >= _FAIR_TRIAL and not self._has_learnt()):
                self._raise(_ALARM_OF[stage], verdict.detail, step, verdict.group, record)
        else:
            state = StageState(stage, "matches", verdict.detail)
        if state != before and not (before and before.status == "departs"):
            self._stages[stage] = state
            record.stages.append(state)

    def _raise(self, name: str, message: str, step: Step, group: int, record: Record) -> None:
        if name not in self._fired:
            self._fired.add(name)
            record.alarms.append(Alarm(name, f"{message} {self._pointer(step, group)}"))

    def _pointer(self, step: Step, group: int) -> str:
        task = step.tasks[group]
        return f"{keys.SEE}{self._viewer} --task {shlex.quote(task)}" if self._viewer else f"See task {task}."

    def _has_learnt(self) -> bool:
        return findings.change_of(findings.progress_of(self._history)[1], errors=2).rose()

    def _entropy_collapse(self, step: Step, entropy: float) -> str | None:
        self._entropies.append(entropy)
        recent = float(np.mean(self._entropies))
        self._highest_entropy = max(self._highest_entropy, recent)
        if len(rewards := step.rewards[~np.isnan(step.rewards)]):
            low, high = np.quantile(rewards, [0.05, 0.95])
            self._reward_range = min(self._reward_range[0], low), max(self._reward_range[1], high)
        limit = min(_COLLAPSED_SHARE * self._highest_entropy, _COLLAPSED_ENTROPY)
        if "entropy_collapse" in self._fired or not max(self._entropies) < limit:
            return None
        name, curve = findings.progress_of(self._history)
        width = max(len(curve.values) // 5, _WINDOW)
        if len(curve.values) < 2 * width:
            return None
        earlier, level = curve.values[-2 * width : -width].mean(), curve.values[-width:].mean()
        low, high = (0, 1) if findings.success_of(self._history) else self._reward_range
        if level - earlier > 0.01 * (high - low) or not level - low < _NEARLY_SOLVED * (high - low):
            return None
        return (
            f"A token's entropy has fallen from {number(self._highest_entropy)} to {number(recent)}, while "
            f"{name} has stalled at {number(level)}. The policy no longer explores: lower the learning rate, "
            "raise the upper clip, or add an entropy bonus."
        )


def _means(values: Floats, step: Step) -> Floats:
    """Give each rollout its group's mean, or 0 where that is unknown."""
    return np.nan_to_num(values - centred(values, step.groups))


def _flattest_failure(step: Step) -> int:
    spread = group_sums(centred(step.rewards, step.groups) ** 2, step.groups)
    return int(step.groups[np.lexsort((_means(step.rewards, step), spread.round(9)))[0]])


def _longest(step: Step) -> int:
    return int(step.groups[_means(step.lengths, step).argmax()])


def _best_paid_for_least(step: Step) -> int:
    """Find the group with the best-paid wrong answer, or else the best-paid answer."""
    right = next((scores for name, scores in step.components.items() if keys.ACCURACY.fullmatch(name)), None)
    is_wrong = np.ones(len(step.groups), bool) if right is None else right == 0
    return int(step.groups[np.lexsort((np.nan_to_num(step.rewards, nan=-np.inf), is_wrong))[-1]])


_EXAMPLE_OF = {
    "reward_hacking": _best_paid_for_least,
    "length_runaway": _longest,
    "no_signal": _flattest_failure,
}
