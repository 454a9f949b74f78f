"""A Gymnasium vector env in NumPy, the same in either autoreset mode.

Ray workers get this module by value, so it imports nothing of rollscope, and they never load JAX.
"""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array, iterate


class Metrics(NamedTuple):
    """The numbers to take from `info`, with `/` in nested names.

    Attributes:
        flags: Those that are known to be booleans.
        warns_of_others: Whether a step that has any other number gives a warning.
    """

    names: tuple[str, ...]
    flags: frozenset[str] = frozenset()
    warns_of_others: bool = False


class Stepper:
    """Steps the envs that `vector(num_envs)` makes.

    Attributes:
        seen: The names in `metrics`, and those of the other numbers that a step's `info` has had.
        flags: The names of the booleans that it has had.
    """

    def __init__(self, vector: Callable[[int], VectorEnv], num_envs: int, metrics: Metrics) -> None:
        self.seen, self.flags = set(metrics.names), set(metrics.flags)
        self.envs, self.metrics = vector(num_envs), metrics
        # At once: Gymnasium writes the mode into a class attribute, where the next vector env overwrites it.
        self.mode = AutoresetMode(self.envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._ended = np.zeros(num_envs, bool)
        self._had_flag: dict[str, np.ndarray] = {}
        self._recorder, self._tells_success = _vector_recorder(self.envs), False
        self._keeps_score = self._recorder is not None or _each_records(self.envs.unwrapped)

    def reset(self, seed: int) -> Any:
        self._ended, self._had_flag = np.zeros_like(self._ended), {}
        return self._encoded(self.envs.reset(seed=seed)[0])

    def step(self, action: Any) -> dict[str, Any]:
        """Step the envs, and give the fields of an `Outcome`."""
        action = _shifted(self.envs.single_action_space, action, 1)
        obs, reward, terminated, truncated, info = self.envs.step(action)
        dummy, self._ended = self._ended, np.logical_or(terminated, truncated)
        final_obs, numbers = obs, _numbers(info, self.flags)
        if self.mode == AutoresetMode.SAME_STEP and self._ended.any():
            final_obs = self._with_final(obs, info["final_obs"])
            if self._recorder is not None:
                _start_episodes(self._recorder, self._ended)
            # Where an episode ended, `info` is the next one's, from its reset.
            last = _episode_statistics(numbers) | _numbers(info.get("final_info", {}), self.flags)
            numbers = {
                name: np.where(self._ended, last.get(name, np.nan), numbers.get(name, np.nan))
                for name in last | numbers
            }
        valid = ~dummy if self.mode == AutoresetMode.NEXT_STEP else None
        self._note_names(numbers, valid)
        names, absent = self.metrics.names, np.full(len(dummy), np.nan, np.float32)
        metrics = {name: self._metric(name, numbers.get(name, absent), valid) for name in names}
        score = _score(numbers, self._ended) if self._keeps_score else None
        self._tells_success |= "is_success" in numbers  # some envs say it only when it is true
        success = np.nan_to_num(numbers.get("is_success", absent)) if self._tells_success else absent
        return {
            "obs": self._encoded(obs),
            "final_obs": self._encoded(final_obs),
            "reward": np.asarray(reward, np.float32),
            "terminated": np.asarray(terminated, bool),
            "truncated": np.asarray(truncated, bool),
            "ended": self._ended if score is None else truncated | ~np.isnan(score),
            "episode_return": score,
            "is_success": None if "is_success" in names else np.asarray(success, np.float32),
            "valid": valid,
            "metrics": metrics or None,
        }

    def random_action(self) -> Any:
        return _shifted(self.envs.single_action_space, self.envs.action_space.sample(), -1)

    def close(self) -> None:
        self.envs.close()

    def _note_names(self, numbers: Mapping[str, np.ndarray], valid: np.ndarray | None) -> None:
        """Note new names, less those of a reset and those that have a field in the outcome."""
        for name in numbers.keys() - self.seen - _episode_statistics(numbers).keys() - {"is_success"}:
            if not np.isnan(numbers[name] if valid is None else numbers[name][valid]).all():
                self.seen.add(name)
                if self.metrics.warns_of_others:
                    message = f"The env's info has {name!r}. To log it, list it in the option `metrics`."
                    warnings.warn(message, stacklevel=1)

    def _metric(self, name: str, values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
        """Return NaN where a step has no value. A flag that a whole episode lacks is false at its end."""
        if name in self.flags:  # some envs give one only when it is true
            is_given = ~np.isnan(values) if valid is None else ~np.isnan(values) & valid
            had_it = self._had_flag.get(name, False) | is_given
            self._had_flag[name] = had_it & ~self._ended
            values = np.where(self._ended & ~had_it, 0, values)
        return np.asarray(values, np.float32)

    def _with_final(self, obs: Any, finals: np.ndarray) -> Any:
        space, latest = self.envs.single_observation_space, iterate(self.envs.observation_space, obs)
        each = [finals[env] if self._ended[env] else own for env, own in enumerate(latest)]
        return concatenate(space, each, create_empty_array(space, len(each)))

    def _encoded(self, obs: Any) -> Any:
        return _encoded(self.envs.single_observation_space, obs)


def unsupported_part(space: spaces.Space) -> spaces.Space | None:
    """Find a part of an observation space whose values have no fixed shape."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return next((found for found in map(unsupported_part, parts) if found is not None), None)
    fixed = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    return None if isinstance(space, fixed) else space


def _shifted(space: spaces.Space, action: Any, direction: int) -> Any:
    """Shift between our categories, which count from 0, and Gymnasium's, which count from `start`."""
    if isinstance(space, spaces.Dict):
        return {key: _shifted(part, action[key], direction) for key, part in space.items()}
    return np.array(action + direction * np.asarray(getattr(space, "start", 0), int), space.dtype)


def _encoded(space: spaces.Space, batch: Any) -> Any:
    """Encode categories as one-hot, since their numbers say nothing of which are alike."""
    if isinstance(space, spaces.Dict):
        return {key: _encoded(part, batch[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_encoded, space, batch))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        columns = (np.asarray(batch) - space.start).reshape(-1, len(sizes)).T
        hot = [column[:, None] == np.arange(size) for column, size in zip(columns, sizes, strict=True)]
        return np.concatenate(hot, axis=1)
    return np.asarray(batch)


def _vector_recorder(envs: VectorEnv) -> wrappers.vector.RecordEpisodeStatistics | None:
    while isinstance(envs, VectorWrapper):
        if isinstance(envs, wrappers.vector.RecordEpisodeStatistics):
            return envs
        envs = envs.env
    return None


def _each_records(envs: VectorEnv) -> bool:
    """Say whether `RecordEpisodeStatistics` is around each single env."""
    if not isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
        return False
    return all(envs.call("has_wrapper_attr", "return_queue"))


def _start_episodes(recorder: wrappers.vector.RecordEpisodeStatistics, ended: np.ndarray) -> None:
    """Start the wrapper's episodes. It takes the step after an end for a dummy, and would lose its reward."""
    recorder.episode_returns[ended], recorder.episode_lengths[ended] = 0, 0
    recorder.episode_start_times[ended], recorder.prev_dones = time.perf_counter(), np.zeros_like(ended)


def _episode_statistics(numbers: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Find what that wrapper adds as `r`, `l` and `t`, under a key that its user may choose."""
    keys = [name[:-1] for name in numbers if name.endswith("/r") and f"{name[:-1]}l" in numbers]
    return {name: values for name, values in numbers.items() if name[:-1] in keys}


def _score(numbers: Mapping[str, np.ndarray], ended: np.ndarray) -> np.ndarray:
    statistics = _episode_statistics(numbers)
    key = next((name[:-1] for name in statistics), "")
    has_score = ended & (statistics.get(f"{key}l", 0) > 0)
    return np.where(has_score, statistics.get(f"{key}r", 0), np.nan).astype(np.float32)


def _numbers(
    info: Mapping[str, Any], flags: set[str], prefix: str = "", given: np.ndarray | bool = True
) -> dict[str, np.ndarray]:
    """Return the entries with one number for each env, with NaN where an env gave none.

    Args:
        flags: Gets the names of the booleans.
    """
    numbers: dict[str, np.ndarray] = {}
    for key, value in info.items():
        if str(key).startswith("_") or key in ("final_obs", "final_info"):
            continue
        name, has_it = f"{prefix}{key}", info.get(f"_{key}", given)
        if isinstance(value, Mapping):
            numbers |= _numbers(value, flags, f"{name}/", has_it)
        elif isinstance(value, np.ndarray) and value.ndim == 1:
            if value.dtype == object and {*map(type, value)} - {type(None)} == {np.bool_}:
                value = value.astype(bool)  # Gymnasium keeps NumPy's booleans as objects
            if value.dtype == bool:
                flags.add(name)
            if value.dtype.kind in "biuf":
                numbers[name] = np.where(has_it, value, np.nan)
    return numbers
