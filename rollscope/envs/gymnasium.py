"""Envs from Gymnasium, stepped on the host as one of its vector envs."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax
import numpy as np

from rollscope.core.errors import InputError, MissingExtraError, require
from rollscope.envs._adapting import action_space_of, blaming_options, check_task
from rollscope.envs._drawing import check_mujoco_can_draw
from rollscope.envs.host import HostVector
from rollscope.envs.types import Action, Obs
from rollscope.envs.vector import BaseEnv, Outcome, VectorEnv

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = require("gymnasium", extra="gymnasium")

from rollscope.envs._stepper import Metrics, Stepper, unsupported_part

Vector = Literal["sync", "async"] | Callable[[int], gym.vector.VectorEnv]

_Choice = TypeVar("_Choice")

# A fork of a process that runs JAX's threads can deadlock.
_VECTORS: dict[str, Callable[..., gym.vector.VectorEnv]] = {
    "sync": gym.vector.SyncVectorEnv,
    "async": partial(gym.vector.AsyncVectorEnv, context="spawn"),
}
_MODES = {"same_step": gym.vector.AutoresetMode.SAME_STEP, "next_step": gym.vector.AutoresetMode.NEXT_STEP}


class GymnasiumEnv(BaseEnv):
    """The env of `make("gymnasium:<task>")`.

    Making one steps a spare env, to learn the shapes and the metrics that the compiled update needs.

    Args:
        kind: The env's class, where the task is not registered.
        env: A function that makes one env of your own. The task is then only its name.
        vector: How to step many: in turn, in a process each, or by your function of their number.
        autoreset: By default `"same_step"`, which spends no step on a reset.
        metrics: The numbers in `info` to log. By default, those that a first episode has.
        **options: For `gymnasium.make`, or for `env`.
    """

    on_host = True
    _seconds_for_first_episode = 2.0

    def __init__(
        self,
        name: str,
        kind: type[gym.Env] | None = None,
        /,
        *,
        env: Callable[..., gym.Env] | None = None,
        vector: Vector = "sync",
        autoreset: Literal["same_step", "next_step"] | None = None,
        metrics: Iterable[str] | None = None,
        **options: object,
    ) -> None:
        self.name = name
        self._single: Callable[..., gym.Env] | None = None
        if callable(vector):
            given = [key for key, value in (("env", env), ("autoreset", autoreset)) if value] + [*options]
            if given:
                raise InputError(f"{self.name} has its own `vector`, which leaves no use for {given[0]}.")
            self.vector = spare = vector
        else:
            if not callable(env) and env is not None:
                raise InputError(f"The trainer needs many of {name}: give `env` a function that makes one.")
            self._single = partial(env or partial(gym.make, _spec(name.partition(":")[2], kind)), **options)
            self._mode = _chosen("autoreset", autoreset or "same_step", _MODES)
            self.vector = _repeating(self._single, _chosen("vector", vector, _VECTORS), self._mode)
            spare = _repeating(self._single, gym.vector.SyncVectorEnv, self._mode)
        self._own = env is not None
        defining = {"env": env, "vector": vector if callable(vector) else None, "autoreset": autoreset}
        self.made_with = {key: value for key, value in defining.items() if value} | options
        names = None if metrics is None else (metrics,) if isinstance(metrics, str) else tuple(metrics)
        try:
            with blaming_options(self.name, options):
                stepper = Stepper(spare, 1, Metrics(names or ()))
        except gym.error.DependencyNotInstalled as error:
            raise MissingExtraError(f"{self.name} needs more than Gymnasium itself: {error}") from error
        with closing(stepper):
            self._learn_from(stepper, finds_metrics=names is None)

    def _learn_from(self, stepper: Stepper, *, finds_metrics: bool) -> None:
        """Read the spaces, the metrics and the ways to draw from the spare env."""
        envs = stepper.envs
        if stepper.mode not in _MODES.values():
            raise InputError(f"The vector env of {self.name} must reset by itself, but that is disabled.")
        self.action_space = action_space_of(self.name, envs.single_action_space)
        if (part := unsupported_part(envs.single_observation_space)) is not None:
            raise InputError(f"{self.name} observes a {type(part).__name__}, which has no fixed shape.")
        stepper.reset(0)
        envs.action_space.seed(0)
        if finds_metrics:
            stepper.metrics = _metrics_of_an_episode(stepper, self._seconds_for_first_episode)
        self._example = Outcome(**stepper.step(stepper.random_action()))
        self.metrics = Metrics(stepper.metrics.names, frozenset(stepper.flags), warns_of_others=finds_metrics)
        self._filmed_as_made = envs.render_mode == "rgb_array"
        self._has_frames = "rgb_array" in envs.metadata.get("render_modes", ())
        self._on_mujoco = any(hasattr(one.unwrapped, "mujoco_renderer") for one in getattr(envs, "envs", ()))

    @property
    def can_render(self) -> bool:
        if self._on_mujoco:
            check_mujoco_can_draw(self.name)
        if self._has_frames and not self._filmed_as_made and (self._own or self._single is None):
            raise InputError(f"To film {self.name}, your function must make it with render_mode='rgb_array'.")
        return self._has_frames

    def vectorized(self, num_envs: int, seed: int, *, render: bool = False) -> VectorEnv:
        vector = self.vector
        if render and self._single:
            single = self._single if self._own else partial(self._single, render_mode="rgb_array")
            vector = _repeating(single, gym.vector.SyncVectorEnv, self._mode)
        return _LocalVector(self, Stepper(vector, num_envs, self.metrics), self.blank(num_envs), seed)

    def blank(self, num_envs: int) -> Outcome:
        """Make an outcome of zeros for that many envs."""
        return jax.tree.map(lambda leaf: np.zeros((num_envs, *leaf.shape[1:]), leaf.dtype), self._example)


class _LocalVector(HostVector):
    def __init__(self, env: BaseEnv, stepper: Stepper, example: Outcome, seed: int) -> None:
        super().__init__(env, example)
        self._stepper, self._seeds = stepper, np.random.default_rng(seed)
        if (made := stepper.envs.num_envs) != self.num_envs:
            stepper.close()
            raise InputError(f"`vector` was asked for {self.num_envs} envs, and made {made}.")

    def reset_on_host(self) -> Obs:
        # Gymnasium gives env i the seed plus i, so runs with neighbouring seeds would share most envs.
        return self._stepper.reset(int(self._seeds.integers(2**30)))

    def step_on_host(self, action: Action) -> Outcome:
        return Outcome(**self._stepper.step(action))

    def render(self, state: jax.Array) -> np.ndarray:
        jax.block_until_ready(state)
        frames: Any = self._stepper.envs.render()
        return frames[0]

    def close_on_host(self) -> None:
        self._stepper.close()


def _metrics_of_an_episode(stepper: Stepper, seconds: float) -> Metrics:
    """Play at random to an episode's end, since some numbers are given only there, or for that long."""
    first = latest = stepper.step(stepper.random_action())
    deadline = time.monotonic() + seconds
    while not latest["ended"].any() and time.monotonic() < deadline:
        latest = stepper.step(stepper.random_action())
    gives_success_throughout = not np.isnan(first["is_success"]).all()
    return Metrics((*sorted(stepper.seen), *["is_success"] * gives_success_throughout))


def _spec(task: str, kind: Callable[..., gym.Env] | None) -> gym.envs.registration.EnvSpec:
    """Look up a task's spec, which other processes need since they do not know a user's task by name."""
    if kind:
        return gym.envs.registration.EnvSpec("Own-v0", kind)
    module, _, name = task.rpartition(":")
    if module:
        try:
            __import__(module)
        except ModuleNotFoundError as error:
            raise InputError(f"{task!r} names a module that cannot be imported: {error}.") from error
    check_task("Gymnasium", name, gym.registry)
    return gym.spec(name)


def _repeating(
    single: Callable[[], gym.Env], kind: Callable[..., gym.vector.VectorEnv], mode: gym.vector.AutoresetMode
) -> Callable[[int], gym.vector.VectorEnv]:
    """Return a function that makes a vector of so many envs."""
    return lambda num_envs: kind([single] * num_envs, autoreset_mode=mode)


def _chosen(option: str, choice: object, choices: Mapping[str, _Choice]) -> _Choice:
    if not isinstance(choice, str) or choice not in choices:
        raise InputError(f"`{option}` must be {' or '.join(map(repr, choices))}, not {choice!r}.")
    return choices[choice]
