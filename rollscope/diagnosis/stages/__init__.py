"""Replays each stage of an update from that stage's own inputs, and says which right formula it matches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from rollscope.core.records import StageState
from rollscope.diagnosis.alarms import AlarmName
from rollscope.diagnosis.sample import Sample
from rollscope.diagnosis.stages import (
    actor_loss,
    advantages,
    critic_loss,
    draws,
    minibatches,
    optimiser,
    ratio,
    rollout,
    targets,
)
from rollscope.diagnosis.stages.update import Update, agents_of
from rollscope.diagnosis.verdicts import CannotTell, Verdict

KEPT_SAMPLES = 2

_FORMULA = ""
STAGES: dict[str, dict[str, Callable[[Update], Verdict | None]]] = {
    "rollout": {
        "ends": rollout.resets,
        "order": rollout.order,
        "effects": rollout.effects,
        "scale": rollout.scale,
        "noise": draws.fresh_noise,
        "draws": draws.log_probs,
    },
    "advantages": {
        _FORMULA: advantages.within_episodes,
        "ends": advantages.at_ends,
        "limits": advantages.at_time_limits,
        "last": advantages.at_last_step,
    },
    "targets": {_FORMULA: targets.formula},
    "sampling": {_FORMULA: minibatches.whole_rows, "epochs": minibatches.coverage},
    "normalisation": {_FORMULA: minibatches.normalisation},
    "ratio": {"start": ratio.starts_at_one, "moves": ratio.moves, _FORMULA: ratio.is_new_over_old},
    "actor_loss": {
        _FORMULA: actor_loss.formula,
        "entropy": actor_loss.entropy_bonus,
        "direction": actor_loss.direction,
    },
    "critic_loss": {_FORMULA: critic_loss.formula},
    "optimiser": {_FORMULA: optimiser.rule, "applied": optimiser.applied},
}
"""Each stage's checks, by the names under which checkpoints keep their answers.

The stages are in the order in which data flows, so the first that departs is the likely cause.
"""

_OF_ANY_ALGORITHM = ("rollout", "optimiser")
_FAIR_TRIAL = 128
"""The updates after which a run that has not improved counts as failing to learn."""


class StageMemory(msgspec.Struct, frozen=True):
    """What the samples so far say of a stage. A later sample may hold less evidence than an earlier one.

    Attributes:
        formulas: What matches, by check. `reasons` says why the others cannot tell.
        departure: The example that stands, if any, from the check `departed`.
        departures: How many samples departed. A single one is withdrawn if its check later passes.
    """

    formulas: dict[str, str] = {}
    reasons: dict[str, str] = {}
    departure: str = ""
    departed: str = _FORMULA
    departures: int = 0

    def after(self, verdicts: Sequence[tuple[str, Verdict]], reasons: dict[str, str]) -> "StageMemory":
        """Add what each check made of a new sample."""
        passed = {check: verdict.detail for check, verdict in verdicts if not verdict.departs}
        # A clip or a limit shows only in the samples that reach it, so no formula gives way to a part of it.
        formulas = self.formulas | {
            check: words
            for check, words in passed.items()
            if words and not set(words.split(", ")) < set(self.formulas.get(check, "").split(", "))
        }
        reasons = {check: words for check, words in reasons.items() if check not in formulas}
        departure, departed, departures = self.departure, self.departed, self.departures
        if found := [(check, verdict) for check, verdict in verdicts if verdict.departs]:
            check, surest = max(found, key=lambda each: (each[1].alarm is not None, each[1].is_final))
            departure, departed = (surest.detail, check) if departures < 2 else (departure, departed)
            departures += 1 + surest.is_final
        elif departures < 2 and departed in passed:
            departure = ""
        return StageMemory(formulas, reasons, departure, departed, departures)

    def state(self, stage: str) -> StageState:
        formulas = "; ".join(self.formulas[check] for check in STAGES[stage] if check in self.formulas)
        reasons = "; ".join(dict.fromkeys(self.reasons.values()))
        if self.departure:
            return StageState(stage, "departs", self.departure)
        if not formulas:
            return StageState(stage, "not judged", reasons or "the sample holds too few steps")
        return StageState(stage, "matches", f"{formulas} (not judged: {reasons})" if reasons else formulas)


class Replay(NamedTuple):
    """The alarms that the latest sample shows, how each stage stands, and what the next call needs."""

    alarms: dict[AlarmName, str]
    stages: list[StageState]
    memory: dict[str, StageMemory]


def replay(
    samples: Sequence[Sample],
    *,
    config: Mapping[str, object],
    improved: bool | None,
    ignore: Collection[str] = (),
    memory: Mapping[str, StageMemory] | None = None,
) -> Replay:
    """Judge the last of a run's latest samples.

    Args:
        samples: Oldest first. Only the last `KEPT_SAMPLES` are read.
        config: The run's flat config, which may be empty.
        improved: Whether the return has risen, or None if that is not known.
        ignore: Alarms that are off.
        memory: What the call for the sample before returned.
    """
    updates = [Update.of(samples[-KEPT_SAMPLES:], agent, config) for agent in agents_of(samples[-1])]
    alarms: dict[AlarmName, str] = {}
    memory = dict(memory or {})
    for stage in STAGES if any(update.may_be_ppo for update in updates) else _OF_ANY_ALGORITHM:
        verdicts, reasons = _checked(stage, updates)
        alarms = {
            each.alarm: each.message or each.detail for _, each in verdicts[::-1] if each.alarm
        } | alarms
        memory[stage] = memory.get(stage, StageMemory()).after(verdicts, reasons)

    settled = next((stage for stage in STAGES if stage in memory and memory[stage].departures > 1), None)
    if settled and not alarms and improved is False and (count := samples[-1].update + 1) >= _FAIR_TRIAL:
        alarms["stage_departs"] = (
            f"The return has not risen in {count:,} updates, and {settled} is the first stage of the update "
            f"that matches no right formula. {memory[settled].departure}"
        )
    stages = [memory[stage].state(stage) for stage in STAGES if stage in memory]
    return Replay({name: words for name, words in alarms.items() if name not in ignore}, stages, memory)


@np.errstate(all="ignore")  # a comparison with NaN is false, and so claims nothing
def _checked(stage: str, updates: Sequence[Update]) -> tuple[list[tuple[str, Verdict]], dict[str, str]]:
    """Run a stage's checks for each agent. Give their verdicts, and the reasons of those that cannot tell."""
    verdicts, reasons = [], {}
    for update in updates:
        for name, check in STAGES[stage].items():
            try:
                if not update.is_finite:
                    raise CannotTell("a value was not finite")
                verdict = check(update)
            except CannotTell as reason:
                reasons[name] = str(reason)
                continue
            if verdict and verdict.departs and update.agent:
                verdict = verdict._replace(detail=f"For {update.agent}: {verdict.detail}")
            if verdict:
                verdicts.append((name, verdict))
    return verdicts, reasons
