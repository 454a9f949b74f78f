"""Chooses the updates that hand over a raw sample."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from rollscope.callbacks.health.carry import HealthCarry
from rollscope.callbacks.health.samplers import minibatch_sample, rollout_sample, step_sample
from rollscope.core.callback import Signals
from rollscope.core.signals.parameters import COORDINATES, Gradients, coordinates_of
from rollscope.diagnosis.sample import KEPT_MINIBATCHES, KEPT_STEPS
from rollscope.reducers.rings import Samples

_LONGEST_GAP = 512


def sampled(signals: Signals, carry: HealthCarry) -> tuple[HealthCarry, dict[str, Samples]]:
    """Give this signal's parts of the update's sample. They are kept only if the update is a chosen one."""
    update, step = signals.clock.update, jnp.maximum(signals.clock.minibatch, 0)
    rollout = rollout_sample(signals.rollout) if signals.rollout else {}
    is_scheduled, scheduled = _schedule(update + 1)
    extra, extra_update, covered = carry.truncations
    if flags := [array.any() for name, array in rollout.items() if name.partition("@")[0] == "truncated"]:
        # Envs that start together are truncated together, so the schedule alone could miss every time limit.
        truncates = jnp.stack(flags).any()
        is_extra = truncates & ~is_scheduled & (covered != scheduled)
        extra, extra_update = extra + is_extra, jnp.where(is_extra, update, extra_update)
        carry = carry.replace(
            truncations=jnp.stack([extra, extra_update, jnp.where(truncates, scheduled, covered)])
        )
    is_chosen = is_scheduled | (extra_update == update)

    def part(
        arrays: Mapping[str, jax.Array], step: ArrayLike = 0, rows: int = 1, when: ArrayLike = True
    ) -> Samples:
        key = (scheduled + extra - 1) * rows + jnp.minimum(step, rows - 1)
        counts = {"_tick": carry.tick, "_update": update, "_step": step}
        return Samples.of(key, arrays, counts, is_chosen & when).replace(rows_each=rows)

    def optimiser_step(values: jax.Array, norm: jax.Array, step: jax.Array, counts: jax.Array) -> Samples:
        arrays = dict(zip(("grad", "update"), values.reshape(-1, COORDINATES), strict=False))
        return part(arrays | {"grad_norm": norm}, step, KEPT_STEPS, counts & (step < KEPT_STEPS))

    if signals.rollout:
        return carry, {"rollout": part(rollout)}
    if minibatch := signals.minibatch:
        numbers = step_sample(minibatch)
        return carry, {
            "minibatches": part(minibatch_sample(minibatch) | numbers, step, KEPT_MINIBATCHES),
            "steps": part(numbers, step, KEPT_STEPS, step < KEPT_STEPS),
        }
    if (gradients := signals.gradients) and (coordinates := gradients.coordinates) is not None:
        if gradients.update is not None:
            updates = coordinates[COORDINATES:]
            updates = updates if gradients.fresh is None else jnp.where(gradients.fresh, updates, 0)
            carry = carry.replace(update_sum=carry.update_sum + updates.sum(axis=1))
        rows = jax.vmap(optimiser_step, (1, 0, 0, 0))(*_first_steps(gradients, coordinates, step))
        return carry, {"optimiser": rows.replace(words=rows.words[:, 0])}
    if signals.params:
        after = coordinates_of(list(signals.params.values()))
        params = part({"before": carry.coordinates, "after": after, "update_sum": carry.update_sum})
        return carry.replace(coordinates=after, update_sum=jnp.zeros_like(after)), {"params": params}
    return carry, {}


def _schedule(updates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Say whether a sample is due after this many updates, and how many have been so far."""
    is_due = (updates & (updates - 1) == 0) | (updates % _LONGEST_GAP == 0)
    return is_due, 32 - lax.clz(jnp.minimum(updates, _LONGEST_GAP - 1)) + updates // _LONGEST_GAP


def _first_steps(gradients: Gradients, coordinates: jax.Array, step: jax.Array) -> tuple[jax.Array, ...]:
    """Give the coordinates, norms and indices of the update's first steps, and which of them count."""
    norms = gradients.global_norm()
    fresh = jnp.ones(norms.shape, bool) if gradients.fresh is None else gradients.fresh
    if len(norms) == 1:
        return coordinates, norms, step[None], fresh
    steps = np.arange(min(len(norms), KEPT_STEPS))
    picks = fresh.argmax() + steps
    return coordinates[:, picks], norms[picks], jnp.asarray(steps), fresh[picks] & (picks < len(norms))
