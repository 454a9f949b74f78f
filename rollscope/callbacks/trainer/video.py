"""A GIF of the policy at play."""

import logging
from typing import TYPE_CHECKING

import jax

from rollscope.callbacks.trainer.training import TrainerCallback, Training
from rollscope.core.errors import InputError, checked_count
from rollscope.core.host.reporter import Reporter
from rollscope.core.records import Video
from rollscope.reducers.tree import Tree

if TYPE_CHECKING:
    from rollscope.envs.vector import VectorEnv
    from rollscope.ppo.policy import Policy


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
        self._every = checked_count("every_steps", every_steps)
        self._max_steps = checked_count("max_steps", max_steps)
        self._frame_skip, self._fps = checked_count("frame_skip", frame_skip), fps
        self._envs: VectorEnv | None = None

    def on_fit(self, training: Training) -> None:
        super().on_fit(training)
        if not training.env.can_render:
            raise InputError(f"VideoCallback needs an env with `render`, which {training.env.name} lacks.")

    def after_report(self, training: Training) -> None:
        if training.due(self._every):
            with training.reporter.paused():
                self._log_films(training)

    def _log_films(self, training: Training) -> None:
        policies = [training.policy]
        if len(training.seeds) > 1:
            policies = [
                jax.tree.map(lambda leaf, at=at: leaf[at], policies[0]) for at in range(len(training.seeds))
            ]
        try:
            videos = [{"video": self._film(training, jax.device_get(policy))} for policy in policies]
        except Exception:  # renderers depend on displays and drivers, and a film is not worth a run
            logging.getLogger("rollscope").exception("The video at step %d failed.", training.step)
        else:
            training.reporter.log(videos)

    def on_end(self, reporter: Reporter) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None

    def _film(self, training: Training, policy: "Policy") -> Video:
        if self._envs is None:
            self._envs = envs = training.env.vectorized(1, 2**21, render=True)

            def advance(
                policy: "Policy", key: jax.Array, state: Tree, obs: Tree, memory: Tree
            ) -> tuple[Tree, ...]:
                action, memory = policy.act(obs, memory)
                key, step_key = jax.random.split(key)
                state, outcome = envs.step(step_key, state, action)
                return key, state, outcome.obs, memory, outcome.ended[0]

            self._reset, self._advance = jax.jit(envs.reset), jax.jit(advance)
        key = jax.random.key(training.step % 2**31)
        state, obs = jax.block_until_ready(self._reset(key))
        memory, frames = policy.initial_memory(self._envs.batch_shape), []
        for step in range(self._max_steps):
            if step % self._frame_skip == 0:
                frames.append(self._envs.render(state))
            key, state, obs, memory, ended = self._advance(policy, key, state, obs, memory)
            if ended:
                break
        return Video.of(frames, self._fps)
