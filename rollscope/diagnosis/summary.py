"""Puts a run's alarms and findings in order, causes first."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from rollscope.core.host.scores import final_score
from rollscope.core.records import CheckState, StageState
from rollscope.diagnosis.alarms import CONSEQUENCES, EFFECTS, SYMPTOMS
from rollscope.diagnosis.findings import causes, outcomes
from rollscope.diagnosis.findings.curves import Conclusion, RunCurves
from rollscope.diagnosis.findings.history import Histories, History
from rollscope.diagnosis.grpo import findings as grpo
from rollscope.diagnosis.stages import STAGES
from rollscope.diagnosis.verdicts import CannotTell

State = TypeVar("State", CheckState, StageState)

# The first of these suffice for a poor return. The others are usual in good runs, and explain a failed one.
_SURE_CAUSES = (causes.learning_rate_too_low, causes.learning_rate_too_high, causes.exploration_ended)
_LIKELY_CAUSES = (causes.critic_swamps_actor, causes.every_step_clipped, causes.actions_at_bounds)
_RANKS = (
    {rule.__name__: 1 for rule in (*_SURE_CAUSES, *_LIKELY_CAUSES)}
    | dict.fromkeys(SYMPTOMS, 2)
    | {"stage_departs": 0}
)
_CHECKS_OF_PPO = ("kl_spike", "critic_explains_nothing")  # no other algorithm's records list them
_RULES_OF_PPO = {rule.__name__ for rule in (*_SURE_CAUSES, causes.critic_swamps_actor)}
_WORST_FIRST = ("failed", "departs", "not run", "undecided", "not judged", "passed", "matches")
_NO_STAGES = "the run stored no replay, which takes Level.HEALTH"


@dataclass(frozen=True)
class Finding:
    """An alarm that fired, or what the records show. `step` and `message` are those of the first seed."""

    name: str
    kind: Literal["alarm", "finding"]
    step: int
    seeds: tuple[int, ...]
    message: str
    follows_from: str | None = None


@dataclass(frozen=True)
class Result:
    """The mean return of a seed's first reports, and its final score."""

    seed: int
    key: str
    start: float
    end: float


@dataclass(frozen=True)
class Diagnosis:
    """What is known of a run, or of one group in a sweep.

    Attributes:
        not_judged: For each finding of which the records cannot tell, what it would need.
        checks: The state of each alarm's check, in the seed where it is worst.
        stages: The same for each stage of the update.
        likely_cause: The first finding, if it names a bug or a setting.
    """

    group: str
    first_step: int
    last_step: int
    num_seeds: int
    results: list[Result]
    findings: list[Finding]
    not_judged: dict[str, str]
    checks: list[CheckState]
    stages: list[StageState]
    likely_cause: str | None


def diagnoses_of(histories: Histories, config: Mapping[str, object]) -> list[Diagnosis]:
    """Diagnose each group. In a sweep, values that were logged for no run are left out."""
    groups = {name: history for name, history in histories.groups.items() if name} or histories.groups
    return [_diagnosis_of(name, history, {**config, **history.settings}) for name, history in groups.items()]


def _diagnosis_of(group: str, history: History, config: Mapping[str, object]) -> Diagnosis:
    wanted: dict[str, str] = {}
    with np.errstate(all="ignore"):  # a broken run's values may overflow
        runs = {index: RunCurves(seed, config) for index, seed in sorted(history.seeds.items())}
        findings = [each for index, run in runs.items() for each in _findings_of(index, run, wanted)]
        has_groups = any(map(grpo.has_groups, runs.values()))
        with _noting("seed_differs", wanted):
            if not has_groups and (odd := outcomes.seed_differs(runs)):
                findings.append(_finding("seed_differs", *odd))
    results = [
        Result(index, f"{returns.name}/mean", returns.start, final_score(*returns.curve, history.last_step))
        for index, run in runs.items()
        if (returns := run.any_returns)
    ]
    findings = sorted(_merged(findings), key=_rank)
    found = {finding.name for finding in findings}
    checks = _worst([seed.checks for seed in history.seeds.values()])
    stages = _worst([seed.stages for seed in history.seeds.values()])
    is_other_than_ppo = (stages or checks) and not (
        len(stages) == len(STAGES) or any(check.alarm in _CHECKS_OF_PPO for check in checks)
    )
    moot = found | (_RULES_OF_PPO if is_other_than_ppo else set())
    not_judged = {name: needs for name, needs in wanted.items() if name not in moot}
    unjudged = grpo.STAGE_NEEDS if has_groups else dict.fromkeys(STAGES, _NO_STAGES)
    return Diagnosis(
        group,
        history.first_step,
        history.last_step,
        len(runs),
        results,
        findings,
        not_judged,
        checks,
        stages or [StageState(stage, "not judged", why) for stage, why in unjudged.items()],
        findings[0].name if findings and _rank(findings[0])[0] < 2 else None,
    )


