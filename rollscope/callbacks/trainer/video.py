"""Film the policy at play."""

import logging

import jax

from rollscope.callbacks.trainer.training import Policy, TrainerCallback, Training, by_run
from rollscope.core.callback import Host
from rollscope.core.errors import InputError, checked_count
from rollscope.core.records import Video
from rollscope.envs.types import EnvState, Memory, Obs
from rollscope.envs.vector import BaseEnv


class VideoCallback(TrainerCallback):
    """Films one episode with the policy's most likely actions, in an env of its own, as `video`.

    Args:
        every_steps: Env steps of training between videos. There is also one at `total_steps`.
        max_steps: Where a longer episode is cut.
        frame_skip: Env steps for each frame.
    """

    def __init__(
        self, every_steps: int, *, max_steps: int = 400, frame_skip: int = 2, fps: float = 25
    ) -> None:
        self.every_steps = checked_count("every_steps", every_steps)
        self._options = checked_count("max_steps", max_steps), checked_count("frame_skip", frame_skip), fps
        self._camera: Camera | None = None

    def on_fit(self, training: Training) -> None:
        super().on_fit(training)
        check_can_film(training.env)

    def act(self, training: Training) -> None:
        policies, key = by_run(training.policy, len(training.seeds)), jax.random.key(training.step % 2**31)
        try:
            camera = self._camera = self._camera or Camera(training.env)
            videos = [{"video": camera.film(jax.device_get(each), key, *self._options)} for each in policies]
        except Exception:  # renderers depend on displays and drivers, and a film is not worth a run
            logging.getLogger("rollscope").exception("The video at step %d failed.", training.step)
        else:
            training.reporter.log(videos)

    def on_end(self, reporter: Host) -> None:
        camera, self._camera = self._camera, None
        if camera:
            camera.close()


def check_can_film(env: BaseEnv) -> None:
    if not env.can_render:
        raise InputError(f"A video needs an env with `render`, which {env.name} lacks.")


class Camera:
    """Films episodes with a policy's most likely actions, in an env of its own."""

    def __init__(self, env: BaseEnv) -> None:
        self._envs = env.vectorized(1, 2**21, render=True)
        self._reset, self._advance = jax.jit(self._envs.reset), jax.jit(self._step)

    def film(self, policy: Policy, key: jax.Array, max_steps: int, frame_skip: int, fps: float) -> Video:
        state, obs = jax.block_until_ready(self._reset(key))
        memory, frames = policy.initial_memory(self._envs.batch_shape), []
        for step in range(max_steps):
            if step % frame_skip == 0:
                frames.append(self._envs.render(state))
            key, state, obs, memory, ended = self._advance(policy, key, state, obs, memory)
            if ended:
                break
        return Video.of(frames, fps)

    def close(self) -> None:
        self._envs.close()

    def _step(
        self, policy: Policy, key: jax.Array, state: EnvState, obs: Obs, memory: Memory
    ) -> tuple[jax.Array, EnvState, Obs, Memory, jax.Array]:
        action, memory = policy.act(obs, memory)
        key, step_key = jax.random.split(key)
        state, outcome = self._envs.step(step_key, state, action)
        return key, state, outcome.obs, memory, outcome.ended[0]
