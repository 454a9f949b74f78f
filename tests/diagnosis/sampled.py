"""Builds `Sample`s straight from the samplers, and replays them as a run would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from rollscope.callbacks.health.samplers import minibatch_sample, rollout_sample, step_sample
from rollscope.core.signals.parameters import COORDINATES
from rollscope.diagnosis.sample import KEPT_STEPS, Sample
from rollscope.diagnosis.stages import replay


def coordinates(tree):
    flat = ravel_pytree(tree)[0]
    return flat[np.linspace(0, flat.size - 1, min(COORDINATES, flat.size)).astype(int)]


def cut(rollout=None, minibatch=None, params=None, **_):
    """The traced half. `minibatch` has a leading axis of gradient steps."""
    parts = {"rollout": rollout_sample(rollout) if rollout else {}}
    if minibatch:
        count = len(jax.tree.leaves(minibatch)[0])
        kept = np.array(sorted({*range(min(3, count)), count - 1}))
        parts["minibatches"] = jax.vmap(minibatch_sample)(jax.tree.map(lambda leaf: leaf[kept], minibatch))
        parts["steps"] = jax.vmap(step_sample)(jax.tree.map(lambda leaf: leaf[:KEPT_STEPS], minibatch))
        parts["num_steps"] = jnp.asarray(count)
        if minibatch.grads is not None:
            updates = jax.vmap(coordinates)(minibatch.updates)
            parts["optimiser"] = {
                "grad": jax.vmap(coordinates)(minibatch.grads)[:KEPT_STEPS],
                "grad_norm": jax.vmap(optax.tree.norm)(minibatch.grads)[:KEPT_STEPS],
                "update": updates[:KEPT_STEPS],
                "update_sum": updates.sum(axis=0),
            }
    return parts | ({} if params is None else {"params": coordinates(params)})


def samples_of(updates):
    """From what `cut` gave for each update, the samples of updates 1, 2, 4, 8 and so on."""
    samples, before = [], np.nan
    for index, parts in enumerate(updates):
        parts = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), parts)
        after = parts.get("params")
        if index & (index + 1) == 0:
            arrays = {name: parts.get(name, {}) for name in ("rollout", "minibatches", "steps", "optimiser")}
            params = {} if after is None else {"before": before + 0 * after, "after": after}
            steps = int(parts.get("num_steps", 0))
            kept = sorted({*range(min(3, steps)), steps - 1})
            samples.append(Sample(index, num_steps=steps, kept_steps=kept, params=params, **arrays))
        before = after
    return samples


def replayed(samples, config=None, improved=None, **options):
    """Each alarm's first update and message, and each stage's last state."""
    alarms, memory = {}, None
    for count, sample in enumerate(samples, 1):
        found, stages, memory = replay(
            samples[:count], config=config or {}, improved=improved, memory=memory, **options
        )
        alarms = {name: (sample.update + 1, message) for name, message in found.items()} | alarms
    return alarms, {each.stage: each for each in stages}
