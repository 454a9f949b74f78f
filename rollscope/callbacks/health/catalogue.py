"""Every alarm: what watches for it, and which others it sets off."""

from rollscope.callbacks.health import network, observations, optimizer, policy, progress
from rollscope.callbacks.health.audits import advantages, effects, episodes, losses, sampling, scale, targets
from rollscope.callbacks.health.check import Note
from rollscope.callbacks.health.nonfinite import NONFINITE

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
