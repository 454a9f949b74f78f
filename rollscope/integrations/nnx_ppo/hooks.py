"""Follows one call of `train_ppo`. Importing this imports nnx-ppo."""

import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from nnx_ppo.algorithms import ppo
from nnx_ppo.algorithms.config import VideoData
from nnx_ppo.algorithms.types import TrainingState, Transition

from rollscope.core.levels import NONE, Level
from rollscope.core.records import Video
from rollscope.core.settings import env_settings, layer_settings
from rollscope.core.signals import Minibatch, Rollout
from rollscope.core.signals.parameters import named_parameters
from rollscope.integrations.shared.calls import Variables, wrapped
from rollscope.integrations.shared.relay import READS_PARAMS, READS_SAMPLES, Relay
from rollscope.reducers.tree import Tree

_KEY = "rollscope"
_LOSS_VARIABLES = {"network_output", "rollout_data", "target_values", "advantages", "clip_range", "inds"}
Metrics = dict[str, Tree]


class Hooks:
    """The arguments that replace the caller's in one call of `train_ppo`."""

    def __init__(self, relay: Relay, given: Variables) -> None:
        self._relay, self._given = relay, given
        resumed, config = given["initial_state"], given["config"] or ppo.default_config()
        self._first_step = 0 if resumed is None else int(resumed.steps_taken)
        self._networks = given["networks"] if resumed is None else resumed.networks
        self._under_way = np.array(True) if self._first_step else None  # the episodes that lost their start
        self._compile_seconds = 0.0
        self._video: Video | None = None

        flags = config.ppo.logging_level
        for flag in type(flags):
            if relay.wants(Level(str(flag.name)) & ~Level.WEIGHTS):  # the monitor reads the weights itself
                flags |= flag
        total_steps = config.ppo.total_steps if given["total_steps"] is None else given["total_steps"]
        self._config = dataclasses.replace(
            config,
            ppo=dataclasses.replace(config.ppo, logging_level=flags, total_steps=total_steps),
            seed=config.seed if given["seed"] is None else given["seed"],
        )

    @contextmanager
    def running(self) -> Iterator[dict[str, object]]:
        """Start the run, and give those arguments."""
        relay, config, given = self._relay, self._config, self._given
        network = layer_settings(nnx.iter_modules(given["networks"]))
        settings = {**dataclasses.asdict(config), **env_settings(given["env"]), "network": network}
        with (
            relay.running(settings, total_steps=config.ppo.total_steps, step=self._first_step),
            _returning_signals(relay) if relay.wants(Level.EPISODES | READS_SAMPLES) else nullcontext(),
        ):
            yield {"config": config, "total_steps": None, "log_fn": self._log, "video_fn": self._film}

    def _film(self, video: VideoData) -> None:
        self._video = Video.of(video.frames)
        if self._given["video_fn"]:
            self._given["video_fn"](video)

    def _log(self, metrics: Metrics, step: int) -> None:
        relay = self._relay
        signals = metrics.pop(_KEY, {})
        values = {self._renamed(key): value for key, value in jax.device_get(metrics).items()}
        compile_seconds = relay.reporter.stopwatch.compiling.seconds
        if compile_seconds > self._compile_seconds:  # nnx-ppo's rates include the compiling
            values = {key: value for key, value in values.items() if not key.endswith("_sps")}
        evaluation = {key: values.pop(key) for key in list(values) if key.startswith("eval/")}
        evaluation |= {"throughput/eval_sps": values.pop("throughput/eval_sps", None), "video": self._video}
        self._video = None
        if values.pop("total_steps", None) is not None:  # the first call may hold an evaluation alone
            self._update(values, **signals)
        relay.log(evaluation, relay.step)
        self._compile_seconds = relay.reporter.stopwatch.compiling.seconds
        if relay.reporter.stop_reason:
            self._config.ppo.total_steps = 0  # our own copy, which the loop reads before each update
        if self._given["log_fn"]:
            self._given["log_fn"](metrics, step)

    def _update(
        self, values: Variables, rollout: Rollout | None = None, minibatch: Minibatch | None = None
    ) -> None:
        relay, config = self._relay, self._config.ppo
        if rollout and self._under_way is not None:
            ended = np.any(jax.tree.leaves((rollout.terminated, rollout.truncated)), axis=0)
            rollout = rollout.replace(abandoned=ended & (ended.cumsum(axis=0) == 1) & self._under_way)
            self._under_way = self._under_way & ~ended.any(axis=0)
        # A state that was handed in has an optimiser of its own, whose rate is unknown.
        learning_rate = config.learning_rate if self._given["initial_state"] is None else None
        relay.update(
            relay.step + config.n_envs * config.rollout_length,  # nnx-ppo's own count is a float32
            {NONE: values, Level.LOSSES: {"learning_rate": learning_rate}},
            rollout=rollout,
            minibatch=minibatch,
            params=named_parameters(self._networks) if relay.wants(READS_PARAMS) else None,
        )

    def _renamed(self, key: str) -> str:
        if key.startswith("losses/advantages") and self._config.ppo.normalize_advantages:
            return key.replace("advantages", "normalized_advantages", 1)  # ours are from before normalising
        return key.replace("eval/episode_reward/", "eval/episode/return/", 1)


