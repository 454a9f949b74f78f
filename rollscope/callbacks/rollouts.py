"""Statistics of what a rollout holds."""

from typing import Any

import jax.numpy as jnp

from rollscope.core.callback import Callback, Signals
from rollscope.core.signals import agent_flags
from rollscope.reducers.stats import Stats
from rollscope.reducers.tree import named_arrays

_MAX_PIXELS = 2**18


class RolloutField(Callback):
    """One field of the rollout, under one key."""

    def __init__(self, field: str, key: str) -> None:
        self.needs, self._field, self._key = (f"rollout.{field}",), field, key

    def measure(self, signals: Signals) -> dict[str, Any]:
        return {self._key: Stats(getattr(signals.rollout, self._field), mask=signals.rollout.valid)}


class EndRates(Callback):
    """The share of steps that end an episode, and the share that a time limit ends."""

    needs = ("rollout",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        rollout = signals.rollout
        done, truncated, valid = agent_flags(rollout)
        mask = None if rollout.valid is None else valid
        rates = {"done_rate": done, "truncation_rate": None if rollout.truncated is None else truncated}
        return {"rollout_batch": Stats(rates, mask=mask)}


class Observations(Callback):
    """Images (three or more axes a step) are thinned to about 260,000 values, in whole frames."""

    needs = ("rollout.obs",)

    def measure(self, signals: Signals) -> dict[str, Any]:
        rollout, values = signals.rollout, {}
        for key, obs in named_arrays(rollout.obs, "rollout_batch/obs").items():
            values[key] = Stats(obs, mask=rollout.valid)
            if obs.ndim >= 5 and obs.size > _MAX_PIXELS:
                time, envs = obs.shape[:2]
                frames = max(1, _MAX_PIXELS * time * envs // obs.size)
                picked = jnp.unravel_index(jnp.linspace(0, time * envs - 1, frames).astype(int), (time, envs))
                mask = None if rollout.valid is None else agent_flags(rollout)[2].any(axis=-1)[picked]
                values[key] = Stats(obs[picked], mask=mask)
        return values
