"""Every alarm: what watches for it, and which others it sets off."""

from rollscope.callbacks.health import network, observations, optimizer, policy, progress
from rollscope.callbacks.health.audits import advantages, effects, episodes, losses, sampling, scale, targets
from rollscope.callbacks.health.check import Note
from rollscope.callbacks.health.nonfinite import NONFINITE
from rollscope.diagnosis.config import AlarmName

GENERAL_CHECKS = (
    NONFINITE,
    policy.FIRST_RATIO_ERROR,
    policy.KL_SPIKE,
    policy.ENTROPY_COLLAPSE,
    network.CRITIC_EXPLAINS_NOTHING,
    network.EXPLODING_GRADIENTS,
    network.VANISHING_GRADIENTS,
    network.DORMANT_UNITS,
)
"""When one of these lacks a signal, a run says so as it starts. The others are listed when it ends."""

CHECKS = (
    *GENERAL_CHECKS,
    observations.OBSERVATION_CONSTANT,
    optimizer.PARAMS_UNCHANGED,
    optimizer.UPDATES_MISAPPLIED,
    optimizer.NEGATIVE_RATE,
    optimizer.ZERO_RATE,
    optimizer.ZERO_UPDATES,
)
"""For faults that may begin at any time. Checkpoints know a check by its place, so new ones go at the end."""

FIRST_MEMORIES = (progress.first_memory, policy.first_memory, network.first_memory, optimizer.first_memory)

NOTES = (
    Note(("rollout",), progress.note_progress),
    Note(("rollout",), policy.note_precision, "first_ratio_error"),
    Note(("rollout.value", "rollout.value_target"), network.note_critic, "critic_explains_nothing"),
    Note(("minibatch.value",), policy.note_precision, "first_ratio_error"),
    Note(("minibatch.log_ratio",), policy.note_stillness, "vanishing_gradients"),
    Note(("minibatch.entropy",), policy.note_entropy, "entropy_collapse"),
    Note(("minibatch.updates",), optimizer.note_steps, "params_not_updated"),
    Note(("gradients",), network.note_cut_gradients, "critic_explains_nothing"),
    Note(("gradients",), optimizer.note_push, "params_not_updated"),
    Note(("params",), optimizer.note_params, "params_not_updated"),
)

AUDITS = (
    episodes.ENV_NEVER_RESETS,
    episodes.REWARD_CONSTANT,
    effects.ACTION_IGNORED,
    scale.OBSERVATION_SCALE,
    sampling.RANDOM_KEY_REUSED,
    sampling.LOG_PROB_MISMATCH,
    advantages.ADVANTAGE_MISMATCH,
    advantages.TIME_LIMIT_AS_TERMINAL,
    targets.VALUE_TARGET_MISMATCH,
    losses.ACTOR_LOSS_MISMATCH,
    losses.CRITIC_LOSS_MISMATCH,
    losses.ENTROPY_SIGN,
)
"""For bugs in a loop's structure."""

REMARKS = ("time_limit_as_terminal", "observation_scale", "reward_constant")
"""Alarms that a sound run may raise, and which so never end one."""

_POLICY: tuple[AlarmName, ...] = ("kl_spike", "entropy_collapse")
_CRITIC: tuple[AlarmName, ...] = ("critic_explains_nothing",)
_NETWORK: tuple[AlarmName, ...] = ("exploding_gradients", "dormant_units", "vanishing_gradients")
_SYMPTOMS = (*_POLICY, *_CRITIC, *_NETWORK)

CONSEQUENCES: dict[AlarmName, tuple[AlarmName, ...]] = {
    "nonfinite": (),
    "learning_rate": ("params_not_updated", "actor_loss_mismatch", *_SYMPTOMS),
    "params_not_updated": ("actor_loss_mismatch", *_SYMPTOMS),
    "env_never_resets": ("observation_constant", "action_ignored", "reward_constant", *_SYMPTOMS),
    "observation_constant": ("action_ignored", *_SYMPTOMS),
    "action_ignored": ("reward_constant", *_POLICY, *_CRITIC),
    "reward_constant": _SYMPTOMS,
    "observation_scale": _SYMPTOMS,
    "log_prob_mismatch": ("first_ratio_error", "random_key_reused", "actor_loss_mismatch", *_SYMPTOMS),
    "first_ratio_error": ("random_key_reused", "actor_loss_mismatch", *_POLICY),
    "random_key_reused": _POLICY,
    "advantage_mismatch": ("value_target_mismatch", *_POLICY, *_CRITIC),
    "time_limit_as_terminal": (),
    "value_target_mismatch": ("actor_loss_mismatch", *_CRITIC),
    "actor_loss_mismatch": _SYMPTOMS,
    "critic_loss_mismatch": (*_CRITIC, "dormant_units"),
    "entropy_sign": _POLICY,
    "kl_spike": ("entropy_collapse", *_CRITIC, "dormant_units", "vanishing_gradients"),
    "entropy_collapse": ("vanishing_gradients",),
    "exploding_gradients": ("dormant_units", *_CRITIC),
    "dormant_units": ("vanishing_gradients", *_CRITIC),
    "vanishing_gradients": _CRITIC,
    "critic_explains_nothing": (),
}
"""Each alarm with those that may follow from it. Causes come first, here and in a record."""