@contextmanager
def _noting(rule: str, wanted: dict[str, str]) -> Iterator[None]:
    """Note what a rule would need, if it cannot tell."""
    try:
        yield
    except CannotTell as needs:
        wanted.setdefault(rule, str(needs))


def _findings_of(seed: int, run: RunCurves, wanted: dict[str, str]) -> Iterator[Finding]:
    def found(*rules: Callable[..., Conclusion | None], **known: bool) -> Iterator[Finding]:
        for rule in rules:
            with _noting(rule.__name__, wanted):
                if seen := rule(run, **known):
                    yield _finding(rule.__name__, seed, seen)

    alarms = [Finding(name, "alarm", at.step, (seed,), at.message) for name, at in run.seed.alarms.items()]
    if grpo.has_groups(run):
        yield from (*alarms, *found(*grpo.RULES))
        return
    bugs = sorted((alarm for alarm in alarms if alarm.name not in SYMPTOMS), key=_rank)
    blamed = [] if bugs else list(found(*_SURE_CAUSES))
    failures = [*found(outcomes.never_learnt, has_cause=bool(blamed)), *found(outcomes.collapsed)]
    departures = [stage for stage in run.seed.stages.values() if stage.status == "departs"]
    if departures and (failures or blamed) and not bugs:
        first = min(departures, key=lambda each: [*STAGES, each.stage].index(each.stage))
        message = f"The first stage that matches no right formula is {first.stage}. {first.detail}"
        blamed.insert(0, _finding("stage_departs", seed, Conclusion((failures or blamed)[0].step, message)))
    if not (bugs or blamed):
        blamed = list(found(*_LIKELY_CAUSES))
    cause = next(
        (each.name for each in bugs + blamed), "nonfinite" if "nonfinite" in run.seed.alarms else None
    )
    # An alarm's own message points to any bug from which it follows, but knows nothing of settings.
    yield from (
        replace(each, follows_from=cause) if blamed and each.name in EFFECTS else each for each in alarms
    )
    yield from (
        each if each.name == cause else replace(each, follows_from=cause) for each in blamed + failures
    )
    yield from found(outcomes.return_not_finite, outcomes.evaluation_flat)


def _finding(name: str, seed: int, seen: Conclusion) -> Finding:
    return Finding(name, "finding", seen.step, (seed,), seen.message)


def _merged(findings: list[Finding]) -> list[Finding]:
    """Keep the first finding of each name, with the seeds of all."""
    merged: dict[tuple[str, str], Finding] = {}
    for each in findings:
        first = merged.get((each.kind, each.name))
        merged[each.kind, each.name] = replace(first, seeds=first.seeds + each.seeds) if first else each
    return list(merged.values())


def _rank(finding: Finding) -> tuple[int, int]:
    """Put bugs first, with causes before their effects, and then settings, symptoms and outcomes."""
    rank = _RANKS.get(finding.name, 0 if finding.kind == "alarm" else 3)
    return rank, 0 if rank else [*CONSEQUENCES, finding.name].index(finding.name)


def _worst(seeds: list[dict[str, State]]) -> list[State]:
    """Keep each check or stage as it stands in the seed where it is worst."""
    worst: dict[str, State] = {}
    for name, state in (each for states in seeds for each in states.items()):
        worst[name] = min(worst.get(name, state), state, key=lambda each: _WORST_FIRST.index(each.status))
    return list(worst.values())
