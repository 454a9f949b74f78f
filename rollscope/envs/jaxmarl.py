"""Envs from JaxMARL, for agents that share one policy."""

import contextlib
import io
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from rollscope.core.errors import InputError, require
from rollscope.core.signals.rollout import WHOLE_ENV
from rollscope.envs._adapting import action_space_of, blaming_options, check_own_env, check_task
from rollscope.envs._drawing import figure_frame
from rollscope.envs.env import Env, Step, unwrapped
from rollscope.envs.spaces import ACTION_MASK, Box, Discrete, Space
from rollscope.envs.types import EnvState
from rollscope.reducers.tree import Tree

if TYPE_CHECKING:
    from jaxmarl.environments import MultiAgentEnv

# Importing it sets both streams to the process's first ones, which would silence a notebook.
with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
    jaxmarl = require("jaxmarl", extra="jaxmarl")


class JaxMarl(Env):
    """The env of `make("jaxmarl:<task>")`.

    Every agent stays until `__all__` is done, as in JaxMARL's own trainers. An agent's own `done` must not
    end its return: in SMAX, the fallen share the reward for the win.

    Args:
        env: A `MultiAgentEnv` of your own, wrapped or not. The task is then only its name.
        **options: For the task's constructor.
    """

    tells_truncation = False

    def __init__(self, name: str, /, env: "MultiAgentEnv | None" = None, **options: object) -> None:
        if env is None:
            check_task("JaxMARL", task := name.partition(":")[2], jaxmarl.registered_envs)
            with blaming_options(name, options):
                env = jaxmarl.make(task, **options)
        else:
            check_own_env(name, env, "agents", options)
        self.name, self._env = name, env
        obs, state = jax.eval_shape(env.reset, jax.random.key(0))
        self.agents = tuple(env.agents)
        if not isinstance(obs, Mapping) or not all(hasattr(obs.get(agent), "shape") for agent in self.agents):
            raise InputError(f"{name} does not give one observation array for each agent's name.")
        self._spaces = {agent: action_space_of(name, env.action_space(agent)) for agent in self.agents}
        self.action_space = _shared_space(name, self._spaces)
        self._legal_actions = self._source_of_masks(state)

    def reset(self, key: jax.Array) -> tuple[EnvState, dict[str, jax.Array]]:
        obs, state = self._env.reset(key)
        return state, self._observed(obs, state)

    def step(self, key: jax.Array, state: EnvState, action: jax.Array) -> Step:
        env = self._env
        # `step_env` would go round a wrapper, for which we pay with a reset on every step.
        step = env.step_env if isinstance(env, jaxmarl.environments.MultiAgentEnv) else env.step
        obs, state, reward, done, info = step(key, state, dict(zip(self.agents, action, strict=True)))
        rewards = jnp.stack([jnp.asarray(reward[agent], float).reshape(()) for agent in self.agents])
        return Step(state, self._observed(obs, state), rewards, done[WHOLE_ENV], metrics=self._metrics(info))

    def _observed(self, obs: Mapping[str, jax.Array], state: EnvState) -> dict[str, jax.Array]:
        # As floats: the grid worlds keep counts in bytes, which the default network would take for pixels.
        views = [obs[agent].astype(float) for agent in self.agents]
        observed = {"view": _stacked(views), "identity": jnp.eye(len(self.agents), dtype=bool)}
        if self._legal_actions:
            legal = self._legal_actions(unwrapped(state))
            observed[ACTION_MASK] = _stacked([legal[agent].astype(bool) for agent in self.agents])
        return observed

    def _source_of_masks(self, state: EnvState) -> Callable[[EnvState], Mapping[str, jax.Array]] | None:
        """Give a function from a state to each agent's legal actions, or None if all are always legal."""
        sizes = {agent: space.n for agent, space in self._spaces.items() if isinstance(space, Discrete)}
        if not sizes:
            return None
        own = getattr(self._env, "get_legal_moves", self._env.get_avail_actions)  # Hanabi has its own name
        with contextlib.suppress(NotImplementedError):
            masks = jax.eval_shape(own, unwrapped(state))
            # JaxNav's has an entry for each dimension of its continuous actions, whatever its action space.
            if all(masks[agent].size >= size for agent, size in sizes.items()):
                return own
        if len(set(sizes.values())) == 1:
            return None
        return lambda _: {agent: jnp.ones(size, bool) for agent, size in sizes.items()}

    def _metrics(self, info: Mapping[str, Tree]) -> dict[str, object] | None:
        """Keep the numbers for the env or for each agent. The rest is bookkeeping, such as a first state."""
        metrics: dict[str, object] = {}
        for key, value in info.items():
            if isinstance(value, Mapping):
                if nested := self._metrics(value):
                    metrics[key] = nested
            elif getattr(value, "shape", None) == ():
                metrics[key] = value
            elif getattr(value, "shape", None) == (len(self.agents),):
                metrics[key] = dict(zip(self.agents, value, strict=True))
        return metrics or None

    @property
    def can_render(self) -> bool:
        env = self._env
        while not isinstance(env, jaxmarl.environments.MultiAgentEnv) and hasattr(env, "_env"):
            env = env._env
        return isinstance(env, jaxmarl.environments.SimpleMPE)

    def render(self, state: EnvState) -> np.ndarray:
        from jaxmarl.environments.mpe.mpe_visualizer import MPEVisualizer

        with contextlib.redirect_stdout(io.StringIO()):  # it prints for each figure
            return figure_frame(MPEVisualizer(self._env, [jax.device_get(unwrapped(state))]).fig)


def _shared_space(name: str, spaces: Mapping[str, Space]) -> Space:
    """Find one space for all agents. Those with fewer discrete actions have the rest masked."""
    first, *others = spaces.values()
    sizes = [space.n for space in spaces.values() if isinstance(space, Discrete)]
    if len(sizes) == len(spaces):
        return Discrete(max(sizes))
    if isinstance(first, Box) and all(
        isinstance(other, Box) and np.array_equal((first.low, first.high), (other.low, other.high))  # type: ignore[arg-type]
        for other in others
    ):
        return first
    kinds = {agent: f"Box{own.shape}" if isinstance(own, Box) else own for agent, own in spaces.items()}
    found = ", ".join(f"{agent} has {kind}" for agent, kind in kinds.items())
    raise InputError(f"One policy needs the agents of {name} all Discrete or with equal Boxes: {found}.")


def _stacked(arrays: list[jax.Array]) -> jax.Array:
    """Stack the agents' arrays, flattened and padded with zeros where their shapes differ."""
    if len({array.shape for array in arrays}) > 1:
        size = max(array.size for array in arrays)
        arrays = [jnp.pad(array.ravel(), (0, size - array.size)) for array in arrays]
    return jnp.stack(arrays)
