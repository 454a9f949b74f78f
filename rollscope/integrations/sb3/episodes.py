"""Reads episodes and other numbers from the `info`s of a `VecEnv`. Importing this imports PyTorch."""

import numbers
from collections.abc import Mapping, Sequence

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped

from rollscope.callbacks.episodes.finished import Episode
from rollscope.callbacks.episodes.live import REWARD_SUM
from rollscope.integrations.shared.calls import Variables

TRUNCATED = "TimeLimit.truncated"
_BOOKKEEPING = (TRUNCATED, "episode", "terminal_observation")


class EpisodeCounter:
    """Trusts the library's `Monitor` where there is one.

    That sits inside the wrappers which clip rewards or end an episode with each life, so it alone sees the
    real score. Without one, rewards are summed here.

    Args:
        under_way: The envs are in mid-episode, so the first sum of each has lost its start.
    """

    def __init__(self, env: VecEnv, *, under_way: bool) -> None:
        self._monitored = is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        self._whole = np.full(env.num_envs, not under_way)

    def step(self, rewards: np.ndarray, dones: np.ndarray, infos: Sequence[Variables]) -> list[Episode]:
        self._returns += rewards
        self._lengths += 1
        episodes = []
        for env in np.flatnonzero(dones).tolist():
            info = infos[env]
            summed = {"r": self._returns[env], "l": self._lengths[env]} if self._whole[env] else None
            if totals := info.get("episode") if self._monitored else summed:
                extras = {key: value for key, value in totals.items() if key not in ("r", "l", "t")}
                if self._monitored and summed:
                    extras[REWARD_SUM] = summed["r"]
                episode = Episode(
                    reward=float(totals["r"]),
                    length=int(totals["l"]),
                    truncated=bool(info.get(TRUNCATED)),
                    metrics=numbers_in({"is_success": info.get("is_success"), **extras}),
                )
                episodes.append(episode)
            if totals or not self._monitored:  # otherwise only a life was lost
                self._returns[env], self._lengths[env], self._whole[env] = 0, 0, True
        return episodes


def numbers_in(info: Variables, prefix: str = "") -> dict[str, float]:
    """Pick the entries that are single numbers, of a mapping that may be nested and hold anything."""
    found = {}
    for key, value in info.items():
        if key in _BOOKKEEPING:
            continue
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if isinstance(value, Mapping):
            found.update(numbers_in(value, f"{prefix}{key}/"))
        elif isinstance(value, numbers.Real):
            found[f"{prefix}{key}"] = value  # type: ignore[assignment]
    return found
