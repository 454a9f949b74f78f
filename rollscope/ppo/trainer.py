"""The built-in trainer."""

import logging
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from rollscope.callbacks.trainer import checkpoint_store
from rollscope.callbacks.trainer.checkpoint import CheckpointCallback
from rollscope.callbacks.trainer.checkpoint_store import Checkpoint, Meta
from rollscope.core.callback import Callback, Host
from rollscope.core.errors import InputError
from rollscope.core.host.interrupts import Interrupts, exit_for
from rollscope.core.logger import Logger, checked_loggers
from rollscope.core.records import Record
from rollscope.core.reporter import Reporter
from rollscope.core.traced.members import members_of
from rollscope.core.traced.monitor import Monitor
from rollscope.envs.vector import BaseEnv, VectorEnv
from rollscope.loggers import ConsoleLogger
from rollscope.loggers.files import local_path
from rollscope.ppo import resume as resuming
from rollscope.ppo.algorithm import Network, Optimizer
from rollscope.ppo.config import PPOConfig
from rollscope.ppo.policy import Policy
from rollscope.ppo.program import Program
from rollscope.ppo.run import Run
from rollscope.ppo.sweep import checked_sweep, runs_of
from rollscope.reducers.tree import join

log = logging.getLogger("rollscope")


@dataclass(frozen=True)
class FitResult:
    """Holds what `fit` has trained and measured.

    Attributes:
        policy: With several seeds or a sweep, its arrays have a leading axis of runs. Seeds vary fastest.
        step: Env steps so far, for each seed.
        scalars: The latest value of each key. With several seeds, their mean. In a sweep, each
            group's keys begin with its name, as in `learning_rate=0.001/episode/return/mean`.
        stop_reason: Why training ended before `total_steps`, if it did.
    """

    policy: Policy
    step: int
    scalars: dict[str, float]
    stop_reason: str | None


