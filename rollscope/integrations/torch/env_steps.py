"""Makes a `Rollout` of what the env gave at each step and what the loop gives at the update."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

from rollscope.core.errors import InputError, warn_user
from rollscope.core.signals import Rollout
from rollscope.integrations.torch.infos import Info, Infos
from rollscope.integrations.torch.tensors import (
    Array,
    by_field,
    by_path,
    columns,
    copied,
    field_of,
    filled,
    on_host,
    room_for,
    stacked,
)
from rollscope.reducers.tree import Tree

_FLAGS = ("terminated", "truncated")
_OF_UPDATE = [field.name for field in dataclasses.fields(Rollout) if field.name not in ("reward", *_FLAGS)]
_VECTORS = ("obs", "action")
"""The fields in which a last axis of one is a dimension."""
_SCORE = "episode/r"
_MANY_STEPS = 2**16

Arrays = dict[str, np.ndarray]
Tables = Mapping[str, np.ma.MaskedArray]


class EnvSteps:
    """The steps since the last update.

    Attributes:
        under_way: `[env]`: the envs whose present episode was not seen from its start, and is not counted.
        dummies: How many steps of the latest rollout only reset an env.
        size: How many steps it had in all.
    """

    def __init__(self, autoreset: Literal["same_step", "next_step"] | None) -> None:
        if autoreset not in ("same_step", "next_step", None):
            raise InputError(f"`autoreset` must be 'same_step' or 'next_step', not {autoreset!r}.")
        self.under_way: np.ndarray | None = None
        self.dummies = self.size = 0
        self._autoreset = autoreset
        self._steps: list[dict[str, Array]] = []
        self._infos = Infos()
        self._has_info = self._is_gymnasium = False
        self._has_scores = self._lacks_scores = self._has_successes = False
        self._last_ends: np.ndarray | None = None
        self._metric_names: list[str] | None = None
        self._continuous: set[str] = set()
        self._room = 0

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, reward: Tree, terminated: Tree, truncated: Tree, info: Info | None) -> None:
        if info is not None:
            self._has_info = True
            self._is_gymnasium = isinstance(info, dict) and isinstance(terminated, np.ndarray)
        if info is not None and len(info):
            self._infos.add(len(self._steps), info)
        given = by_path({"reward": reward, "terminated": terminated, "truncated": truncated})
        self._steps.append({path: copied(array) for path, array in given.items()})
        if len(self._steps) == _MANY_STEPS:
            warn_user(f"`step` was called {_MANY_STEPS:,} times, and nothing is logged until `update` is.")

    def take(self, fields: Mapping[str, Tree]) -> tuple[Rollout, Arrays]:
        """Give the rollout, and by key the numbers of `info` that are not there at every step."""
        arrays, infos = self._on_host(fields), self._infos
        self._steps, self._infos = [], Infos()
        shape = arrays["terminated"].shape[:2]
        tables, loose = infos.read(*shape)
        ended = np.asarray(
            (arrays["terminated"] | arrays.get("truncated", False)).reshape(*shape, -1).all(-1)
        )
        is_real = ~self._dummy_steps(arrays, ended, infos)
        self.dummies, self.size = int((~is_real).sum()), ended.size
        arrays["valid"] = (arrays.get("valid", is_real).astype(bool).T & is_real.T).T

        if "episode_return" not in fields and (scores := self._scores(tables, ended)) is not None:
            arrays["episode_return"] = scores
        if self.under_way is not None:
            is_first_end = ended & (ended.cumsum(axis=0) == 1) & self.under_way
            arrays["abandoned"], self.under_way = is_first_end, self.under_way & ~ended.any(axis=0)
        metrics = {key: table for key, table in tables.items() if key != _SCORE}
        self._has_successes |= "is_success" in metrics
        if self._has_successes and "is_success" not in fields:
            arrays["is_success"] = filled(metrics.get("is_success", np.ma.masked_all(shape)))
        arrays = self._steady(metrics, is_real) | arrays
        loose |= {
            key: table.compressed() for key, table in metrics.items() if f"env_metrics/{key}" not in arrays
        }

        # A shorter rollout is padded at its start, so that its last step stays the last.
        self._room = room_for(shape[0], self._room)
        if padding := self._room - shape[0]:
            arrays = {
                path: np.pad(array, [(padding, 0)] + [(0, 0)] * (array.ndim - 1))
                for path, array in arrays.items()
            }
        return Rollout(**{"env_metrics": {} if self._has_info else None, **by_field(arrays)}), loose

    def _on_host(self, fields: Mapping[str, Tree]) -> Arrays:
        """Copy every array to the host, shaped `[time, env, ...]`."""
        if unknown := fields.keys() - {*_OF_UPDATE}:
            raise InputError(f"`update` has no field `{min(unknown)}`. It takes {', '.join(_OF_UPDATE)}.")
        if not self._steps:
            raise InputError(
                "`update` needs a call of `step(reward, terminated, truncated)` for each env step."
            )
        arrays = {path: stacked(path, column) for path, column in columns("step", self._steps).items()}
        if "terminated" not in arrays:
            raise InputError("`step` needs `terminated` as an array with a flag for each env.")
        is_one_env = arrays["terminated"].ndim == 1
        shape = (len(self._steps), 1 if is_one_env else arrays["terminated"].shape[1])
        arrays |= {path: on_host(path, array) for path, array in by_path(fields).items()}
        for path, array in arrays.items():
            if is_one_env and array.ndim and array.shape[:2] != shape:
                array = array[:, None]
            if array.shape[:2] != shape:
                raise InputError(
                    f"`{path}` must be shaped [time, env, ...], which is [{shape[0]}, {shape[1]}, ...] after "
                    f"{shape[0]} calls of `step` for {shape[1]} envs, but it is {list(arrays[path].shape)}."
                )
            if array.shape[2:] == (1,) and field_of(path) not in _VECTORS:
                array = array[..., 0]
            if field_of(path) == "action" and self._is_discrete(path, array):
                array = array.astype(np.int32)
            arrays[path] = array.astype(bool) if path in _FLAGS else array
        return arrays

    def _is_discrete(self, path: str, actions: np.ndarray) -> bool:
        """Tell whether all actions so far were whole numbers. CleanRL stores discrete ones as floats."""
        if path not in self._continuous and (actions != actions.round()).any():
            self._continuous.add(path)
        return path not in self._continuous

    def _dummy_steps(self, arrays: Arrays, ended: np.ndarray, infos: Infos) -> np.ndarray:
        """Find the steps that only reset an env. Such a step follows an end, and has no reward and no end."""
        last = np.zeros_like(ended[:1]) if self._last_ends is None else self._last_ends
        if last.shape != ended[:1].shape:
            raise InputError(f"`step` was given {last.size} envs at first, and now {ended.shape[1]}.")
        after_end, self._last_ends = np.concatenate([last, ended[:-1]]), ended[-1:]
        if self._autoreset is None and infos.has_final_step:
            self._autoreset = "same_step"
        if self._autoreset is None and after_end.any():
            rewards = [
                each.reshape(*ended.shape, -1) for path, each in arrays.items() if field_of(path) == "reward"
            ]
            is_eventful = ended | np.concatenate(rewards, axis=-1).any(axis=-1)
            if is_eventful[after_end].any():
                self._autoreset = "same_step"
            elif self._is_gymnasium or is_eventful[~after_end].mean() > 0.9:
                self._autoreset = "next_step"
            else:
                self._autoreset = "same_step"
                warn_user(
                    "Rewards are too sparse to show whether the step after an episode's end is a dummy, so "
                    'it is counted as real. Give `step` the `info`, or `watch` autoreset="same_step" or '
                    '"next_step".'
                )
        return after_end & (self._autoreset == "next_step")

    def _scores(self, tables: Tables, ended: np.ndarray) -> np.ndarray | None:
        """Give the scores of `RecordEpisodeStatistics`, which sees rewards before wrappers change them."""
        self._has_scores |= _SCORE in tables
        if self._has_scores:
            return filled(tables.get(_SCORE, np.ma.masked_all(ended.shape)))
        # Atari's wrappers end an episode with each life, long before the first game gives a score.
        lives = tables["lives"].filled(0) if "lives" in tables else np.zeros(ended.shape)
        self._lacks_scores |= (ended & (lives == 0)).any() or "lives" not in tables
        return None if self._lacks_scores else np.full(ended.shape, np.nan, np.float32)

    def _steady(self, metrics: Tables, is_real: np.ndarray) -> Arrays:
        """Give the metrics that every step of the first rollout had, which episodes can reduce too."""
        if self._metric_names is None:
            self._metric_names = [
                key for key, table in metrics.items() if not np.ma.is_masked(table[is_real])
            ]
        absent = np.ma.masked_all(is_real.shape)
        tables = {f"env_metrics/{key}": metrics.get(key, absent) for key in self._metric_names}
        return {
            path: filled(table) if np.ma.is_masked(table[is_real]) else table.data
            for path, table in tables.items()
        }
