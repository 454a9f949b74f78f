"""`rollscope eval`."""

import math
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from rollscope.atomic import replacing
from rollscope.cli._arguments import Flag, Repeated
from rollscope.cli.train_options import TrainOptions
from rollscope.core.errors import InputError, checked_count
from rollscope.ppo.sweep import runs_of

_SEED_OFFSET = 2**22  # apart from the envs of training, and from those that chose the best checkpoint


def eval(
    run: Path,
    /,
    *,
    episodes: int = 100,
    best: Flag = False,
    sample: Flag = False,
    max_steps: int = 10_000,
    seed: int = 0,
    video: Path | None = None,
    env_option: Repeated = (),
) -> None:
    """Score a run's saved policy, and film it.

    Example: `rollscope eval runs/a --best --video policy.gif`

    Args:
        run: The --logdir of `rollscope train`.
        episodes: How many to play with each seed's policy.
        best: Take the best checkpoint, and not the last.
        sample: Sample the actions, and do not take the most likely.
        max_steps: Where a longer episode is cut.
        seed: For the episodes.
        video: A GIF file, for up to 1,000 steps of the policy that scored best.
        env_option: key=value, over the run's own: a secret, which is not stored, or another env to test in.
    """
    checked_count("--episodes", episodes, 2), checked_count("--max-steps", max_steps)
    checked_count("--seed", seed, 0)
    if video and video.suffix.lower() != ".gif":
        raise InputError(f"The name of {video} must end in .gif.")
    if not (settings := run.expanduser() / "config.yaml").is_file():
        raise InputError(f"{run} is not a folder of `rollscope train`, as it has no config.yaml.")
    options = TrainOptions(env_option=env_option).over(settings)
    if folders := options.by_env():
        raise InputError(f"{run} holds a sweep over envs. Name one of its folders: {', '.join(folders)}.")

    import jax

    from rollscope import MetricsCallback, Monitor, Trainer
    from rollscope.callbacks.trainer.evaluation import play_episodes
    from rollscope.callbacks.trainer.training import by_run
    from rollscope.callbacks.trainer.video import Camera, check_can_film

    env, config, sweep = options.make_env(), options.ppo_config(), options.ppo_sweep()
    if video:
        check_can_film(env)
    runs = runs_of(config, sweep)
    stored = Trainer(env, config, sweep=sweep).load_policy(settings.parent / "checkpoints", best=best)
    policies = by_run(stored, len(runs))
    monitor, key, means = Monitor([MetricsCallback("episodes")]), jax.random.key(seed + _SEED_OFFSET), []
    with closing(env.vectorized(episodes, seed + _SEED_OFFSET)) as envs:
        play = jax.jit(partial(play_episodes, envs, monitor, deterministic=not sample, max_steps=max_steps))
        for own, policy in zip(runs, policies, strict=True):
            (record,) = monitor.decode(play(policy, key))
            name = ", ".join(f"{setting}={value}" for setting, value in own.items())
            print(f"{name}: " * (len(runs) > 1) + _score(record.scalars, episodes, max_steps))
            means.append(record.scalars.get("episode/return/mean", -math.inf))
    if video:
        with closing(Camera(env)) as camera:
            policy = policies[means.index(max(means))]
            film = camera.film(policy, jax.random.key(seed), min(max_steps, 1000), frame_skip=2, fps=25)
        _write(video, film.gif)


def _score(scalars: Mapping[str, float], played: int, max_steps: int) -> str:
    from scipy import stats

    count = int(scalars.get("episode/count", 0))
    if count < played:
        return (
            f"No score: {played - count} of {played} episodes had a reward that is not finite, or were lost."
        )
    mean, spread = scalars["episode/return/mean"], scalars["episode/return/std"]
    margin = stats.t.ppf(0.975, count - 1) * spread / math.sqrt(count - 1)  # `spread` divides by the count
    return (
        f"The mean return of {count} episodes is {mean:.6g}, with a 95% interval from {mean - margin:.6g} to "
        f"{mean + margin:.6g}. They lasted {scalars['episode/length/mean']:,.1f} steps on average."
    ) + " The longest reached --max-steps." * (scalars["episode/length/max"] >= max_steps)


def _write(file: Path, gif: bytes) -> None:
    try:
        file.expanduser().parent.mkdir(parents=True, exist_ok=True)
        with replacing(file.expanduser()) as draft:
            draft.write_bytes(gif)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    print(f"Wrote {file}")
