"""Swing a pendulum up and hold it there, with the constants of Gymnasium's Pendulum-v1."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from rollscope.envs.env import Env, Step
from rollscope.envs.spaces import Box

_GRAVITY, _MAX_SPIN, _MAX_TORQUE, _SECONDS_A_STEP = 10.0, 8.0, 2.0, 0.05


class Pendulum(Env):
    """The state is the angle from upright and its speed. A good return is about -150."""

    name = "pendulum"
    action_space = Box([-_MAX_TORQUE], [_MAX_TORQUE])
    max_steps = 200

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([math.pi, 1])
        return state, _observe(state)

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> Step:
        angle, spin = state
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE)
        tilt = abs((angle + math.pi) % math.tau - math.pi)
        cost = tilt**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = jnp.clip(
            spin + _SECONDS_A_STEP * (1.5 * _GRAVITY * jnp.sin(angle) + 3 * torque), -_MAX_SPIN, _MAX_SPIN
        )
        state = jnp.stack([angle + _SECONDS_A_STEP * spin, spin])
        metrics = {"tilt": tilt, "effort": abs(torque), "upright": tilt < 0.2}
        return Step(state, _observe(state), -cost, terminated=False, metrics=metrics)

    def render(self, state: jax.Array) -> np.ndarray:
        angle, frame = np.asarray(state)[0], Image.new("RGB", (160, 160), "white")
        draw = ImageDraw.Draw(frame)
        draw.line([(80, 80), (80 - 64 * math.sin(angle), 80 - 64 * math.cos(angle))], "darkorange", width=9)
        draw.ellipse([(75, 75), (85, 85)], "slategray")
        return np.asarray(frame)


def _observe(state: jax.Array) -> jax.Array:
    return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])
