"""Every alarm, and which others it sets off."""

from collections.abc import Collection, Mapping
from typing import Literal

from rollscope.core.records import Alarm

AlarmName = Literal[
    "nonfinite",
    "first_ratio_error",
    "kl_spike",
    "entropy_collapse",
    "critic_explains_nothing",
    "exploding_gradients",
    "vanishing_gradients",
    "dormant_units",
    "advantage_mismatch",
    "time_limit_as_terminal",
    "value_target_mismatch",
    "actor_loss_mismatch",
    "entropy_sign",
    "critic_loss_mismatch",
    "random_key_reused",
    "log_prob_mismatch",
    "env_never_resets",
    "action_ignored",
    "observation_constant",
    "observation_scale",
    "reward_constant",
    "params_not_updated",
    "learning_rate",
    "config_mismatch",
    "ratio_mismatch",
    "optimiser_mismatch",
    "stage_departs",
]

REMARKS = ("time_limit_as_terminal", "observation_scale", "reward_constant")
"""Alarms that a sound run may raise, and which so never end one."""

_POLICY: tuple[AlarmName, ...] = ("kl_spike", "entropy_collapse")
_CRITIC: tuple[AlarmName, ...] = ("critic_explains_nothing",)
_NETWORK: tuple[AlarmName, ...] = ("exploding_gradients", "dormant_units", "vanishing_gradients")
EFFECTS = (*_POLICY, *_CRITIC, *_NETWORK)
"""Alarms that almost any bug or poor setting may set off."""

SYMPTOMS = ("nonfinite", "reward_constant", "time_limit_as_terminal", *EFFECTS)
"""Alarms that name no bug in the loop. Any other does, and would make a setting look guilty."""

CONSEQUENCES: dict[AlarmName, tuple[AlarmName, ...]] = {
    "nonfinite": (),
    "learning_rate": ("params_not_updated", "actor_loss_mismatch", *EFFECTS),
    "params_not_updated": ("actor_loss_mismatch", *EFFECTS),
    "env_never_resets": ("observation_constant", "action_ignored", "reward_constant", *EFFECTS),
    "observation_constant": ("action_ignored", *EFFECTS),
    "action_ignored": ("reward_constant", *_POLICY, *_CRITIC),
    "reward_constant": EFFECTS,
    "observation_scale": EFFECTS,
    "log_prob_mismatch": ("first_ratio_error", "random_key_reused", "actor_loss_mismatch", *EFFECTS),
    "ratio_mismatch": ("first_ratio_error", *EFFECTS),
    "first_ratio_error": ("random_key_reused", "actor_loss_mismatch", "kl_spike"),
    "random_key_reused": _POLICY,
    "advantage_mismatch": ("value_target_mismatch", *_POLICY, *_CRITIC),
    "time_limit_as_terminal": (),
    "value_target_mismatch": ("actor_loss_mismatch", *_CRITIC),
    "actor_loss_mismatch": EFFECTS,
    "critic_loss_mismatch": (*_CRITIC, "dormant_units"),
    "entropy_sign": _POLICY,
    "optimiser_mismatch": _POLICY,
    "config_mismatch": (),
    "stage_departs": EFFECTS,
    "kl_spike": ("entropy_collapse", *_CRITIC, "dormant_units", "vanishing_gradients"),
    "entropy_collapse": ("vanishing_gradients",),
    "exploding_gradients": ("dormant_units", *_CRITIC),
    "dormant_units": ("vanishing_gradients", *_CRITIC),
    "vanishing_gradients": _CRITIC,
    "critic_explains_nothing": (),
}
"""Each alarm with those that may follow from it. Causes come first, here and in a record."""


def cause_of(alarm: str, standing: Collection[str]) -> AlarmName | None:
    """Find the first of the standing alarms from which this one may follow."""
    return next(
        (name for name, effects in CONSEQUENCES.items() if name in standing and alarm in effects), None
    )


def causes_first(messages: Mapping[AlarmName, str], standing: Collection[str]) -> list[Alarm]:
    """Order new alarms, and let each point to its cause among them and those that already stand."""
    alarms = []
    for name in filter(messages.__contains__, CONSEQUENCES):
        cause = cause_of(name, {*standing, *messages})
        pointer = f" This probably follows from {cause}, so mend that first." if cause else ""
        alarms.append(Alarm(name, messages[name] + pointer))
    return alarms
