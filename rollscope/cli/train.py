"""`rollscope train`."""

import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rollscope.atomic import replacing
from rollscope.cli._arguments import Flag, Repeated
from rollscope.cli.train_options import TrainOptions, folder_name
from rollscope.core.errors import InputError
from rollscope.core.levels import Level

if TYPE_CHECKING:
    from rollscope import Trainer

_RETURN = "episode/return/mean"


def train(
    *,
    logdir: Path | None = None,
    config: Path | None = None,
    resume: Flag = False,
    allow_change: Repeated = (),
    options: Annotated[TrainOptions | None, Parameter(name="*")] = None,
) -> int:
    """Train PPO and log the run to wandb, TensorBoard and JSONL.

    Example: `rollscope train --env pendulum --total-steps 1000000 --percentiles 5,50,95 --logdir runs/a`

    Args:
        logdir: The run's folder. The default is a new one under runs/.
        config: A YAML file of these settings. Flags override it.
        resume: Go on from the last checkpoint in the logdir, with its settings. Where there is none yet,
            start afresh, so that one command serves a job at every requeue.
        allow_change: With --resume, a setting or env option that is meant to differ from the stored one.
            May be repeated.
    """
    options, logdir = options or TrainOptions(), logdir and logdir.expanduser()
    if config:
        options = options.over(config)
    if resume and not logdir:
        raise InputError("--resume needs the --logdir in which to go on.")
    if resume and logdir and (logdir / "config.yaml").is_file():
        options = options.over(logdir / "config.yaml")
    if options.eval_at_start and not options.eval_every:
        raise InputError("--eval-at-start needs --eval-every.")
    Level.parse(options.level), options.ppo_sweep()  # before JAX takes its seconds to load
    by_env = options.by_env()
    names = [*(by_env or [folder_name(options.env)]), time.strftime("%Y%m%d-%H%M%S")]
    logdir = logdir or Path("runs", "-".join(names))
    allowed = [spelling for name in allow_change for spelling in (name, name.replace("-", "_"))]
    _check_folder(logdir, resume, is_over_envs=bool(by_env))
    runs, statuses = {logdir / name: own for name, own in by_env.items()} or {logdir: options}, []
    # All are made first, so that a mistake in the last env shows before the first has trained.
    trainers = [_trainer(own, folder, {logdir: options, folder: own}) for folder, own in runs.items()]
    try:
        for number, (folder, own) in enumerate(runs.items(), 1):
            if by_env:
                print(f"Env {number} of {len(runs)}: {own.env}", flush=True)
            statuses.append(_train(trainers.pop(0), own, folder, resume, allowed))
    except (KeyboardInterrupt, SystemExit):
        secrets = "".join(f" --env-option {key}=..." for key in options.secret_options())
        print(f"Stopped. To go on: rollscope train --resume --logdir {shlex.quote(str(logdir))}{secrets}")
        raise
    if options.sweep and not any(statuses):
        print(f"Rank the settings: rollscope plot {shlex.quote(str(logdir))} --output ranking.pdf")
    return max(statuses)


def _check_folder(logdir: Path, resume: bool, *, is_over_envs: bool) -> None:
    """Refuse a second run in the folder of a sweep over envs, where no logger would."""
    if not (logdir / "config.yaml").is_file():
        return
    was_over_envs = bool(TrainOptions().over(logdir / "config.yaml").by_env())
    goes_on = resume and is_over_envs == was_over_envs
    if (is_over_envs or was_over_envs) and not goes_on and any(logdir.glob("**/metrics.jsonl")):
        raise InputError(
            f"{logdir} already holds a run. Choose a new path, or continue it with --resume alone."
        )


def _train(trainer: "Trainer", options: TrainOptions, logdir: Path, resume: bool, allowed: list[str]) -> int:
    """Train in one env, and return the exit status."""
    from rollscope.callbacks import AlarmError, CheckpointCallback
    from rollscope.loggers.folder import how_to_open

    every = options.checkpoint_every or -(-options.total_steps // 10)
    best = f"eval/{_RETURN}" if options.eval_every else _RETURN
    checkpoints = CheckpointCallback(logdir / "checkpoints", every, best_key=best)
    trainer.add_callback(checkpoints)
    if resume:
        _check_env_options(options, logdir, allowed)
    try:
        result = trainer.fit(resume=checkpoints.directory if resume else None, allow_changes=allowed)
    except AlarmError:
        print(f"Stopped by the alarm above.\n{how_to_open(logdir)}")
        return 1
    stopped = f"; stopped because {result.stop_reason}" if result.stop_reason else ""
    print(f"Trained for {result.step:,} steps{stopped}.")
    losses = {
        "its metrics are lost, as they were deleted": not (logdir / "metrics.jsonl").exists(),
        "its last checkpoint could not be saved": checkpoints.failed,
    }
    if lost := " and ".join(words for words, happened in losses.items() if happened):
        print(f"rollscope: The run in {logdir} ended, but {lost}.", file=sys.stderr)
        return 1
    print(how_to_open(logdir))
    return 0


def _check_env_options(options: TrainOptions, logdir: Path, allowed: list[str]) -> None:
    """Where the checkpoint does not record the env's options, compare those in config.yaml."""
    from rollscope.callbacks.trainer import checkpoint_store
    from rollscope.core.masking import masked
    from rollscope.ppo.resume import differences, refuse_undeclared

    file, checkpoints = logdir / "config.yaml", logdir / "checkpoints"
    if file.is_file() and checkpoint_store.saved_steps(checkpoints):
        stored = TrainOptions().over(file)
        changed = differences(*({"env_options": masked(each.env_options())} for each in (stored, options)))
        if changed and "parts" not in checkpoint_store.load(checkpoints).meta:
            refuse_undeclared(changed, allowed)


def _trainer(options: TrainOptions, logdir: Path, to_store: Mapping[Path, TrainOptions]) -> "Trainer":
    import jax

    from rollscope import Trainer
    from rollscope.callbacks import EvalCallback, HealthConfig, MetricsCallback, VideoCallback
    from rollscope.callbacks.trainer.video import check_can_film
    from rollscope.loggers import ConsoleLogger, Logger, RunInfo
    from rollscope.loggers.folder import loggers_in

    class SettingsFile(Logger):
        """Writes config.yaml. As the last logger, it starts once the others have accepted the folder."""

        def start(self, info: RunInfo) -> None:
            for folder, settings in to_store.items():
                with replacing(folder / "config.yaml", is_only_writer=True) as draft:
                    draft.write_text(settings.as_yaml(), "utf-8")

        def write(self, record: object) -> None:
            pass

    if options.devices > jax.device_count():
        raise InputError(f"--devices is {options.devices}, but JAX sees {jax.device_count()}.")
    loggers = loggers_in(logdir, project=options.project, intervals=options.intervals)
    trainer = Trainer(
        options.make_env(),
        options.ppo_config(),
        loggers=[*loggers, ConsoleLogger(), SettingsFile()],
        mesh=jax.sharding.Mesh(jax.devices()[: options.devices], ("envs",)),
        sweep=options.ppo_sweep(),
    )
    shown = options.model_dump(include={"percentiles", "histograms"})
    trainer.add_callback(
        MetricsCallback(
            options.level,
            report_every=options.report_every,
            episode_window=options.episode_window,
            health=HealthConfig(action=options.on_alarm),
            **shown,
        )
    )
    if options.eval_every:
        trainer.add_callback(EvalCallback(options.eval_every, at_start=options.eval_at_start, **shown))
    if options.video_every:
        check_can_film(trainer.env)
        trainer.add_callback(VideoCallback(options.video_every))
    return trainer
