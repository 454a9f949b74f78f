"""PPO and a monitor, compiled for the seeds, swept settings and devices of one call of `fit`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rollscope.core.errors import InputError
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.state import MonitorState
from rollscope.envs.vector import VectorEnv
from rollscope.ppo.algorithm import PPO, Network, Optimizer, TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.policy import Policy
from rollscope.ppo.sweep import Sweep, runs_of
from rollscope.reducers.tree import Tree


class Program:
    """Making one traces everything and compiles nothing, so that bad settings fail at once.

    Envs are split over the mesh and all else is replicated. Under `jit`, that makes every statistic global.

    The host decides when to `drain`, so `update` holds none of the work that only a report needs.
    """

    def __init__(
        self,
        envs: VectorEnv,
        config: PPOConfig,
        sweep: Sweep,
        network: Network | None,
        optimizer: Optimizer | None,
        monitor: Monitor,
        mesh: Mesh | None,
    ) -> None:
        runs = runs_of(config, sweep)
        self.seeds = tuple(int(run["seed"]) for run in runs)
        swept = {
            name: np.array([run[name] for run in runs]) if len(runs) > 1 else runs[0][name] for name in sweep
        }
        devices = mesh.devices.ravel() if mesh else jax.devices() if jax.process_count() > 1 else []
        self._mesh = Mesh(np.array(devices), ("envs",)) if len(devices) > 1 else None
        if envs.on_host and (self._mesh or len(runs) > 1):
            raise InputError(
                "Envs that are stepped on the host take one seed, one setting and one device a process."
            )
        if self._mesh and config.num_envs % len(devices):
            raise InputError(
                f"The number of devices ({len(devices)}) must divide num_envs ({config.num_envs})."
            )
        self._ppo, self._monitor = PPO(envs, config, network, optimizer, self._spread), monitor

        self._init = jax.jit(self._batched(self._first_state))
        self._examples: dict[str, Tree] = {}
        self.shapes = self._init.eval_shape(self._seed_array())
        layout = self._layout(self.shapes)
        if layout:
            self._init = jax.jit(self._batched(self._first_state), out_shardings=layout)
        self.update: Callable[..., tuple[TrainState, MonitorState, jax.Array]] = jax.jit(
            partial(self._batched(self._update), swept),
            donate_argnums=(0, 1),
            out_shardings=layout and (*layout, self._sharding()),
        )
        self.drain: Callable[[MonitorState], tuple[MonitorState, Packet]] = jax.jit(
            self._batched(lambda metrics: monitor.drain(metrics, force=True)),
            donate_argnums=0,
            out_shardings=self._sharding(),
        )

    def init(self) -> tuple[TrainState, MonitorState]:
        return self._init(self._seed_array())

    def over_seeds(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """`function(policy, seed, *shared)` as a compiled function of `(policy, *shared)`."""

        def for_each(policy: Policy, *shared: Tree) -> Tree:
            return self._batched(lambda policy, seed: function(policy, seed, *shared))(
                policy, self._seed_array()
            )

        return jax.jit(for_each, out_shardings=self._sharding())

    def _first_state(self, seed: jax.Array) -> tuple[TrainState, MonitorState]:
        # Orthogonal weights come from LAPACK, and two batched calls of it can deadlock XLA's CPU threads.
        state = (sequential_vmap(self._ppo.init) if len(self.seeds) > 1 else self._ppo.init)(seed)
        if not self._examples:

            def note_shapes(metrics: None, **signals: Tree) -> None:
                self._examples.update(jax.eval_shape(lambda: signals))

            jax.eval_shape(lambda state: self._ppo.update(state, None, note_shapes), state)
        minibatches = self._ppo.config.num_epochs * self._ppo.config.num_minibatches
        return state, self._monitor.init(**self._examples).for_forced_drains(minibatches)

    def _update(
        self, swept: dict[str, jax.Array], state: TrainState, metrics: MonitorState
    ) -> tuple[TrainState, MonitorState, jax.Array]:
        """Also gives an array for the host to wait on, since the next update takes over the states' own."""
        ppo = replace(self._ppo, config=self._ppo.config.model_copy(update=swept))
        state, metrics = ppo.update(state, metrics, self._monitor.observe)
        return state, metrics, state.updates - 1

    def _batched(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return jax.vmap(function) if len(self.seeds) > 1 else function

    def _seed_array(self) -> np.ndarray:
        return np.array(self.seeds if len(self.seeds) > 1 else self.seeds[0], np.uint32)

    def _sharding(self, *axes: str | None) -> NamedSharding | None:
        return NamedSharding(self._mesh, PartitionSpec(*axes)) if self._mesh else None

    def _spread(self, tree: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(tree, self._sharding("envs")) if self._mesh else tree

    def _layout(self, shapes: tuple[TrainState, MonitorState]) -> Tree:
        if not self._mesh:
            return None
        split = self._sharding(None, "envs") if len(self.seeds) > 1 else self._sharding("envs")
        state = jax.tree.map(lambda _: self._sharding(), shapes[0])
        return state.replace(position=jax.tree.map(lambda _: split, shapes[0].position)), self._sharding()


def on_any_host(flag: bool) -> bool:
    """Hosts that disagreed about stopping would wait for each other for ever."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())