class Trainer:
    """Trains with PPO, and reports through the same `Monitor` and `Reporter` that any loop can use.

    Args:
        loggers: By default, the console.
        network: An nnx module, or a function of `nnx.Rngs` that makes one (so that each seed gets its own).
            It maps a batch of observations to `(distribution, value)`. One with `initial_memory(batch)` is
            recurrent, and maps `(obs, memory)` to `(distribution, value, memory)`.
        optimizer: An optax transformation, or a function that makes one from the config's learning-rate
            schedule, such as `optax.adamw`. Gradients are clipped before it.
        mesh: Envs are split over its devices. Under `jax.distributed`, the default is all devices.
        sweep: Values by setting, such as `{"learning_rate": [1e-4, 1e-3]}`. Each combination trains with each
            seed, all under one `vmap`.
    """

    def __init__(
        self,
        env: BaseEnv,
        config: PPOConfig | None = None,
        *,
        loggers: Logger | Iterable[Logger] | None = None,
        callbacks: Iterable[Callback] = (),
        network: Network | None = None,
        optimizer: Optimizer | None = None,
        mesh: Mesh | None = None,
        sweep: Mapping[str, Iterable[float]] | None = None,
    ) -> None:
        if not isinstance(env, BaseEnv):
            raise InputError(f"`env` must come from rollscope.envs.make or subclass Env, not be {env!r}.")
        if not isinstance(config, PPOConfig | None):
            raise InputError(f"`config` must be a PPOConfig, not {type(config).__name__}.")
        self.env, self.config = env, config or PPOConfig()
        self._sweep = checked_sweep({} if sweep is None else sweep, self.config)
        if "learning_rate" in self._sweep and not (optimizer is None or callable(optimizer)):
            raise InputError(
                "A finished optimizer has a learning rate of its own, so the sweep would change nothing. "
                "Pass a function of the schedule, such as optax.adamw."
            )
        if env.on_host:
            devices = mesh.size if mesh else jax.process_count()
            if devices > 1 or len(runs_of(self.config, self._sweep)) > 1:
                raise InputError(
                    f"{env.name} is stepped on the host, so it takes one seed, one setting and one device."
                )
        self._loggers = [ConsoleLogger()] if loggers is None else checked_loggers(loggers)
        self._network, self._optimizer, self._mesh = network, optimizer, mesh
        self._parts = resuming.parts_of(env, network, optimizer)
        self._callbacks: list[Callback] = []
        self._latest = _LatestScalars()
        self._fitting = False
        self._run: Run | None = None
        for callback in callbacks:
            self.add_callback(callback)

    def add_callback(self, callback: Callback) -> None:
        if self._fitting:
            raise InputError("add_callback cannot be called during fit: the update is compiled already.")
        members_of([callback])  # refuses what is no callback, here where the mistake is
        self._callbacks.append(callback)

    def fit(
        self, *, resume: str | PathLike[str] | None = None, allow_changes: Iterable[str] = ()
    ) -> FitResult:
        """Train up to `total_steps`. A second call goes on from where the first one stopped.

        SIGINT and SIGTERM finish the present report, save any checkpoint, flush the loggers, and then raise
        `KeyboardInterrupt` or `SystemExit`.

        Args:
            resume: A `CheckpointCallback`'s directory, from whose latest checkpoint to go on. If it has none
                yet and this trainer saves there, the run starts afresh and voids what was logged before.
            allow_changes: The settings and env options that are meant to differ from the checkpoint's, such
                as `["gamma"]`. Any other difference is refused, save that in `total_steps`.
        """
        if self._fitting:
            raise InputError("fit is running already.")
        if resume is None and self._run and self._run.complete:
            warnings.warn("Training had reached total_steps already, so fit did nothing.", stacklevel=2)
            return self._result(self._run)
        if resume is not None:
            checkpoint = self._stored(local_path(resume))
        else:
            checkpoint = self._run.snapshot() if self._run else None
        allowed = [allow_changes] if isinstance(allow_changes, str) else list(allow_changes)
        meta = self._identity() | {"updates": 0, "env_changes": 0}
        if checkpoint:
            resuming.check_settings(saved := checkpoint.meta, meta, self.config, allowed)
            meta |= {"updates": saved["updates"], "env_changes": resuming.env_changes(saved, meta)}
        self._fitting = True
        try:
            with self._envs(meta["updates"]) as envs:
                return self._fit(envs, meta, checkpoint, allowed, resumes=bool(checkpoint or resume))
        finally:
            self._fitting = False

    def load_policy(self, directory: str | PathLike[str], *, best: bool = False) -> Policy:
        """Return the policy of the latest checkpoint, or of the best."""
        checkpoint = checkpoint_store.load(directory, best=best)
        resuming.check_for_acting(checkpoint.meta, self._identity())
        with self._envs() as envs:
            policy = self._program(envs, Monitor([])).first_policy()
            resuming.refuse(checkpoint.misfits(policy, "train/policy"))
            return checkpoint.filled(policy, "train/policy")

    def _identity(self) -> Meta:
        """Return the settings that a checkpoint stores and a resume compares."""
        sweep = [list(pair) for pair in self._sweep.items()]  # their order decides that of the runs
        config = self.config.model_dump(mode="json")
        return {"env": self.env.name, "config": config, "sweep": sweep, "parts": self._parts}

    def _stored(self, folder: Path) -> Checkpoint | None:
        """Load the checkpoint. A job's own folder may have none yet; any other empty one is a mistake."""
        own = (each.directory.resolve() for each in self._callbacks if isinstance(each, CheckpointCallback))
        if checkpoint_store.saved_steps(folder) or folder.resolve() not in own:
            return checkpoint_store.load(folder)
        log.warning("%s holds no checkpoint yet, so training starts afresh.", folder)
        return None

    @contextmanager
    def _envs(self, updates: int = 0) -> Iterator[VectorEnv]:
        """Make the envs, outside any mesh that the user has set, since the program has one of its own."""
        seed = self.config.seed + (updates << 32)  # or envs on the host would replay their starts at a resume
        no_mesh = Mesh(np.empty((), object), ())  # JAX 0.9 does not take None for it
        with jax.set_mesh(no_mesh), closing(self.env.vectorized(self.config.num_envs, seed)) as envs:
            yield envs

    def _program(self, envs: VectorEnv, monitor: Monitor) -> Program:
        return Program(envs, self.config, self._sweep, self._network, self._optimizer, monitor, self._mesh)

    def _fit(
        self, envs: VectorEnv, meta: Meta, checkpoint: Checkpoint | None, allowed: list[str], resumes: bool
    ) -> FitResult:
        config, saved = self.config, checkpoint.meta if checkpoint else {}
        monitor = Monitor([_EnvStatus(envs), *self._callbacks, self._latest])
        program = self._program(envs, monitor)
        if checkpoint:
            resuming.check_learner(checkpoint, program.shapes, meta, allowed)
        for name, remembered in saved.get("callbacks", {}).items():
            if remembered and name in monitor.members:
                monitor.members[name].callback.load_state_dict(remembered)
        run = Run(self.env, config, monitor, program, meta)
        program.compile()
        parts = {name: part for name, part in self._parts.items() if part}
        reporter = Reporter(
            monitor,
            self._loggers,
            config={"env": self.env.name, **meta["config"], **parts},
            total_steps=config.num_updates * config.steps_per_update,
            run_id=saved.get("run_id"),
            resume_step=run.step if resumes else None,
            runs=runs_of(config, self._sweep) if self._sweep else None,
        )
        with Interrupts() as interrupts, reporter:
            state, metrics = program.init()
            if checkpoint:
                state, metrics = resuming.restored(checkpoint, state, metrics, self.env.on_host)
            self._run = run
            run.train(state, metrics, reporter, interrupts)
            if interrupts.received and not run.complete:
                reporter.delivery.ending = "interrupted"
        if interrupts.received:
            exit_for(interrupts.received[0])
        return self._result(run)

    def _result(self, run: Run) -> FitResult:
        reason = None if run.complete else run.reporter.stop_reason or "another host stopped"
        return FitResult(run.policy, run.step, self._latest.means(), reason)


class _EnvStatus(Callback):
    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs

    def on_report(self, record: Record, reporter: Host) -> None:
        record.add(self._envs.status())


class _LatestScalars(Callback):
    def __init__(self) -> None:
        self._by_run: dict[tuple[str, int], dict[str, float]] = {}
        self._shared: set[str] = set()  # keys that were logged once for all runs

    def on_report(self, record: Record, reporter: Host) -> None:
        if record.num_runs == 1:
            self._shared.update(record.scalars)
        self._by_run.setdefault((record.group, record.run), {}).update(record.scalars)

    def means(self) -> dict[str, float]:
        """Average each key over a group's seeds, unless one of them has never had it."""
        by_key = defaultdict(list)
        for (group, _), scalars in self._by_run.items():
            for key, value in scalars.items():
                by_key[group, key].append(value)
        seeds = Counter(group for group, _ in self._by_run)
        return {
            join(group, key): statistics.fmean(values)
            for (group, key), values in by_key.items()
            if len(values) == seeds[group] or key in self._shared
        }
