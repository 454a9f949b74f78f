"""What a PyTorch loop calls after each env step, each gradient step and each update."""

import atexit
import functools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing

import jax
import torch
from torch import nn
from torch.optim import Optimizer

from rollscope.core.errors import InputError, warn_user
from rollscope.core.levels import Level
from rollscope.diagnosis.alarms import AlarmName
from rollscope.integrations.shared.relay import READS_OBS, Reduced, Relay
from rollscope.integrations.torch.env_steps import EnvSteps
from rollscope.integrations.torch.infos import Info
from rollscope.integrations.torch.minibatches import Minibatches
from rollscope.integrations.torch.network import Network, is_distributed
from rollscope.integrations.torch.worker import Worker, keep_jax_off_the_gpu
from rollscope.reducers.tree import Tree

_SECONDS_OF_A_BATCH = 2.0
"""Under `"auto"`, the monitor takes the updates of this much time together."""


class Scope(ExitStack):
    """One run of a loop. Only `update` copies to the host.

    The end of a `with` block, or `close`, reports what is left, closes the loggers and removes the hooks.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Iterable[Optimizer],
        relay: Relay,
        env_steps: EnvSteps,
        *,
        config: object,
        total_steps: int | None,
        step: int = 0,
        ignore: Sequence[AlarmName] = (),
    ) -> None:
        modules = model.values() if isinstance(model, Mapping) else [model]
        if not all(isinstance(each, nn.Module) for each in modules):
            raise InputError(f"`model` must be a torch.nn.Module or a dict of them, not {type(model)}.")
        optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        if not (optimizers and all(isinstance(each, Optimizer) for each in optimizers)):
            raise InputError(f"`optimizer` must be a torch Optimizer or a list of them, not {optimizer!r}.")
        if is_distributed() and torch.distributed.get_rank() > 0:
            relay.loggers = []
        relay.device = keep_jax_off_the_gpu()
        self._relay, self._env_steps, self._minibatches = relay, env_steps, Minibatches()
        self._worker = Worker(_SECONDS_OF_A_BATCH * (relay.metrics.report_every == "auto"))
        self._step, self._shortest_rollout = step, 0
        self._is_closed = self._has_warned = False
        super().__init__()
        with ExitStack() as stack:
            stack.push(self._on_close)
            module = nn.ModuleDict(model) if isinstance(model, Mapping) else model
            self._network = stack.enter_context(closing(Network(module, optimizers, relay.metrics.level)))
            stack.enter_context(
                relay.running(
                    config, total_steps=total_steps, step=step, callbacks=[self._worker], ignore=ignore
                )
            )
            stack.enter_context(self._worker.running())
            self.push(stack.pop_all())
        self._network.activations.start()
        atexit.register(self.close)

    @property
    def stop_reason(self) -> str | None:
        """Why the loop should stop, once an alarm with `action="stop"` has fired."""
        return self._relay.reporter.stop_reason

    def step(self, reward: Tree, terminated: Tree, truncated: Tree, info: Info | None = None) -> None:
        """Take what `env.step` just returned. `truncated` may be None."""
        self._env_steps.add(reward, terminated, truncated, info)
        if len(self._env_steps.steps) == self._shortest_rollout:  # learning may be about to begin
            self._network.activations.start()

    def minibatch(self, losses: Tree, **fields: Tree) -> None:
        """Take the losses of the gradient step that just ended, and any fields of a `Minibatch`."""
        self._minibatches.add({"losses": losses, "learning_rate": self._network.learning_rate, **fields})

    def update(self, **fields: Tree) -> None:
        """End an update. The fields are those of a `Rollout` that `step` does not give."""
        self.end_update(fields, {})

    def end_update(self, fields: Mapping[str, Tree], reduced: Reduced) -> None:
        """End an update of a loop that has reduced some numbers itself."""
        if self._is_closed:
            raise InputError("This scope is closed. Call `update` inside the `with` block.")
        relay, length = self._relay, len(self._env_steps.steps)
        self._shortest_rollout = min(self._shortest_rollout or length, length)
        rollout, loose = self._env_steps.take(fields if relay.wants(READS_OBS) else {**fields, "obs": None})
        if minibatch := self._minibatches.take():
            self._check_for_training_on_dummies(int(minibatch.valid.sum()))
        elif self._network.has_stepped and not self._minibatches.length and relay.wants(Level.LOSSES):
            warn_user("The optimiser has stepped without losses. Call `minibatch(losses)` after each step.")
        self._step += self._env_steps.size
        signals = {"rollout": rollout, "minibatch": minibatch, **self._network.take()}
        job = functools.partial(relay.update, self._step, reduced, env_metrics=loose, **signals)
        self._worker.submit(job, sum(leaf.nbytes for leaf in jax.tree.leaves(signals)))

    def _on_close(self, failure: object, *_: object) -> None:
        self._is_closed = True
        atexit.unregister(self.close)
        if (self._env_steps.steps or self._minibatches.steps) and not (failure or self._shortest_rollout):
            raise InputError("Nothing was logged, since `update` was never called. Call it after each one.")

    def _check_for_training_on_dummies(self, samples: int) -> None:
        """Warn if the minibatches add up to whole passes over the rollout, dummy steps included."""
        steps = self._env_steps
        if steps.dummies and samples and samples % steps.size == 0 and not self._has_warned:
            self._has_warned = True
            warn_user(
                f"The loop trains on dummy steps: {steps.dummies:,} of this rollout's {steps.size:,} only "
                "reset an env, which ignored their actions. rollscope leaves them out of episodes and "
                "rollouts. Make the envs with autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP, or "
                "mask those steps in the losses and give `minibatch` the mask as `valid`."
            )
