"""What can be read from a Stable-Baselines3 or SBX model. Importing this imports PyTorch."""

import functools
from typing import Any

import numpy as np
import torch
from flax.training.train_state import TrainState
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rollscope.core.levels import NONE, Level
from rollscope.core.signals.parameters import Gradients, named_parameters
from rollscope.integrations.shared.coverage import OFF_POLICY, SB3_ON_POLICY, SBX_ON_POLICY, Coverage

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
    return SBX_ON_POLICY if _train_states(model) else SB3_ON_POLICY


def weights_of(model: Any) -> dict[str, Any]:
    """The trained arrays by path. Target networks are copies, and are left out."""
    if states := _train_states(model):
        return {name: named_parameters(state.params) for name, state in states.items()}
    return {name: weight.detach().float().cpu().numpy().copy() for name, weight in _tensors(model).items()}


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


class GradientHooks:
    """Each array's gradient norm at each step of the policy's optimiser, from before clipping."""

    def __init__(self, model: Any) -> None:
        tensors = dict(sorted(_tensors(model).items()))
        self._names = tuple(tensors)
        self._zero = torch.zeros((), device=model.device)
        self._latest: dict[str, torch.Tensor] = {}
        self._steps: list[torch.Tensor] = []
        self._handles = [
            model.policy.optimizer.register_step_pre_hook(self._on_step),
            *(
                tensor.register_hook(functools.partial(self._on_grad, name))
                for name, tensor in tensors.items()
            ),
        ]

    def take(self) -> Gradients:
        """The steps since the last call, padded to a power of two so that early stopping seldom compiles."""
        steps, self._steps = self._steps, []
        norms = np.zeros((len(self._names), 1 << max(len(steps) - 1, 0).bit_length()), np.float32)
        if steps:
            norms[:, : len(steps)] = torch.stack(steps, dim=1).cpu().numpy()
        arrays: tuple[Any, ...] = (norms, None, np.arange(norms.shape[1]) < len(steps))
        return Gradients(self._names, *arrays)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _on_grad(self, name: str, grad: torch.Tensor) -> None:
        self._latest[name] = grad.detach().float().norm()

    def _on_step(self, *_: Any) -> None:
        self._steps.append(torch.stack([self._latest.pop(name, self._zero) for name in self._names]))


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    return {
        name.replace(".", "/"): tensor
        for name, tensor in model.policy.named_parameters()
        if tensor.requires_grad and not name.split(".")[0].endswith("_target")
    }


def _train_states(model: Any) -> dict[str, TrainState]:
    """Where SBX keeps its networks."""
    found = vars(model.policy).items()
    return {name.removesuffix("_state"): state for name, state in found if isinstance(state, TrainState)}
