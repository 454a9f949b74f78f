"""PPO and a monitor, compiled for the seeds, swept settings and devices of one call of `fit`."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rollscope.callbacks.part import Part
from rollscope.core.errors import InputError
from rollscope.core.signals import Rollout
from rollscope.core.traced.monitor import Monitor
from rollscope.core.traced.packet import Packet
from rollscope.core.traced.state import MonitorState
from rollscope.core.traced.updates import init_for_updates, observe_update
from rollscope.envs.vector import VectorEnv
from rollscope.ppo.algorithm import PPO, Network, Optimizer, TrainState
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.policy import Policy
from rollscope.ppo.sweep import Sweep, runs_of
from rollscope.reducers.tree import Tree

_OBSERVERS = {"acting": ("rollout", "activations"), "learning": ("minibatch", "gradients", "params")}
"""Each of these programs observes some of an update's signals. As one, they would be the last to compile."""


class Program:
    """Compiles and runs the trainer's programs.

    Learning, observing and reporting are programs of their own, so they compile side by side, and what is
    logged does not change how learning rounds. The host decides when to `drain`.

    Envs are split over the mesh and all else is replicated. Under `jit`, that makes every statistic global.

    Attributes:
        shapes: Those of the training state.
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
        self._swept = {
            name: np.array([run[name] for run in runs]) if len(runs) > 1 else runs[0][name] for name in sweep
        }
        devices = mesh.devices.ravel() if mesh else jax.devices() if jax.process_count() > 1 else []
        self._mesh = Mesh(np.array(devices), ("envs",)) if len(devices) > 1 else None
        if self._mesh and config.num_envs % len(devices):
            raise InputError(
                f"The number of devices ({len(devices)}) must divide num_envs ({config.num_envs})."
            )
        self._ppo, self._monitor = PPO(envs, config, network, optimizer, self._spread), monitor
        # As one program, only the gradients that a user's callback reads are kept, and no shard is gathered.
        self._is_fused = bool(self._mesh) or any(
            "minibatch" in member.places and not isinstance(member.callback, Part)
            for member in monitor.members.values()
        )
        # Orthogonal weights come from LAPACK, and two batched calls of it can deadlock XLA's CPU threads.
        init = jax.jit(self._batched(self._ppo.init, sequential_vmap))
        self._layout = self._layout_of(init.eval_shape(self._seed_array()))
        init = jax.jit(init, out_shardings=self._layout) if self._mesh else init
        self._init = init.trace(self._seed_array())
        self.shapes: TrainState = self._init.out_info

    def trace(self) -> Iterator[tuple[str, jax.stages.Traced]]:
        """Trace each program in turn, and yield it with its name."""
        config, monitor, whole = self._ppo.config, self._monitor, self._sharding()
        yield "init", self._init
        learn = jax.jit(partial(self._batched(self._learn), self._swept), donate_argnums=0)
        signals = (learning := learn.trace(self.shapes)).out_info[1]
        if not self._is_fused:
            yield "learn", learning

        def start(signals: Mapping[str, Tree]) -> MonitorState:
            steps = config.num_epochs * config.num_minibatches
            return init_for_updates(monitor, signals, 1).for_forced_drains(steps)

        @self._batched
        def observe(metrics: MonitorState, signals: Mapping[str, Tree]) -> tuple[MonitorState, jax.Array]:
            """Also give an array for the host to wait on, since the next update takes the state's own."""
            metrics = observe_update(monitor, metrics, signals, 1)
            return metrics, metrics.carry.clock.rollouts - 1

        def both(state: TrainState, metrics: MonitorState) -> tuple[TrainState, MonitorState, jax.Array]:
            state, signals = learn(state)
            metrics, observed = observe(metrics, signals)
            return state, metrics, observed

        starting = jax.jit(self._batched(start), out_shardings=whole)
        self._metrics = metrics = starting.trace(signals).out_info
        if self._is_fused:
            shardings = self._layout and (self._layout, whole, whole)
            fused = jax.jit(both, donate_argnums=(0, 1), out_shardings=shardings)
            yield "update", fused.trace(self.shapes, metrics)
        else:
            for name, own in _by_observer(signals).items():
                yield name, jax.jit(observe, donate_argnums=0).trace(metrics, own)
        drain = self._batched(partial(monitor.drain, force=True))
        yield "drain", jax.jit(drain, donate_argnums=0, out_shardings=whole).trace(metrics)
        # Each array of zeros would be a kernel to compile, so only the carry is made on the device.
        carry = jax.jit(lambda: starting(jax.tree.map(jnp.zeros_like, signals)).carry, out_shardings=whole)
        yield "start", carry.trace()

    def compile(self) -> None:
        """Start to compile each program in a thread of its own, while the next is traced."""
        pool = ThreadPoolExecutor(8, "rollscope-compile")
        self._compiled = {name: pool.submit(each.lower().compile) for name, each in self.trace()}
        pool.shutdown(wait=False)

    def init(self) -> tuple[TrainState, MonitorState]:
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._metrics.replace(carry=None))
        return self._run("init", self._seed_array()), zeros.replace(carry=self._run("start"))

    def first_policy(self) -> Policy:
        return self._init.lower().compile()(self._seed_array()).policy

    def update(self, state: TrainState, metrics: MonitorState) -> tuple[TrainState, MonitorState, jax.Array]:
        if self._is_fused:
            return self._run("update", state, metrics)
        state, signals = self._run("learn", state)
        for name, own in _by_observer(signals).items():
            metrics, observed = self._run(name, metrics, own)
        return state, metrics, observed

    def drain(self, metrics: MonitorState) -> tuple[MonitorState, Packet]:
        return self._run("drain", metrics)

    def _run(self, name: str, *arguments: Tree) -> Tree:
        return self._compiled[name].result()(*arguments)

    def over_seeds(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Compile `function(policy, seed, *shared)` into a function of `(policy, *shared)`."""

        def for_each(policy: Policy, *shared: Tree) -> Tree:
            batched = self._batched(lambda policy, seed: function(policy, seed, *shared))
            return batched(policy, self._seed_array())

        return jax.jit(for_each, out_shardings=self._sharding())

    def _learn(self, swept: dict[str, jax.Array], state: TrainState) -> tuple[TrainState, dict[str, Tree]]:
        """Update the state, and keep only the signals that some callback reads."""
        state, signals = replace(self._ppo, config=self._ppo.config.model_copy(update=swept)).update(state)
        places = self._monitor.places
        if not self._is_fused:
            signals["minibatch"] = signals["minibatch"].replace(grads=None, updates=None)
        if "rollout" not in places:  # it still counts the steps
            signals["rollout"] = Rollout(signals["rollout"].reward, signals["rollout"].terminated)
        return state, {place: signal for place, signal in signals.items() if place in ("rollout", *places)}

    def _batched(
        self, function: Callable[..., Tree], wrapper: Callable[..., Callable[..., Tree]] = lambda each: each
    ) -> Callable[..., Tree]:
        return jax.vmap(wrapper(function)) if len(self.seeds) > 1 else function

    def _seed_array(self) -> np.ndarray:
        return np.array(self.seeds if len(self.seeds) > 1 else self.seeds[0], np.uint32)

    def _sharding(self, *axes: str | None) -> NamedSharding | None:
        return NamedSharding(self._mesh, PartitionSpec(*axes)) if self._mesh else None

    def _spread(self, tree: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(tree, self._sharding("envs")) if self._mesh else tree

    def _layout_of(self, shapes: TrainState) -> TrainState | None:
        if not self._mesh:
            return None
        split = self._sharding(None, "envs") if len(self.seeds) > 1 else self._sharding("envs")
        state = jax.tree.map(lambda _: self._sharding(), shapes)
        return state.replace(position=jax.tree.map(lambda _: split, shapes.position))


def _by_observer(signals: Mapping[str, Tree]) -> dict[str, dict[str, Tree]]:
    return {
        name: own
        for name, places in _OBSERVERS.items()
        if (own := {place: signals[place] for place in places if place in signals})
    }


def on_any_host(flag: bool) -> bool:
    """Say whether any host has set the flag. Hosts that disagreed would wait for each other for ever."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())
