"""Makes a `Rollout` of what the env gave at each step and what the loop gives at the update."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

from rollscope.core.errors import InputError, warn_user
from rollscope.core.signals import Rollout
from rollscope.integrations.torch.infos import Info, Infos, Table
from rollscope.integrations.torch.tensors import Arrays, by_field, columns, copied, on_host, padded_size
from rollscope.reducers.tree import Tree

Autoreset = Literal["same_step", "next_step"] | None

_OF_STEP = ("reward", "terminated", "truncated")
_OF_UPDATE = [field.name for field in dataclasses.fields(Rollout) if field.name not in _OF_STEP]
_SCORE = "episode/r"
"""Where `RecordEpisodeStatistics` puts the return, from before any wrappers outside it change rewards."""
_MANY_STEPS = 2**16


class EnvSteps:
    """The steps since the last update.

    Attributes:
        under_way: `[env]`: the envs whose present episode was not seen from its start, and is not counted.
        dummies: How many steps of the latest rollout only reset an env.
        size: How many steps it had in all.
    """

    def __init__(self, autoreset: Autoreset) -> None:
        if autoreset not in ("same_step", "next_step", None):
            raise InputError(f"`autoreset` must be 'same_step' or 'next_step', not {autoreset!r}.")
        self.steps: list[tuple[Tree, Tree, Tree]] = []
        self.under_way: np.ndarray | None = None
        self.dummies = self.size = self._length = 0
        self._autoreset, self._infos = autoreset, Infos()
        self._has_info = self._is_gymnasium = False
        self._keys: set[str] = set()
        self._steady_keys: list[str] | None = None
        self._continuous: set[str] = set()
        self._last_ends: np.ndarray | None = None
        self._expects_scores = True

    def add(self, reward: Tree, terminated: Tree, truncated: Tree, info: Info | None) -> None:
        if info is not None:
            self._has_info = True
            self._is_gymnasium = isinstance(info, dict) and isinstance(terminated, np.ndarray)
            if len(info):
                self._infos.add(len(self.steps), info)
        self.steps.append((copied(reward), copied(terminated), copied(truncated)))
        if len(self.steps) == _MANY_STEPS:
            warn_user(f"`step` was called {_MANY_STEPS:,} times, and nothing is logged until `update` is.")

    def take(self, fields: Mapping[str, Tree]) -> tuple[Rollout, Arrays]:
        """Give the rollout, and by key the numbers of `info` that are not there at every step."""
        arrays = self._on_host(fields)
        length, envs = arrays["terminated"].shape[:2]
        done = arrays["terminated"] | arrays.get("truncated", False)
        ended = np.asarray(done.reshape(length, envs, -1).all(axis=-1))
        is_real = ~self._dummy_steps(arrays, ended)
        self.dummies, self.size = int((~is_real).sum()), ended.size
        arrays["valid"] = (arrays.get("valid", is_real).astype(bool).T & is_real.T).T
        if self.under_way is not None:
            arrays["abandoned"] = ended & (ended.cumsum(axis=0) == 1) & self.under_way
            self.under_way = self.under_way & ~ended.any(axis=0)
        of_infos, loose = self._read_infos(ended, is_real)
        arrays = {path: array for path, array in of_infos.items() if path not in fields} | arrays
        self.steps, self._infos = [], Infos()

        # A shorter rollout is padded at its start, so that its last step stays the last.
        self._length = padded_size(length, self._length)
        for path, array in arrays.items() if length < self._length else ():
            arrays[path] = np.pad(array, [(self._length - length, 0)] + [(0, 0)] * (array.ndim - 1))
        return Rollout(**{"env_metrics": {} if self._has_info else None, **by_field(arrays)}), loose

    def _on_host(self, fields: Mapping[str, Tree]) -> Arrays:
        """Copy every array to the host, shaped `[time, env, ...]`."""
        if unknown := fields.keys() - _OF_UPDATE:
            raise InputError(f"`update` has no field `{min(unknown)}`. It takes {', '.join(_OF_UPDATE)}.")
        if not self.steps:
            raise InputError("`update` needs a call of `step(reward, terminated, truncated)` for each step.")
        arrays: Arrays = {}
        given = dict(zip(_OF_STEP, map(list, zip(*self.steps, strict=True)), strict=True), **fields)
        for field, (value,) in columns([given]).items():
            leaves = columns(value, field) if isinstance(value, list) and value else {field: value}
            arrays |= {path: on_host(path, leaf) for path, leaf in leaves.items()}
        if "terminated" not in arrays:
            raise InputError("`step` needs `terminated` as an array with a flag for each env.")
        is_one_env = arrays["terminated"].ndim == 1
        shape = length, envs = len(self.steps), 1 if is_one_env else arrays["terminated"].shape[1]
        for path, array in arrays.items():
            if is_one_env and array.ndim and array.shape[:2] != shape:
                array = array[:, None]
            if array.shape[:2] != shape:
                raise InputError(
                    f"`{path}` must be shaped [time, env, ...], which is [{length}, {envs}, ...] after "
                    f"{length} calls of `step` for {envs} envs, but it is {list(arrays[path].shape)}."
                )
            if array.shape[2:] == (1,) and not path.startswith(("obs", "action")):  # there it is a dimension
                array = array[..., 0]
            if path.startswith("action") and self._is_discrete(path, array):
                array = array.astype(np.int32)
            arrays[path] = array.astype(bool) if path in ("terminated", "truncated") else array
        return arrays

    def _is_discrete(self, path: str, actions: np.ndarray) -> bool:
        """Tell whether all actions so far were whole numbers. CleanRL stores discrete ones as floats."""
        if path not in self._continuous and (actions != actions.round()).any():
            self._continuous.add(path)
        return path not in self._continuous

    def _dummy_steps(self, arrays: Arrays, ended: np.ndarray) -> np.ndarray:
        """Find the steps that only reset an env. Such a step follows an end, and has no reward and no end."""
        last = np.zeros_like(ended[:1]) if self._last_ends is None else self._last_ends
        if last.shape != ended[:1].shape:
            raise InputError(f"`step` was given {last.size} envs at first, and now {ended.shape[1]}.")
        after_end, self._last_ends = np.concatenate([last, ended[:-1]]), ended[-1:]
        if self._autoreset is None and after_end.any():
            rewards = [each for path, each in arrays.items() if path.startswith("reward")]
            events = np.dstack([each.reshape(*ended.shape, -1) for each in (ended, *rewards)])
            self._autoreset = self._autoreset_of(np.asarray(events.any(axis=2)), after_end)
        if self._autoreset is None and self._infos.has_final_step:
            self._autoreset = "same_step"
        return after_end & (self._autoreset == "next_step")

    def _autoreset_of(self, is_eventful: np.ndarray, after_end: np.ndarray) -> Autoreset:
        """Tell the mode from the steps that have a reward or an end, and those that follow an end."""
        if self._infos.has_final_step or is_eventful[after_end].any():
            return "same_step"
        if self._is_gymnasium or is_eventful[~after_end].mean() > 0.9:
            return "next_step"
        warn_user(
            "Rewards are too sparse to show whether the step after an episode's end is a dummy, so it is "
            'counted as real. Give `step` the `info`, or `watch` autoreset="same_step" or "next_step".'
        )
        return "same_step"

    def _read_infos(self, ended: np.ndarray, is_real: np.ndarray) -> tuple[Arrays, Arrays]:
        """Give the rollout's fields that come from `info`, and the values of its other keys.

        Env metrics are the keys that every step of the first rollout had, so that the fields stay the same.
        """
        tables, loose = self._infos.read(*ended.shape)
        absent = Table(np.zeros(ended.shape), np.zeros_like(ended))
        self._keys |= tables.keys()
        if _SCORE not in self._keys:
            # Atari's wrappers end an episode with each life, long before the first game gives a score.
            self._expects_scores &= "lives" in tables and tables["lives"].values[ended].all()
        arrays, scores = {}, tables.pop(_SCORE, absent)
        if _SCORE in self._keys or self._expects_scores:
            arrays["episode_return"] = scores.filled()
        if "is_success" in self._keys:
            arrays["is_success"] = tables.get("is_success", absent).filled()
        if self._steady_keys is None:
            self._steady_keys = [key for key, table in tables.items() if table.is_given[is_real].all()]
        for key in self._steady_keys:
            table = tables.pop(key, absent)
            arrays[f"env_metrics/{key}"] = table.values if table.is_given[is_real].all() else table.filled()
        return arrays, loose | {key: table.values[table.is_given] for key, table in tables.items()}
