"""Runs a monitor inside brax's compiled loop, and keeps its state in that of the training env."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.experimental import io_callback

from rollscope.core.callback import Interval
from rollscope.core.errors import InputError
from rollscope.core.host.pace import interval_for
from rollscope.core.levels import Level
from rollscope.core.signals.rollout import Rollout, time_and_envs
from rollscope.core.traced.state import Carry, MonitorState
from rollscope.integrations.shared.calls import Variables
from rollscope.integrations.shared.relay import Relay
from rollscope.reducers.counter import Counter
from rollscope.reducers.tree import Tree

if TYPE_CHECKING:
    from brax.envs import Env, State
    from brax.training.types import Transition

_READERS = {
    "obs": Level.ROLLOUT_OBS | Level.HEALTH,
    "action": Level.ROLLOUT_STATS | Level.HEALTH,
    "log_prob": Level.ACTOR_EXTRA | Level.HEALTH,
    "env_metrics": Level.ENV_METRICS | Level.EPISODES,
}
READS_ROLLOUTS = functools.reduce(operator.or_, _READERS.values())
_KEY = "rollscope"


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
    def of(cls, given: Variables, report_every: Interval) -> Self:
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


class _Gathered(struct.PyTreeNode):
    """The steps so far and the monitor's state, which the env's `info` holds between unrolls.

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

    def __getattr__(self, name: str) -> object:
        return getattr(self._env, name)

    def reset(self, rng: jax.Array) -> "State":
        state = self._env.reset(rng)
        flags, action = state.done > 0, jnp.zeros((len(state.done), self._env.action_size))
        fields = {"obs": state.obs, "action": action, "log_prob": action[:, 0], "env_metrics": state.metrics}
        example = self._rollout(state.reward, flags, flags, **fields)
        length = self._schedule.rollout_length
        rollout = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), example)
        metrics = self._relay.monitor.init(rollout=rollout).for_forced_drains()
        if self._schedule.resets:
            carry = io_callback(self._restore, metrics.carry, metrics.carry)
            metrics = metrics.replace(carry=carry).after_reset()
        return _with_info(state, _Gathered(rollout, jnp.int32(0), jnp.int32(0), metrics))

    def step(self, state: "State", action: jax.Array) -> "State":
        """Show the env's metrics in `info`, from where an unroll collects them."""
        info = dict(state.info)  # an inner wrapper may merge it with that of a reset, which lacks our key
        if isinstance(info.pop(_KEY), _Gathered):
            raise InputError("This brax does not step through acting.generate_unroll, which `watch` needs.")
        state = self._env.step(state.replace(info=info), action)
        return _with_info(state, state.metrics)

    def after_unroll(self, gathered: _Gathered, steps: "Transition") -> _Gathered:
        """Keep an unroll's steps, and observe the update after its last. No env step pays for a `cond`."""
        extras = steps.extras["state_extras"]
        truncated, log_prob = extras["truncation"] > 0, steps.extras["policy_extras"]["log_prob"]
        fields = {"obs": steps.observation, "action": steps.action, "env_metrics": extras.pop(_KEY)}
        new = self._rollout(
            steps.reward, (steps.discount < 1) & ~truncated, truncated, log_prob=log_prob, **fields
        )
        rollout = jax.tree.map(
            lambda kept, new: lax.dynamic_update_slice_in_dim(kept, new.astype(kept.dtype), gathered.time, 0),
            gathered.rollout,
            new,
        )
        time = (gathered.time + len(steps.reward)) % self._schedule.rollout_length
        operands = (rollout, gathered.update, gathered.metrics)
        update, metrics = lax.cond(time == 0, self._end_update, lambda _, *same: same, *operands)
        return _Gathered(rollout, time, update, metrics)

    def _rollout(
        self, reward: jax.Array, terminated: jax.Array, truncated: jax.Array, **fields: Tree
    ) -> Rollout:
        wanted = {name: field for name, field in fields.items() if self._relay.wants(_READERS[name])}
        return Rollout(reward, terminated, truncated, **wanted)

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


def with_observed_env(
    given: Variables, default_wrap: Callable[..., "Env"], relay: Relay, schedule: Schedule
) -> dict[str, object]:
    """Give the arguments that put an `ObservedEnv` around the training env, and not that of evaluation."""
    env, wrap = given["environment"], given["wrap_env_fn"] or default_wrap
    if not given["wrap_env"]:
        return {"environment": ObservedEnv(env, relay, schedule), "eval_env": given["eval_env"] or env}
    observed: list[ObservedEnv] = []

    def wrap_and_observe(env: "Env", **options: object) -> "Env | ObservedEnv":
        if observed:  # brax wraps the training env first
            return wrap(env, **options)
        observed.append(ObservedEnv(wrap(env, **options), relay, schedule))
        return observed[0]

    return {"wrap_env_fn": wrap_and_observe}


def generate_unroll(
    unroll: Callable[..., tuple["State", "Transition"]],
    env: "Env | ObservedEnv",
    state: "State",
    *args: Tree,
    **kwargs: Tree,
) -> tuple["State", "Transition"]:
    """Wrap brax's function of this name, since it has no hook between an env step and an epoch's end."""
    if not isinstance(env, ObservedEnv):
        return unroll(env, state, *args, **kwargs)
    gathered, kwargs["extra_fields"] = state.info[_KEY], (*kwargs["extra_fields"], _KEY)
    state, steps = unroll(env, _with_info(state, state.metrics), *args, **kwargs)
    return _with_info(state, env.after_unroll(gathered, steps)), steps


def _with_info(state: "State", value: Tree) -> "State":
    return state.replace(info={**state.info, _KEY: value})


def _nothing(_: object) -> None:
    return None
