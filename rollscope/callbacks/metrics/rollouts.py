"""Statistics of what a rollout holds."""

import jax
import jax.numpy as jnp

from rollscope.callbacks.part import Part
from rollscope.core.callback import Signals
from rollscope.core.signals.rollout import Rollout, agent_flags, mask_of, time_and_envs
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import Mask, mask_for, named_leaves

_THINNED_SIZE, _MOST_VALUES = 2**18, 2**22


class RolloutField(Part):
    """One field of the rollout, under one key."""

    def __init__(self, field: str, key: str) -> None:
        self.needs, self._field, self._key = (f"rollout.{field}",), field, key
        self.is_only_shown = field != "reward"  # which may be sparse

    def measure(self, signals: Signals) -> dict[str, Stats]:
        rollout, measured = signals.rollout, {}
        for key, leaf in named_leaves(getattr(rollout, self._field), self._key).items():
            valid = mask_of(rollout, self._field, leaf)
            measured[key] = (
                _thinned(key, leaf, valid) if self._is_bulky(leaf, rollout) else Stats(leaf, mask=valid)
            )
        return measured

    def _is_bulky(self, leaf: jax.Array, rollout: Rollout) -> bool:
        """Say whether an array is to be thinned. Rewards may be sparse, so they never are."""
        is_image = self._field == "obs" and leaf.ndim >= 5
        has_frames = self._field != "reward" and leaf.ndim > 2 and leaf.shape[:2] == time_and_envs(rollout)
        return has_frames and leaf.size > (_THINNED_SIZE if is_image else _MOST_VALUES)


def _thinned(key: str, values: jax.Array, valid: Mask) -> Stats:
    """Keep whole frames, spread over time and envs. Only a frame that is too large is thinned too."""
    time, envs = values.shape[:2]
    frames = max(1, _THINNED_SIZE * time * envs // values.size)
    picked = jnp.unravel_index(jnp.linspace(0, time * envs - 1, frames).astype(int), (time, envs))
    stride = values[0, 0].size // _MOST_VALUES * 30 + 1  # never a multiple of the usual numbers of channels

    def thin(array: jax.Array) -> jax.Array:
        return array[picked].reshape(frames, -1)[:, ::stride]

    return Stats(thin(values), mask=None if valid is None else thin(mask_for(key, values.shape, valid)))


class EndRates(Part):
    """The share of steps that end an episode, and the share that a time limit ends."""

    needs = ("rollout",)

    def measure(self, signals: Signals) -> dict[str, Stats]:
        rollout = signals.rollout
        done, truncated, valid = agent_flags(rollout)
        mask = None if rollout.valid is None else valid
        rates = {"done_rate": done, "truncation_rate": None if rollout.truncated is None else truncated}
        return {"rollout_batch": Stats(rates, mask=mask)}
