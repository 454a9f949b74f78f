"""What a loop hands over: its rollout, minibatches, parameters and activations."""

from rollscope.core.signals.minibatch import Minibatch
from rollscope.core.signals.rollout import Rollout

__all__ = ["Minibatch", "Rollout"]
