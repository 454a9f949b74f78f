"""Thresholds for the faults that may begin at any time. Each watch gives a message while its fault shows."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from rollscope.diagnosis.alarms import AlarmName
from rollscope.diagnosis.config import HealthConfig
from rollscope.diagnosis.notes import Notes, Row

_SCHEDULES = "An optax schedule counts gradient steps, of which each update has epochs × minibatches."
_STRICT_CHECKS = 4


def _limit(config: HealthConfig, setting: str, eased: float | None) -> float:
    """Let a default give way where a sound run may exceed it. A limit that the user has set does not."""
    limit = getattr(config, setting)
    return limit if eased is None or setting in config.model_fields_set else max(limit, eased)


def reward_constant(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    reward, updates, time, steps = notes.constant_reward or (0, 0, 0, 0)
    if updates < 32 or time < 128 or steps < 4096:  # a sparse reward may well take a while to find
        return None
    lengths = ", and no episode has ended before the others" * bool(reward)
    return (
        f"Every reward of {updates} updates was {reward + 0:g}{lengths}, so no action looks better than "
        "another. Check that the env's reward reaches the rollout. If it is sparse, try shaping it, easier "
        "starts or more exploration."
    )


def observation_constant(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    # A bandit has no step within an episode, and a policy that has learnt to stay put is no fault.
    if not row.get("steps_within", 0) >= 8 or row["observation_changes"] or notes.improved:
        return None
    return (
        f"No dimension of the observation changed over {row['steps_within']:.0f} steps of a rollout, after "
        "several updates like it, so the policy acts blind. Check that the loop carries each step's new "
        "observation into the next."
    )


def critic_explains_nothing(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    # A critic that learns may lag behind a rising return, or have too few rewards to go by.
    lags = notes.improved or (notes.sparse and notes.critic_moves)
    needs_longer = notes.critic_catches_up and "patience" not in config.model_fields_set
    is_excused = (lags or needs_longer) and {"critic", "some"}.isdisjoint(notes.cut)
    if notes.explained_variance >= config.min_explained_variance or is_excused:
        return None
    return (
        f"The critic has explained next to none of the variance of its targets for {config.patience} updates "
        f"({notes.explained_variance:.3g} now), so advantages are mostly noise. Check that it gets gradients "
        "and sees enough of the state, and try scaling the rewards."
    )


def dormant_units(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    dormant, idle = row.get("dormant_and_idle", ([0], [0]))
    shares = dormant if notes.improved else idle  # a solved task's large values saturate a critic
    if math.isnan(sum(shares)) or max(shares) < _limit(config, "max_idle_share", 0.9 * notes.improved):
        return None
    return (
        f"{max(shares):.0%} of the units of {row['names'][shares.index(max(shares))]} were dormant or "
        f"saturated, after {config.patience} updates like it, so the network has lost most of that layer. "
        "Try a lower learning rate, layer normalisation or scaled inputs."
    )


def first_ratio_error(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    """Allow for rounding, which creeps up as the weights grow, while a bug shows at once or as a jump."""
    if not math.isfinite(error := row["first_ratio_error"]):
        return None
    # A stale log-probability creeps up too while the policy is near uniform, so early checks are strict.
    ceiling = 1 if notes.ratio_looks >= _STRICT_CHECKS or notes.improved else 0.02
    crept = min(ceiling, 8 * notes.rounding) if notes.ratio_looks else notes.improved
    eased = max(0.25 * notes.sixteen_bits, crept)
    notes.ratio_looks += 1
    if error <= _limit(config, "max_first_ratio_error", eased):
        notes.rounding = max(error, notes.rounding)
        return None
    return (
        f"The probability ratio was off by {error:.3g} before any gradient step, so the stored "
        "log-probabilities are not those of the policy being trained. Look for stale log-probabilities, "
        "clipped actions, dropout, or a normaliser that changes between acting and learning. "
        "Learning in another precision than acting has the same effect."
    )


def kl_spike(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    """Hold back a spike until it costs return, since rare actions make spikes once a policy is sure."""
    if row["kl"] > config.max_kl:
        notes.spike = row["update"], row["kl"]
    if not notes.spike or row["update"] - notes.spike[0] > config.patience:
        return None
    if notes.improved and "max_kl" not in config.model_fields_set:
        return None
    (_, kl), notes.spike = notes.spike, None
    return (
        f"The approximate KL reached {kl:.3g}, so one update moved the policy far from the one that "
        "collected its data. Try a lower learning rate or fewer epochs."
    )


def entropy_collapse(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    entropy, first, share = -row["-entropy"], row["first_entropy"], config.min_entropy_share
    if notes.continuous_dimensions is None or notes.improved:
        return None
    floor = first * share
    if notes.continuous_dimensions or first <= 0:
        # A Gaussian's entropy falls by log(share) in each dimension as its spread shrinks.
        floor = first + max(notes.continuous_dimensions, 1) * math.log(share)
    if not -math.inf < entropy < floor:
        return None
    return (
        f"The policy's entropy has fallen to {entropy:.3g}, so it has all but stopped exploring. Unless the "
        "task is solved, try a larger entropy bonus or a lower learning rate."
    )


def negative_rate(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    if not 1e-9 < row["-rate"] < math.inf:  # rounding may take a schedule's end just below zero
        return None
    return (
        f"The learning rate is negative ({-row['-rate']:.3g}), so each step climbs the loss. Look for a "
        f"flipped sign, or a schedule that has run past its end. {_SCHEDULES}"
    )


def zero_rate(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    if row["rate"] or row["-rate"]:
        return None
    return (
        f"At update {row['update'] + 1:,}, the learning rate has been zero for several updates and the run "
        f"goes on, so nothing is learnt. Its schedule is probably too short. {_SCHEDULES}"
    )


def zero_updates(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    if "minibatch.learning_rate" in row["given"] or any(row.get("update_norms", [1])):
        return None
    if not 0 < (total := sum(row["grad_norms"])) < math.inf:
        return None
    return (
        f"The optimiser's updates have all been zero for {config.patience} updates, although the gradients "
        f"have norms that add up to {total:.3g}. The learning rate has probably reached zero early. "
        f"{_SCHEDULES}"
    )


def exploding_gradients(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    norms = row["grad_norms"]
    if max(norms) <= config.max_grad_norm or not math.isfinite(sum(norms)):  # NaN has its own alarm
        return None
    return (
        f"The gradient of {row['names'][norms.index(max(norms))]} had a norm of {max(norms):.3g}, which "
        "swamps the optimiser's statistics or, once clipped, every other gradient. Try scaling the rewards "
        "and observations, or a lower learning rate."
    )


def vanishing_gradients(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    """Take a gradient of exactly zero for that of a frozen layer, as long as the actor and critic learn."""
    is_stuck = (
        (notes.policy_is_still and not notes.improved)
        or notes.explained_variance < config.min_explained_variance
        or any(network != "some" for network in notes.cut)
    )
    may_have_converged = notes.improved and not is_stuck  # a critic can fit a solved task exactly
    vanished = [
        name
        for name, norm in zip(row["names"], row["grad_norms"], strict=True)
        if 0 <= norm < config.min_grad_norm and (not may_have_converged if norm else is_stuck)
    ]
    if (share := len(vanished) / len(row["names"])) < 0.33:
        return None
    return (
        f"{share:.0%} of the parameter arrays, {vanished[0]} among them, have had next to no gradient for "
        f"{config.patience} updates, so they do not learn. Look for a stop_gradient, saturated units or a "
        "loss weight of zero."
    )


def params_unchanged(row: Row, notes: Notes, config: HealthConfig) -> str | None:
    earlier, push, norms = notes.fingerprint, notes.push, row.get("weight_norms", ())
    notes.fingerprint, notes.push = hash(tuple(norms)), 0.0
    if notes.fingerprint != earlier or not push or not norms:
        return None
    return (
        "The parameters have not changed for several updates, although their gradients or updates have "
        f"norms that add up to {push:.3g}. Keep what apply_updates returns, and carry it into the next "
        "update."
    )


class Watch(NamedTuple):
    """One way to an alarm. Checkpoints know its latch by the name of its function.

    Attributes:
        needs: Paths of signals. It reads the row of the first.
        wait: For how many updates in a row the fault must show.
    """

    alarm: AlarmName
    check: Callable[[Row, Notes, HealthConfig], str | None]
    needs: tuple[str, ...]
    wait: int | Literal["patience"] = 0


GENERAL_WATCHES = (
    Watch("first_ratio_error", first_ratio_error, ("minibatch.log_ratio",)),
    Watch("kl_spike", kl_spike, ("minibatch.log_ratio",)),
    Watch("entropy_collapse", entropy_collapse, ("minibatch.entropy", "rollout.action")),
    Watch(
        "critic_explains_nothing",
        critic_explains_nothing,
        ("rollout.value", "rollout.value_target"),
        "patience",
    ),
    Watch("exploding_gradients", exploding_gradients, ("gradients",)),
    Watch("vanishing_gradients", vanishing_gradients, ("gradients",), "patience"),
    Watch("dormant_units", dormant_units, ("activations",), "patience"),
)
"""When one of these lacks a signal, a run says so as it starts. The others are listed when it ends."""

WATCHES = (
    *GENERAL_WATCHES,
    Watch("reward_constant", reward_constant, ("rollout",)),
    Watch("observation_constant", observation_constant, ("rollout.obs",), 5),
    Watch("params_not_updated", params_unchanged, ("params", "gradients"), 5),
    Watch("learning_rate", negative_rate, ("minibatch.learning_rate",)),
    Watch("learning_rate", zero_rate, ("minibatch.learning_rate",), 5),
    Watch("learning_rate", zero_updates, ("gradients",), "patience"),
)
