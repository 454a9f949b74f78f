"""Puts a run's alarms and findings in order, causes first."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from rollscope.core.host.scores import final_score
from rollscope.core.records import CheckState, StageState
from rollscope.diagnosis.alarms import CONSEQUENCES, EFFECTS, SYMPTOMS
from rollscope.diagnosis.findings import causes, outcomes
from rollscope.diagnosis.findings.course import Course, Seen
from rollscope.diagnosis.findings.history import Histories, History
from rollscope.diagnosis.grpo import findings as grpo
from rollscope.diagnosis.stages import STAGES
from rollscope.diagnosis.verdicts import CannotTell

Answer = TypeVar("Answer")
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


def diagnoses_of(histories: Histories, config: Mapping[str, Any]) -> list[Diagnosis]:
    """In a sweep, values that were logged for no run belong to no group."""
    groups = {name: history for name, history in histories.groups.items() if name} or histories.groups
    return [_diagnosis_of(name, history, {**config, **history.settings}) for name, history in groups.items()]


def _diagnosis_of(group: str, history: History, config: Mapping[str, Any]) -> Diagnosis:
    judge = _Judge()
    with np.errstate(all="ignore"):  # a broken run's values may overflow
        runs = {index: Course(seed, config) for index, seed in sorted(history.seeds.items())}
        findings = [finding for index, run in runs.items() for finding in judge.of_seed(index, run)]
        has_groups = any(map(grpo.has_groups, runs.values()))
        if not has_groups and (odd := judge.ask(outcomes.seed_differs, runs)):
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
    not_judged = {name: wanted for name, wanted in judge.not_judged.items() if name not in moot}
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


class _Judge:
    def __init__(self) -> None:
        self.not_judged: dict[str, str] = {}

    def ask(self, rule: Callable[..., Answer], evidence: object, **known: bool) -> Answer | None:
        try:
            return rule(evidence, **known)
        except CannotTell as wanted:
            self.not_judged.setdefault(rule.__name__, str(wanted))
            return None

    def of_seed(self, seed: int, run: Course) -> Iterator[Finding]:
        def found(*rules: Callable[..., Seen | None], **known: bool) -> list[Finding]:
            answers = ((rule.__name__, self.ask(rule, run, **known)) for rule in rules)
            return [_finding(name, seed, seen) for name, seen in answers if seen]

        alarms = run.seed.alarms
        if grpo.has_groups(run):
            yield from (Finding(name, "alarm", at.step, (seed,), at.message) for name, at in alarms.items())
            yield from found(*grpo.RULES)
            return
        bugs = sorted((name for name in alarms if name not in SYMPTOMS), key=_place_among_causes)
        departures = [stage for stage in run.seed.stages.values() if stage.status == "departs"]
        blamed = [] if bugs else found(*_SURE_CAUSES)
        failures = found(outcomes.never_learnt, has_cause=bool(blamed)) + found(outcomes.collapsed)
        if departures and (failures or blamed) and not bugs:
            first = min(departures, key=lambda each: [*STAGES, each.stage].index(each.stage))
            message = f"The first stage that matches no right formula is {first.stage}. {first.detail}"
            blamed = [
                Finding("stage_departs", "finding", (failures or blamed)[0].step, (seed,), message),
                *blamed,
            ]
        if not (bugs or blamed):
            blamed = found(*_LIKELY_CAUSES)
        cause = next(iter([*bugs, *(each.name for each in blamed), *alarms.keys() & {"nonfinite"}]), None)
        for name, fired in alarms.items():
            # An alarm's own message points to any bug from which it follows, but knows nothing of settings.
            setting = cause if blamed and name in EFFECTS else None
            yield Finding(name, "alarm", fired.step, (seed,), fired.message, setting)
        for finding in blamed + failures:
            yield replace(finding, follows_from=None if finding.name == cause else cause)
        yield from found(outcomes.return_not_finite)
        yield from found(outcomes.evaluation_flat)


def _finding(name: str, seed: int, seen: Seen) -> Finding:
    return Finding(name, "finding", seen.step, (seed,), seen.message)


def _merged(findings: list[Finding]) -> Iterator[Finding]:
    """One for each name, with all its seeds."""
    by_name = defaultdict(list)
    for finding in findings:
        by_name[finding.kind, finding.name].append(finding)
    for alike in by_name.values():
        yield replace(alike[0], seeds=tuple(finding.seeds[0] for finding in alike))


def _rank(finding: Finding) -> tuple[int, int]:
    """Put bugs first, with causes before their effects, and then settings, symptoms and outcomes."""
    rank = _RANKS.get(finding.name, 0 if finding.kind == "alarm" else 3)
    return rank, 0 if rank else _place_among_causes(finding.name)


def _place_among_causes(alarm: str) -> int:
    return [*CONSEQUENCES, alarm].index(alarm)


def _worst(seeds: list[dict[str, State]]) -> list[State]:
    """Keep each check or stage as it stands in the seed where it is worst."""
    names = dict.fromkeys(name for states in seeds for name in states)
    return [
        min(
            (states[name] for states in seeds if name in states),
            key=lambda each: _WORST_FIRST.index(each.status),
        )
        for name in names
    ]