@contextmanager
def _returning_signals(relay: Relay) -> Iterator[None]:
    """Wrap the functions that `ppo_step` calls, so that its metrics have the signals under `_KEY`."""
    has_time_limits = False

    def ppo_step(step: Callable[..., Tree], env: object, state: TrainingState, *args: Tree) -> Tree:
        nonlocal has_time_limits
        has_time_limits = "truncated" in state.env_states.info
        return step(env, state, *args)

    def compute_metrics(
        compute: Callable[..., Metrics], losses: Metrics, data: Transition, *args: Tree
    ) -> Metrics:
        minibatch, envs, estimates = losses.pop(_KEY, (None, None, {}))
        first_epoch = functools.partial(_first_epoch, envs)
        rollout = Rollout(
            reward=data.rewards,
            terminated=data.done & ~data.truncated,
            truncated=data.done & data.truncated if has_time_limits else None,
            env_metrics=data.metrics["env"],
            obs=data.obs if relay.wants(Level.HEALTH) else None,
            action=data.network_output.actions if relay.wants(Level.HEALTH) else None,
            log_prob=data.network_output.loglikelihoods if relay.wants(Level.HEALTH) else None,
            **{
                name: jax.tree.map(first_epoch, steps, data.network_output.value_estimates)
                for name, steps in estimates.items()
            },
        )
        return {**compute(losses, data, *args), _KEY: {"rollout": rollout, "minibatch": minibatch}}

    hooks = {"ppo_loss": _ppo_loss} if relay.wants(READS_SAMPLES) else {}
    with wrapped(ppo, ppo_step=ppo_step, compute_metrics=compute_metrics, **hooks):
        yield


def _ppo_loss(loss: Callable[..., tuple[jax.Array, Metrics]], *args: Tree) -> tuple[jax.Array, Metrics]:
    """Add to a gradient step's metrics its `Minibatch`, its envs, and what GAE made of their steps.

    These are local variables of `ppo_loss` and its caller, whose frames are at hand while it calls `gae`.
    """
    frames, advantages = {}, []

    def gae(gae: Callable[..., jax.Array], *args: Tree, **kwargs: Tree) -> jax.Array:
        frames.update({frame.f_code.co_name: frame for frame, _ in traceback.walk_stack(None)})
        advantages.append(gae(*args, **kwargs))
        return advantages[-1]

    with wrapped(ppo, gae=gae):
        total, metrics = loss(*args)
    own: dict[str, Tree] = {}
    for name in ("update_step", "ppo_loss"):
        own |= frames[name].f_locals if name in frames else {}
    if not own.keys() >= _LOSS_VARIABLES:  # the user's own loss, or a release that names them otherwise
        return total, metrics
    new, old = own["network_output"], own["rollout_data"].network_output
    estimates = {"value": new.value_estimates, "value_target": own["target_values"]}
    minibatch = Minibatch(
        losses={name: own.get(f"{name}_losses") for name in ("actor", "critic", "regularization")}
        | {"total": total},
        log_prob=new.loglikelihoods,
        log_ratio=jax.tree.map(jnp.subtract, new.loglikelihoods, old.loglikelihoods),
        clip_range=jnp.asarray(own["clip_range"]),
        advantage=own["advantages"],
        valid=jnp.bool_(True),
        **estimates,
    )
    estimates["advantage"] = jax.tree.unflatten(jax.tree.structure(new.value_estimates), advantages)
    return total, {**metrics, _KEY: (minibatch, own["inds"], estimates)}


def _first_epoch(envs: jax.Array, steps: jax.Array, acting: jax.Array) -> jax.Array:
    """Put a `[step, time, env]` array of the first epoch in the rollout's order.

    nnx-ppo runs GAE anew in each gradient step, and the first epoch has each env once. A NaN that learning
    made must not be blamed on the rollout, so the value from acting stands in for it.
    """
    length = acting.shape[1] // envs.shape[1]
    ordered = jnp.concatenate(list(steps[:length]), axis=1)[:, jnp.argsort(envs[:length].ravel())]
    return jnp.where(jnp.isfinite(ordered), ordered, acting)
