"""`rollscope train`."""

import re
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import yaml
from cyclopts import Parameter

from rollscope.cli.train_options import TrainOptions
from rollscope.core.errors import InputError
from rollscope.core.levels import Level

if TYPE_CHECKING:
    from rollscope import Trainer

_RETURN = "episode/return/mean"


def train(
    *,
    logdir: Path | None = None,
    config: Path | None = None,
    resume: Annotated[bool, Parameter(negative=())] = False,
    options: Annotated[TrainOptions | None, Parameter(name="*")] = None,
) -> int:
    """Train PPO and log the run to wandb, TensorBoard and JSONL.

    Example: `rollscope train --env pendulum --total-steps 1000000 --percentiles 5,50,95 --logdir runs/a`

    Args:
        logdir: The run's folder. The default is a new one under runs/.
        config: A YAML file of these settings. Flags override it.
        resume: Go on from the last checkpoint in the logdir, with its settings.
    """
    options, logdir = options or TrainOptions(), logdir and logdir.expanduser()
    if config:
        options = options.over(config)
    if resume:
        if not logdir or not (logdir / "config.yaml").is_file():
            raise InputError(
                f"--resume needs the --logdir of an earlier run{f', and {logdir} holds none' * bool(logdir)}."
            )
        options = options.over(logdir / "config.yaml")
    Level.parse(options.level), options.ppo_sweep()  # before JAX takes its seconds to load
    logdir = logdir or Path("runs", re.sub(r"\W+", "-", options.env) + time.strftime("-%Y%m%d-%H%M%S"))

    from rollscope.callbacks import AlarmError
    from rollscope.loggers.folder import how_to_open

    try:
        result = _trainer(options, logdir).fit(resume=logdir / "checkpoints" if resume else None)
    except (KeyboardInterrupt, SystemExit):
        print(f"Stopped. To go on: rollscope train --resume --logdir {shlex.quote(str(logdir))}")
        raise
    except AlarmError:
        print(f"Stopped by the alarm above.\n{how_to_open(logdir)}")
        return 1
    outcome = f"Trained for {result.step:,} steps"
    if _RETURN in result.scalars:
        outcome += f", to a mean return of {result.scalars[_RETURN]:.1f}"
    print(outcome + (f"; stopped because {result.stop_reason}." if result.stop_reason else "."))
    for key, value in result.scalars.items():
        if (group := key.partition("/")[0]) and key == f"{group}/{_RETURN}" and "=" in group:
            print(f"  {group}: a mean return of {value:.1f}")
    print(how_to_open(logdir))
    if options.sweep:
        print(f"Rank the settings: rollscope plot {shlex.quote(str(logdir))} --output ranking.pdf")
    return 0


def _trainer(options: TrainOptions, logdir: Path) -> "Trainer":
    import jax

    from rollscope import Trainer
    from rollscope.callbacks import (
        CheckpointCallback,
        EvalCallback,
        HealthConfig,
        MetricsCallback,
        VideoCallback,
    )
    from rollscope.envs import make
    from rollscope.loggers import ConsoleLogger, Logger, RunInfo
    from rollscope.loggers.folder import loggers_in

    class SettingsFile(Logger):
        """As the last logger, it starts only once the others have accepted the folder."""

        def start(self, info: RunInfo) -> None:
            (logdir / "config.yaml").write_text(yaml.safe_dump(options.model_dump(mode="json")), "utf-8")

        def write(self, record: object) -> None:
            pass

    if options.devices > jax.device_count():
        raise InputError(f"--devices is {options.devices}, but JAX sees {jax.device_count()}.")
    loggers = loggers_in(logdir, project=options.project, intervals=options.intervals)
    trainer = Trainer(
        make(options.env, **options.env_options()),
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
        trainer.add_callback(EvalCallback(options.eval_every, **shown))
    if options.video_every:
        trainer.add_callback(VideoCallback(options.video_every))
    every = options.checkpoint_every or -(-options.total_steps // 10)
    best = f"eval/{_RETURN}" if options.eval_every else _RETURN
    trainer.add_callback(CheckpointCallback(logdir / "checkpoints", every, best_key=best))
    return trainer
