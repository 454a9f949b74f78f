"""Puts a run's alarms and findings in order, causes first."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from rollscope.core.records import CheckState
from rollscope.diagnosis.alarms import SYMPTOMS
from rollscope.diagnosis.findings import causes, outcomes
from rollscope.diagnosis.findings.course import CannotTell, Course, Seen
from rollscope.diagnosis.findings.history import Histories, History

Answer = TypeVar("Answer")

# The first of these suffice for a poor return. The others are usual in good runs, and explain a failed one.
_SURE_CAUSES = (causes.learning_rate_too_low, causes.learning_rate_too_high, causes.exploration_ended)
_LIKELY_CAUSES = (causes.critic_swamps_actor, causes.every_step_clipped, causes.actions_at_bounds)
_RANKS = {rule.__name__: 1 for rule in (*_SURE_CAUSES, *_LIKELY_CAUSES)} | dict.fromkeys(SYMPTOMS, 2)
_CHECKS_OF_PPO = ("kl_spike", "critic_explains_nothing")  # no other algorithm's records list them
_RULES_OF_PPO = {rule.__name__ for rule in (*_SURE_CAUSES, causes.critic_swamps_actor)}
_WORST_FIRST = ("failed", "not run", "undecided", "passed")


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
    """The mean return of a seed's first reports, and that of the last tenth of its steps."""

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
    """

    group: str
    first_step: int
    last_step: int
    num_seeds: int
    results: list[Result]
    findings: list[Finding]
    not_judged: dict[str, str]
    checks: list[CheckState]


def diagnoses_of(histories: Histories, config: Mapping[str, Any]) -> list[Diagnosis]:
    """In a sweep, values that were logged for no run belong to no group."""
    groups = {name: history for name, history in histories.groups.items() if name} or histories.groups
    return [_diagnosis_of(name, history, {**config, **history.settings}) for name, history in groups.items()]


def _diagnosis_of(group: str, history: History, config: Mapping[str, Any]) -> Diagnosis:
    judge = _Judge()
    with np.errstate(all="ignore"):  # a broken run's values may overflow
        runs = {index: Course(seed, config) for index, seed in sorted(history.seeds.items())}
        findings = [finding for index, run in runs.items() for finding in judge.of_seed(index, run)]
        if odd := judge.ask(outcomes.seed_differs, runs):
            findings.append(_finding("seed_differs", *odd))
    results = [
        Result(index, f"{returns.name}/mean", returns.start, returns.end)
        for index, run in runs.items()
        if (returns := run.any_returns)
    ]
    findings = sorted(_merged(findings), key=_rank)
    found = {finding.name for finding in findings}
    checks = _checks(history)
    is_other_than_ppo = checks and not any(check.alarm in _CHECKS_OF_PPO for check in checks)
    moot = found | (_RULES_OF_PPO if is_other_than_ppo else set())
    not_judged = {name: wanted for name, wanted in judge.not_judged.items() if name not in moot}
    return Diagnosis(
        group, history.first_step, history.last_step, len(runs), results, findings, not_judged, checks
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
        yield from (Finding(name, "alarm", each.step, (seed,), each.message) for name, each in alarms.items())
        bugs = [name for name in alarms if name not in SYMPTOMS]
        blamed = [] if bugs else found(*_SURE_CAUSES)
        failures = found(outcomes.never_learnt, has_cause=bool(blamed)) + found(outcomes.collapsed)
        if not (bugs or blamed):
            blamed = found(*_LIKELY_CAUSES)
        cause = next(iter([*bugs, *(each.name for each in blamed), *alarms.keys() & {"nonfinite"}]), None)
        for finding in blamed + failures:
            yield replace(finding, follows_from=None if finding.name == cause else cause)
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


def _rank(finding: Finding) -> int:
    """Bugs, then settings, then symptoms, then outcomes."""
    return _RANKS.get(finding.name, 0 if finding.kind == "alarm" else 3)


def _checks(history: History) -> list[CheckState]:
    by_alarm = defaultdict(list)
    for seed in history.seeds.values():
        for alarm, check in seed.checks.items():
            by_alarm[alarm].append(check)
    return [min(states, key=lambda check: _WORST_FIRST.index(check.status)) for states in by_alarm.values()]
