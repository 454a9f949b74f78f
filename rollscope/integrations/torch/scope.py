"""What a PyTorch loop calls after each env step, each gradient step and each update."""

import atexit
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from torch import nn
from torch.optim import Optimizer

from rollscope.core.errors import InputError, warn_user
from rollscope.core.levels import Level
from rollscope.integrations.shared.relay import Reduced
from rollscope.integrations.torch.env_steps import EnvSteps
from rollscope.integrations.torch.infos import Info
from rollscope.integrations.torch.minibatches import Minibatches
from rollscope.integrations.torch.network import Network
from rollscope.integrations.torch.relay import BackgroundRelay
from rollscope.reducers.tree import Tree


class Scope:
    """One run of a loop. Use it in a `with` block, or call `close`. Only `update` copies to the host."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Iterable[Optimizer],
        relay: BackgroundRelay,
        env_steps: EnvSteps,
        *,
        config: object,
        total_steps: int | None,
        step: int = 0,
    ) -> None:
        modules = model.values() if isinstance(model, Mapping) else [model]
        if not all(isinstance(each, nn.Module) for each in modules):
            raise InputError(
                f"`model` must be a torch.nn.Module or a dict of them, not {type(model).__name__}."
            )
        optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        if not (optimizers and all(isinstance(each, Optimizer) for each in optimizers)):
            raise InputError(
                f"`optimizer` must be a torch.optim.Optimizer or a list of them, not {optimizer!r}."
            )
        self._relay, self._env_steps, self._minibatches = relay, env_steps, Minibatches()
        self._step, self._shortest_rollout = step, 0
        self._is_closed = self._has_warned = False
        with ExitStack() as stack:
            module = nn.ModuleDict(model) if isinstance(model, Mapping) else model
            self._network = Network(module, optimizers, relay.metrics.level)
            stack.callback(self._network.close)
            stack.enter_context(relay.in_background(config, total_steps, step))
            self._open = stack.pop_all()
        self._network.before_learning()
        atexit.register(self.close)

    @property
    def stop_reason(self) -> str | None:
        """Why the loop should stop, once an alarm with `action="stop"` has fired."""
        return self._relay.reporter.stop_reason

    def step(self, reward: Tree, terminated: Tree, truncated: Tree, info: Info | None = None) -> None:
        """Take what `env.step` just returned. `truncated` may be None."""
        self._env_steps.add(reward, terminated, truncated, info)
        if len(self._env_steps) == self._shortest_rollout:
            self._network.before_learning()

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
        relay, steps = self._relay, self._env_steps
        self._shortest_rollout = min(self._shortest_rollout or len(steps), len(steps))
        if not relay.wants(Level.ROLLOUT_OBS | Level.HEALTH):
            fields = {**fields, "obs": None}
        rollout, loose = steps.take(fields)
        if minibatch := self._minibatches.take():
            self._check_for_training_on_dummies(int(minibatch.valid.sum()))
        elif self._network.has_stepped and not self._minibatches.was_used and relay.wants(Level.LOSSES):
            warn_user(
                "The optimiser has stepped, but no losses came. Call `minibatch(losses)` after each step."
            )
        self._step += steps.size
        samples = {f"env/{key}": each for key, each in loose.items() if relay.wants(Level.ENV_METRICS)}
        signals = {"rollout": rollout, "minibatch": minibatch, **self._network.take()}
        relay.submit(self._step, reduced, samples, signals)

    def close(self) -> None:
        """Report what is left, close the loggers and remove the hooks. A second call does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        was_closed, self._is_closed = self._is_closed, True
        atexit.unregister(self.close)
        self._open.__exit__(kind, error, traceback)
        if not (was_closed or error or self._shortest_rollout) and (self._env_steps or self._minibatches):
            raise InputError(
                "Nothing was logged, since `update` was never called. Call it after each update."
            )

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
