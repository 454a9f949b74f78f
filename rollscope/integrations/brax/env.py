"""Runs a monitor inside brax's compiled loop, by riding in the state of the training env."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental import io_callback

from rollscope.core.callback import Interval
from rollscope.core.host.pace import interval_for
from rollscope.core.levels import Level
from rollscope.core.signals.rollout import Rollout, time_and_envs
from rollscope.core.traced.state import Carry, MonitorState
from rollscope.integrations.shared.relay import Relay
from rollscope.reducers.counter import Counter
from rollscope.reducers.tree import Tree

if TYPE_CHECKING:
    from brax.envs import Env, State

READS_ROLLOUTS = Level.EPISODES | Level.ROLLOUT_STATS | Level.ROLLOUT_OBS | Level.ENV_METRICS | Level.HEALTH
_INFO_KEY = "rollscope"


@dataclass(frozen=True)
class Schedule:
    """How brax cuts up a run. An epoch is one call of its compiled loop.

    Attributes:
        rollout_length: Calls of `step` for each update.
        report_every: Updates for each report. An epoch's last update is always reported.
        resets: Whether all envs are reset after each epoch.
        axis_name: Of brax's `pmap`, where that has more than one device.
    """

    rollout_length: int
    updates_per_epoch: int
    report_every: int
    total_steps: int
    action_repeat: int
    resets: bool
    axis_name: str | None

    @classmethod
    def of(cls, given: Mapping[str, Any], report_every: Interval) -> Self:
        """Read the schedule from the arguments of `ppo.train`."""
        actions = given["batch_size"] * given["num_minibatches"] * given["unroll_length"]
        steps = actions * given["action_repeat"]
        epochs = max(given["num_evals"] - 1, 1) * max(given["num_resets_per_eval"], 1)
        updates = math.ceil(given["num_timesteps"] / (epochs * steps))
        devices = (
            min(jax.local_device_count(), given["max_devices_per_host"] or math.inf) * jax.process_count()
        )
        return cls(
            rollout_length=max(actions // given["num_envs"], 1),
            updates_per_epoch=updates,
            report_every=interval_for(epochs * updates) if report_every == "auto" else report_every,
            total_steps=epochs * updates * steps,
            action_repeat=given["action_repeat"],
            resets=given["num_resets_per_eval"] > 0,
            axis_name="i" if devices > 1 else None,
        )


class _Passenger(struct.PyTreeNode):
    """What rides in the env's `info`.

    Attributes:
        rollout: The present update's steps, of which the first `time` are filled in.
        update: Its index in the epoch.
    """

    rollout: Rollout
    time: jax.Array
    update: jax.Array
    metrics: MonitorState


class ObservedEnv:
    """The outermost wrapper of a batch of envs. It gathers each update's steps, and streams their report."""

    def __init__(self, env: "Env", relay: Relay, schedule: Schedule) -> None:
        self._env, self._relay, self._schedule = env, relay, schedule
        self._before_reset: Carry | None = None
        self.is_unrolled = False

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def reset(self, rng: jax.Array) -> "State":
        state = self._env.reset(rng)
        example = self._transition(state.obs, jnp.zeros((len(state.done), self._env.action_size)), state)
        length = self._schedule.rollout_length
        rollout = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), example)
        metrics = self._relay.monitor.init(rollout=rollout).for_forced_drains()
        if self._schedule.resets:
            metrics = metrics.replace(
                carry=io_callback(self._restore, metrics.carry, metrics.carry)
            ).after_reset()
        passenger = _Passenger(rollout, jnp.int32(0), jnp.int32(0), metrics)
        return state.replace(info={**state.info, _INFO_KEY: passenger})

    def step(self, state: "State", action: jax.Array) -> "State":
        if not self.is_unrolled:
            warnings.warn(
                "This brax does not step through acting.generate_unroll, so no rollout is logged.",
                stacklevel=1,
            )
        info = dict(state.info)
        passenger = info.pop(_INFO_KEY)  # the inner wrappers expect one row for each env
        after = self._env.step(state.replace(info=info), action)
        rollout = jax.tree.map(
            lambda steps, new: steps.at[passenger.time].set(new.astype(steps.dtype)),
            passenger.rollout,
            self._transition(state.obs, action, after),
        )
        passenger = passenger.replace(
            rollout=rollout, time=(passenger.time + 1) % self._schedule.rollout_length
        )
        return after.replace(info={**after.info, _INFO_KEY: passenger})

    def after_unroll(self, state: "State") -> "State":
        """Observe the update, if this was its last unroll. A `cond` at each step would make a GPU wait."""
        passenger = state.info[_INFO_KEY]
        operands = (passenger.rollout, passenger.update, passenger.metrics)
        update, metrics = lax.cond(passenger.time == 0, self._end_update, lambda _, *same: same, *operands)
        return state.replace(
            info={**state.info, _INFO_KEY: passenger.replace(update=update, metrics=metrics)}
        )

    def _transition(self, obs: Tree, action: jax.Array, after: "State") -> Rollout:
        wants, truncated = self._relay.wants, after.info["truncation"] > 0
        return Rollout(
            reward=after.reward,
            terminated=(after.done > 0) & ~truncated,
            truncated=truncated,
            obs=obs if wants(Level.ROLLOUT_OBS | Level.HEALTH) else None,
            action=action if wants(Level.ROLLOUT_STATS | Level.HEALTH) else None,
            env_metrics=after.metrics if wants(Level.ENV_METRICS | Level.EPISODES) else None,
        )

    def _end_update(
        self, rollout: Rollout, update: jax.Array, metrics: MonitorState
    ) -> tuple[jax.Array, MonitorState]:
        schedule = self._schedule
        devices = lax.axis_size(schedule.axis_name) if schedule.axis_name else 1
        steps = math.prod(time_and_envs(rollout)) * devices * schedule.action_repeat
        metrics = self._relay.monitor.observe(metrics, step=metrics.step + Counter.of(steps), rollout=rollout)

        update = (update + 1) % schedule.updates_per_epoch
        due = update % schedule.report_every == 0  # so also at the end of each epoch
        metrics = lax.cond(due, self._report, lambda same: same, metrics)
        if schedule.resets:
            lax.cond(update == 0, lambda carry: io_callback(self._save, None, carry), _nothing, metrics.carry)
        return update, metrics

    def _report(self, metrics: MonitorState) -> MonitorState:
        metrics, packet = self._relay.monitor.drain(metrics, force=True)
        axis_name = self._schedule.axis_name
        first_device = lax.axis_index(axis_name) == 0 if axis_name else True  # all have the same packet
        lax.cond(first_device, self._relay.reporter.stream, _nothing, packet)
        return metrics

    def _save(self, carry: Carry) -> None:
        self._before_reset = jax.tree.map(np.array, carry)

    def _restore(self, fresh: Carry) -> Carry:
        """Bring the carry back from the host, since `reset` is not given the old state."""
        return self._before_reset or fresh


@contextmanager
def observing_unrolls() -> Iterator[None]:
    """Wrap brax's `generate_unroll`, since brax has no hook between an env step and an epoch's end."""
    from brax.training import acting

    unroll = acting.generate_unroll

    def observed(env: "Env | ObservedEnv", *args: Tree, **kwargs: Tree) -> tuple["State", Tree]:
        if not isinstance(env, ObservedEnv):
            return unroll(env, *args, **kwargs)
        env.is_unrolled = True
        state, data = unroll(env, *args, **kwargs)
        return env.after_unroll(state), data

    acting.generate_unroll = observed
    try:
        yield
    finally:
        acting.generate_unroll = unroll


def _nothing(_: object) -> None:
    return None
