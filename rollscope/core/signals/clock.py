"""Where a run is, counted on the device."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from rollscope.reducers.counter import Counter


class Clock(struct.PyTreeNode):
    """Counts what has been observed, including the present signal.

    Loops observe their rollout either before its minibatches or after them. Both orders give the same
    `update` and `minibatch`.

    Attributes:
        steps: Env steps.
        update: The index of the update to which the present signal belongs.
        minibatch: The index of the latest minibatch within its update.
    """

    steps: Counter
    update: jax.Array
    minibatch: jax.Array
    rollouts: jax.Array
    rollouts_at_last_minibatch: jax.Array
    learning_phases: jax.Array

    @classmethod
    def start(cls, step: int) -> Self:
        return cls(
            Counter.of(int(step)), jnp.int32(0), jnp.int32(-1), jnp.int32(0), jnp.int32(-1), jnp.int32(0)
        )

    @property
    def first_minibatch(self) -> jax.Array:
        return self.minibatch == 0

    def after_rollout(self, steps: int) -> Self:
        return self.replace(
            steps=self.steps + Counter.of(steps), update=self.rollouts, rollouts=self.rollouts + 1
        )

    def after_update(self, steps: int) -> Self:
        """End an update of a loop without rollouts, where nothing marks a first minibatch."""
        update = self.update + 1
        return self.replace(steps=self.steps + Counter.of(steps), update=update, learning_phases=update + 1)

    def after_minibatch(self) -> Self:
        first = self.rollouts != self.rollouts_at_last_minibatch
        phases = self.learning_phases + first
        return self.replace(
            update=jnp.maximum(phases, self.rollouts) - 1,
            minibatch=jnp.where(first, 0, self.minibatch + 1),
            rollouts_at_last_minibatch=self.rollouts,
            learning_phases=phases,
        )
