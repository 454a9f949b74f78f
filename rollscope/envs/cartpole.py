"""Balance a pole on a cart (Barto, Sutton and Anderson, 1983), as in Gymnasium's CartPole-v1."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

from rollscope.envs.env import Env, Step
from rollscope.envs.spaces import Discrete

_GRAVITY, _PUSH, _SECONDS_A_STEP = 9.8, 10.0, 0.02
_POLE_MASS, _TOTAL_MASS, _HALF_POLE = 0.1, 1.1, 0.5
_MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)


class CartPole(Env):
    """The state and the observation are position, speed, angle and angular speed. The best return is 500."""

    name = "cartpole"
    action_space = Discrete(2)
    max_steps = 500

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> Step:
        _, speed, angle, spin = state
        sin, cos, leverage = jnp.sin(angle), jnp.cos(angle), _POLE_MASS * _HALF_POLE / _TOTAL_MASS
        drive = jnp.where(action == 1, _PUSH, -_PUSH) / _TOTAL_MASS + leverage * spin**2 * sin
        turning = (_GRAVITY * sin - cos * drive) / (_HALF_POLE * 4 / 3 - leverage * cos**2)
        state = state + _SECONDS_A_STEP * jnp.stack([speed, drive - leverage * turning * cos, spin, turning])
        offset, tilt = abs(state[0]), abs(state[2])
        fell = (offset > _MAX_POSITION) | (tilt > _MAX_ANGLE)
        return Step(state, state, jnp.ones(()), fell, metrics={"cart_offset": offset, "pole_tilt": tilt})

    def render(self, state: jax.Array) -> np.ndarray:
        position, _, angle, _ = np.asarray(state).tolist()
        frame, pixels_a_metre, rail = Image.new("RGB", (320, 120), "white"), 60, 95
        draw, x = ImageDraw.Draw(frame), 160 + position * pixels_a_metre
        tip = (x + pixels_a_metre * math.sin(angle), rail - pixels_a_metre * math.cos(angle))
        draw.line([(0, rail), (320, rail)], "gray")
        draw.rectangle([(x - 16, rail - 8), (x + 16, rail + 8)], "slategray")
        draw.line([(x, rail), tip], "darkorange", width=5)
        return np.asarray(frame)
