"""Reads a Stable-Baselines3 or SBX model. Importing this imports PyTorch."""

import torch
from flax.training.train_state import TrainState
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rollscope.core.levels import NONE, Level
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.shared.calls import Variables
from rollscope.integrations.shared.coverage import OFF_POLICY, SB3, SBX, Coverage
from rollscope.integrations.torch import network
from rollscope.integrations.torch.tensors import log_of
from rollscope.reducers.tree import Tree

_KEYS = {
    "train/policy_gradient_loss": (Level.LOSSES, "losses/actor/mean"),
    "train/policy_loss": (Level.LOSSES, "losses/actor/mean"),
    "train/actor_loss": (Level.LOSSES, "losses/actor/mean"),
    "train/value_loss": (Level.LOSSES, "losses/critic/mean"),
    "train/critic_loss": (Level.LOSSES, "losses/critic/mean"),
    "train/learning_rate": (Level.LOSSES, "learning_rate"),
    "train/approx_kl": (Level.ACTOR_EXTRA, "policy/approx_kl/mean"),
    "train/clip_fraction": (Level.ACTOR_EXTRA, "losses/clipping_fraction/mean"),
}
_MEASURED_HERE = ("time/", "rollout/ep_", "train/explained_variance")


def coverage_of(model: BaseAlgorithm) -> Coverage:
    if not isinstance(model, OnPolicyAlgorithm):
        return OFF_POLICY
    return SBX if train_states(model) else SB3


def weights_of(model: BaseAlgorithm) -> dict[str, Tree]:
    """Give the trained arrays by path. Target networks are copies, and are left out."""
    if states := train_states(model):
        return {name: named_parameters(state.params) for name, state in states.items()}
    return network.weights_of(network.trained_tensors(model.policy))


def translated(
    model: BaseAlgorithm, recorded: dict[str, float], has_kl: bool
) -> dict[Level, dict[str, float]]:
    """Give what went to the model's logger, under rollscope's keys where there is one.

    Args:
        has_kl: The KL comes from all minibatches, so the library's, of the last epoch, keeps its own name.
    """
    values: dict[Level, dict[str, float]] = {NONE: {}, Level.LOSSES: {}, Level.ACTOR_EXTRA: {}}
    for key, value in recorded.items():
        if key == "train/entropy_loss":
            values[Level.ACTOR_EXTRA]["policy/entropy/mean"] = -value
            values[Level.LOSSES]["losses/regularization/mean"] = vars(model)["ent_coef"] * value
        elif key == "train/approx_kl" and has_kl:
            values[Level.ACTOR_EXTRA][key] = value
        elif not key.startswith(_MEASURED_HERE):
            flag, ours = _KEYS.get(key, (Level.LOSSES if key.startswith("train/") else NONE, key))
            values[flag][ours] = value
    return values


def minibatch_of(loop: Variables) -> dict[str, Tree] | None:
    """Read a gradient step from the variables of `train`, if it has those of PPO and A2C."""
    if not loop.keys() >= {"rollout_data", "policy_loss", "value_loss", "values", "log_prob", "advantages"}:
        return None
    batch, log_prob = loop["rollout_data"], loop["log_prob"]
    samples = {
        "log_prob": log_prob,
        "value": loop["values"],
        "old_value": getattr(batch, "old_values", None),
        "value_target": getattr(batch, "returns", None),
        "advantage": loop["advantages"],
        "entropy": loop.get("entropy"),
        "valid": getattr(batch, "mask", None),  # sb3-contrib's recurrent buffer pads its sequences
    }
    ratio, old_log_prob = loop.get("ratio"), getattr(batch, "old_log_prob", None)
    given = [each for each in (*samples.values(), ratio, old_log_prob) if each is not None]
    if not all(isinstance(each, torch.Tensor) and each.numel() == len(log_prob) for each in given):
        return None  # a variant, as with several value heads, whose own means are logged instead
    if ratio is not None:
        samples["log_ratio"] = log_of(ratio)
    elif old_log_prob is not None:
        samples["log_ratio"] = log_prob.detach().ravel() - old_log_prob.ravel()
    losses = {"actor": loop["policy_loss"], "critic": loop["value_loss"], "total": loop.get("loss")}
    return {"losses": losses, "clip_range": loop.get("clip_range"), **samples}


def train_states(model: BaseAlgorithm) -> dict[str, TrainState]:
    """Give SBX's networks by name. A model of Stable-Baselines3 has none."""
    found = vars(model.policy).items()
    return {name.removesuffix("_state"): state for name, state in found if isinstance(state, TrainState)}
