"""A GIF of the policy at play."""

import logging

import jax

from rollscope.callbacks.trainer.playing import Camera, Policy, by_run
from rollscope.callbacks.trainer.training import TrainerCallback, Training
from rollscope.core.callback import Host
from rollscope.core.errors import InputError, checked_count
from rollscope.core.records import Video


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
        self._camera: Camera | None = None

    def on_fit(self, training: Training) -> None:
        super().on_fit(training)
        if not training.env.can_render:
            raise InputError(f"VideoCallback needs an env with `render`, which {training.env.name} lacks.")

    def after_report(self, training: Training) -> None:
        if training.due(self._every):
            with training.reporter.paused():
                self._log_films(training)

    def _log_films(self, training: Training) -> None:
        policies = by_run(training.policy, len(training.seeds))
        try:
            videos = [{"video": self._film(training, jax.device_get(policy))} for policy in policies]
        except Exception:  # renderers depend on displays and drivers, and a film is not worth a run
            logging.getLogger("rollscope").exception("The video at step %d failed.", training.step)
        else:
            training.reporter.log(videos)

    def on_end(self, reporter: Host) -> None:
        if self._camera is not None:
            self._camera.close()
            self._camera = None

    def _film(self, training: Training, policy: Policy) -> Video:
        self._camera = self._camera or Camera(training.env)
        key = jax.random.key(training.step % 2**31)
        return self._camera.film(policy, key, self._max_steps, self._frame_skip, self._fps)
