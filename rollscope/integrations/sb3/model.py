"""What can be read from a Stable-Baselines3 or SBX model. Importing this imports PyTorch."""

from typing import Any

from flax.training.train_state import TrainState
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rollscope.core.levels import NONE, Level
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.shared.coverage import OFF_POLICY, SB3_ON_POLICY, SBX_ON_POLICY, Coverage
from rollscope.integrations.torch import network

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


def coverage_of(model: Any) -> Coverage:
    if not isinstance(model, OnPolicyAlgorithm):
        return OFF_POLICY
    return SBX_ON_POLICY if train_states(model) else SB3_ON_POLICY


def weights_of(model: Any) -> dict[str, Any]:
    """Give the trained arrays by path. Target networks are copies, and are left out."""
    if states := train_states(model):
        return {name: named_parameters(state.params) for name, state in states.items()}
    return network.weights_of(network.trained_tensors(model.policy))


def translated(model: Any, recorded: dict[str, float]) -> dict[Level, dict[str, float]]:
    """What went to the model's logger, under rollscope's keys where there is one."""
    values: dict[Level, dict[str, float]] = {NONE: {}, Level.LOSSES: {}, Level.ACTOR_EXTRA: {}}
    for key, value in recorded.items():
        if key == "train/entropy_loss":
            values[Level.ACTOR_EXTRA]["policy/entropy/mean"] = -value
            values[Level.LOSSES]["losses/regularization/mean"] = model.ent_coef * value
        elif not key.startswith(_MEASURED_HERE):
            flag, ours = _KEYS.get(key, (Level.LOSSES if key.startswith("train/") else NONE, key))
            values[flag][ours] = value
    return values


def train_states(model: Any) -> dict[str, TrainState]:
    """Give SBX's networks by name. A model of Stable-Baselines3 has none."""
    found = vars(model.policy).items()
    return {name.removesuffix("_state"): state for name, state in found if isinstance(state, TrainState)}
