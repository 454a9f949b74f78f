"""Replays each stage of an update from that stage's own inputs, and says which right formula it matches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from rollscope.core.records import StageState
from rollscope.diagnosis.alarms import AlarmName
from rollscope.diagnosis.sample import Sample
from rollscope.diagnosis.stages import advantages, losses, minibatches, optimiser, ratio, rollout, targets
from rollscope.diagnosis.stages.update import Update, agents_of
from rollscope.diagnosis.stages.verdicts import Verdict, Verdicts, not_judged

KEPT_SAMPLES = 2

STAGES: dict[str, Callable[[Update], Verdicts]] = {
    "rollout": rollout.judge,
    "advantages": advantages.judge,
    "targets": targets.judge,
    "sampling": minibatches.judge_sampling,
    "normalisation": minibatches.judge_normalisation,
    "ratio": ratio.judge,
    "actor_loss": losses.judge_actor,
    "critic_loss": losses.judge_critic,
    "optimiser": optimiser.judge,
}
"""In the order in which data flows, so the first that departs is the likely cause."""

_OF_ANY_ALGORITHM = ("rollout", "optimiser")
_FAIR_TRIAL = 128
"""The updates after which a run that has not improved counts as failing to learn."""


class Standing(TypedDict):
    """What the samples so far say of a stage.

    Attributes:
        formulas: What matches, by the question that it answers. `reasons` has the questions that are open.
        departure: The example that stands, if any. A second one, or a final one, settles it.
    """

    formulas: dict[str, str]
    reasons: dict[str, str]
    departure: str
    departures: int


class Replay(NamedTuple):
    """The alarms that the latest sample shows, how each stage stands, and what the next call needs."""

    alarms: dict[AlarmName, str]
    stages: list[StageState]
    memory: dict[str, Standing]


def replay(
    samples: Sequence[Sample],
    *,
    config: Mapping[str, object],
    improved: bool | None,
    ignore: Collection[str] = (),
    memory: Mapping[str, Standing] | None = None,
) -> Replay:
    """Judge the last of a run's latest samples.

    Args:
        samples: Oldest first. Only the last `KEPT_SAMPLES` are read.
        config: The run's flat config, which may be empty.
        improved: Whether the return has risen, or None if that is not known.
        ignore: Alarms that are off.
        memory: What the call for the sample before returned.
    """
    agents, memory = agents_of(samples[-1]), dict(memory or {})
    updates = {agent: _update_of(samples[-KEPT_SAMPLES:], agent, config) for agent in agents}
    alarms: dict[AlarmName, str] = {}
    for stage in STAGES if any(map(_may_be_ppo, updates.values())) else _OF_ANY_ALGORITHM:
        verdicts = [each for agent, update in updates.items() for each in _judged(stage, agent, update)]
        for verdict in reversed(verdicts):
            if verdict.alarm:
                alarms[verdict.alarm] = verdict.detail
        memory[stage] = _standing(memory.get(stage), verdicts)

    stages = [_state(stage, memory[stage]) for stage in STAGES if stage in memory]
    settled = [each for each in stages if each.status == "departs" and memory[each.stage]["departures"] > 1]
    if settled and not alarms and improved is False and samples[-1].update + 1 >= _FAIR_TRIAL:
        alarms["stage_departs"] = (
            f"The return has not risen in {samples[-1].update + 1:,} updates, and {settled[0].stage} is the "
            f"first stage of the update that matches no right formula. {settled[0].detail}"
        )
    return Replay({name: words for name, words in alarms.items() if name not in ignore}, stages, memory)


def _update_of(samples: Sequence[Sample], agent: str, config: Mapping[str, object]) -> Update:
    earlier = _update_of(samples[:-1], agent, config) if len(samples) > 1 else None
    return Update.of(samples[-1], agent, config, earlier)


def _may_be_ppo(update: Update) -> bool:
    """A loop that shows its actions, and none of PPO's signals, is not asked for them."""
    has_signals = {
        "log_prob",
        "value",
        "advantage",
    } & update.rollout.keys() or "mean_log_ratio" in update.steps
    return bool(has_signals) or "action" not in update.rollout


def _judged(stage: str, agent: str, update: Update) -> list[Verdict]:
    if not update.is_finite:
        return [not_judged("a value was not finite")]
    with np.errstate(all="ignore"):  # a comparison with NaN is false, and so claims nothing
        verdicts = list(STAGES[stage](update))
    return [
        each._replace(detail=f"For {agent}: {each.detail}") if agent and each.status == "departs" else each
        for each in verdicts
    ]


def _standing(earlier: Standing | None, verdicts: list[Verdict]) -> Standing:
    """Add a sample's verdicts to what the earlier ones showed, since a later one may hold less evidence."""
    earlier = earlier or Standing(formulas={}, reasons={}, departure="", departures=0)
    formulas, reasons = (
        {each.about: each.detail for each in verdicts if each.status == status and not each.alarm}
        for status in ("matches", "not judged")
    )
    departure, departures = earlier["departure"], earlier["departures"]
    if found := [each for each in verdicts if each.status == "departs"]:
        final = next((each for each in found if each.is_final), None)
        departure = departure if departures > 1 else (final or found[0]).detail
        departures += 2 if final else 1
    elif departures < 2 and formulas.keys() >= earlier["formulas"].keys() and formulas:
        departure = ""
    formulas = earlier["formulas"] | formulas
    reasons = {
        about: words for about, words in (earlier["reasons"] | reasons).items() if about not in formulas
    }
    return Standing(formulas=formulas, reasons=reasons, departure=departure, departures=departures)


def _state(stage: str, standing: Standing) -> StageState:
    formulas, reasons = ("; ".join(each.values()) for each in (standing["formulas"], standing["reasons"]))
    if standing["departure"]:
        return StageState(stage, "departs", standing["departure"])
    if not formulas:
        return StageState(stage, "not judged", reasons or "the sample holds too few steps")
    return StageState(stage, "matches", formulas + f" (not judged: {reasons})" * bool(reasons))
