"""Has nnx-ppo's compiled update return its rollout and minibatches among its metrics."""

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
from nnx_ppo.algorithms import ppo
from nnx_ppo.algorithms.types import Transition

from rollscope.core.levels import Level
from rollscope.core.signals import Minibatch, Rollout
from rollscope.integrations.shared.calls import wrapped
from rollscope.integrations.shared.relay import READS_SAMPLES, Relay
from rollscope.reducers.tree import Tree

KEY = "rollscope"
Metrics = dict[str, Tree]


@contextmanager
def returning_signals(relay: Relay) -> Iterator[None]:
    """Wrap the functions that `ppo_step` calls, so that its metrics have the signals under `KEY`."""
    has_time_limits = False

    def ppo_step(step: Callable[..., Tree], env: object, state: Tree, *args: Tree) -> Tree:
        nonlocal has_time_limits
        has_time_limits = "truncated" in state.env_states.info
        return step(env, state, *args)

    def compute_metrics(
        compute: Callable[..., Metrics], losses: Metrics, data: Transition, *args: Tree
    ) -> Metrics:
        minibatch, envs, estimates = losses.pop(KEY, (None, None, {}))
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
        return {**compute(losses, data, *args), KEY: {"rollout": rollout, "minibatch": minibatch}}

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
    own = {**frames["update_step"].f_locals, **frames["ppo_loss"].f_locals} if "ppo_loss" in frames else {}
    if not own.keys() >= {
        "network_output",
        "target_values",
        "advantages",
        "inds",
    }:  # it is the user's own loss
        return total, metrics
    new, old = own["network_output"], own["rollout_data"].network_output
    estimates = {"value": new.value_estimates, "value_target": own["target_values"]}
    minibatch = Minibatch(
        losses={name: own.get(f"{name}_losses") for name in ("actor", "critic", "regularization")},
        log_prob=new.loglikelihoods,
        log_ratio=jax.tree.map(jnp.subtract, new.loglikelihoods, old.loglikelihoods),
        clip_range=jnp.asarray(own["clip_range"]),
        advantage=own["advantages"],
        valid=jnp.bool_(True),
        **estimates,
    )
    estimates["advantage"] = jax.tree.unflatten(jax.tree.structure(new.value_estimates), advantages)
    return total, {**metrics, KEY: (minibatch, own["inds"], estimates)}


def _first_epoch(envs: jax.Array, steps: jax.Array, acting: jax.Array) -> jax.Array:
    """Put a `[step, time, env]` array of the first epoch in the rollout's order.

    nnx-ppo runs GAE anew in each gradient step, and the first epoch has each env once. A NaN that learning
    made must not be blamed on the rollout, so the value from acting stands in for it.
    """
    length = acting.shape[1] // envs.shape[1]
    ordered = jnp.concatenate(list(steps[:length]), axis=1)[:, jnp.argsort(envs[:length].ravel())]
    return jnp.where(jnp.isfinite(ordered), ordered, acting)
