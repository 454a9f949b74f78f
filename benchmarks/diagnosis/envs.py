"""Small envs whose state is their observation."""

import jax
import jax.numpy as jnp

from rollscope.envs.cartpole import CartPole


class Pole:
    """Two discrete actions, and a reward of 1 at every step."""

    actions, continuous, masks, time_limit = 2, False, False, 100

    def reset(self, key):
        return CartPole().reset(key)[0]

    def step(self, state, action):
        step = CartPole().step(None, state, action)
        return step.state, step.reward, step.terminated

    def allowed(self, state):
        return jnp.ones(self.actions, bool)


class Puck:
    """Push a puck to the centre of a table, without letting it fall off."""

    actions, continuous, masks, time_limit = 2, True, False, 50

    def reset(self, key):
        return jax.random.uniform(key, (4,), minval=-1, maxval=1) * jnp.array([1, 1, 0.3, 0.3])

    def step(self, state, action):
        push = jnp.clip(action, -1, 1)
        speed = 0.9 * state[2:] + 0.3 * push
        place = state[:2] + 0.1 * speed
        fell = abs(place).max() > 1.5
        reward = 1 - jnp.linalg.norm(place) - 0.05 * jnp.square(push).sum() - 5 * fell
        return jnp.concatenate([place, speed]), reward, fell

    def allowed(self, state):
        return jnp.ones(self.actions, bool)


class Maze:
    """A reward only in the far corner of a grid. Moves into a wall are masked."""

    actions, continuous, masks, time_limit = 4, False, True, 40
    side, moves = 5, ((1, 0), (-1, 0), (0, 1), (0, -1))

    def reset(self, key):
        return jnp.full(2, -1.0)

    def step(self, state, action):
        place = jnp.clip(state + jnp.array(self.moves)[action] * 2 / self.side, -1, 1)
        arrived = (place > 0.99).all()
        return place, arrived.astype(float), arrived

    def allowed(self, state):
        return (jnp.array(self.moves) * state < 0.99).all(axis=1)


ENVS = {"pole": Pole(), "puck": Puck(), "maze": Maze()}
