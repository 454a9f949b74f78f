"""A network with its observation normaliser, as one pytree."""

import math
from typing import Any, NamedTuple, Self

import jax
from flax import nnx, struct

from rollscope.core.errors import InputError
from rollscope.envs.types import Action, Memory, Obs
from rollscope.ppo.distributions import Distribution
from rollscope.ppo.normalizers import Normalizer
from rollscope.reducers.tree import Tree, named_leaves


class Prediction(NamedTuple):
    distribution: Distribution
    value: jax.Array
    memory: Memory
    metrics: dict[str, jax.Array]


class Policy(struct.PyTreeNode):
    """Chooses actions with a trained network.

    Attributes:
        params: The network's `nnx.Param` state.
        constants: Its other state, which training leaves as it is.
    """

    graph: nnx.GraphDef = struct.field(pytree_node=False)
    obs_ranks: tuple[int, ...] = struct.field(pytree_node=False)
    params: nnx.State
    constants: nnx.State
    normalizer: Normalizer | None

    @classmethod
    def of(cls, network: nnx.Module, obs: Obs, normalize: bool) -> Self:
        graph, params, constants = nnx.split(network, nnx.Param, ...)  # type: ignore[misc]
        ranks = tuple(leaf.ndim - 1 for leaf in jax.tree.leaves(obs))
        return cls(graph, ranks, params, constants, Normalizer.of(obs) if normalize else None)

    @property
    def network(self) -> Any:
        """A copy of the network. It expects observations that have been through `normalize`."""
        return nnx.merge(self.graph, self.params, self.constants, copy=True)

    def normalize(self, obs: Obs) -> Obs:
        return self.normalizer(obs) if self.normalizer else obs

    def initial_memory(self, batch_shape: tuple[int, ...] = ()) -> Memory:
        """Give the memory of a recurrent network at an episode's start, or None for any other."""
        network = self.network
        return network.initial_memory(math.prod(batch_shape)) if hasattr(network, "initial_memory") else None

    def act(self, obs: Obs, memory: Memory = None, key: jax.Array | None = None) -> tuple[Action, Memory]:
        """Choose an action for raw observations with any leading axes, and give the next memory.

        Without a key, it is the most likely action.
        """
        first = jax.tree.leaves(obs)[0]
        batch_shape = first.shape[: first.ndim - self.obs_ranks[0]]
        flat = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(batch_shape) :]), obs)
        memory = self.initial_memory(batch_shape) if memory is None else memory
        distribution, _, memory, _ = self.predict(self.normalize(flat), memory)
        action = distribution.mode() if key is None else distribution.sample(seed=key)
        return unflattened(action, batch_shape), memory

    def predict(self, normalized_obs: Obs, memory: Memory) -> Prediction:
        """Call the network on a flat batch, and collect what it sowed."""
        arguments = (normalized_obs,) if memory is None else (normalized_obs, memory)
        outputs, sown = nnx.capture(self.network, nnx.Intermediate)(*arguments)
        fits = isinstance(outputs, tuple) and len(outputs) == len(arguments) + 1
        if not fits or not hasattr(outputs[0], "log_prob"):
            raise InputError(
                "The network must return (distribution, value), or (distribution, value, memory) if it has "
                "`initial_memory`. See rollscope.ppo.distributions."
            )
        batch = len(jax.tree.leaves(normalized_obs)[0])
        if outputs[1].size != batch:
            raise InputError(
                f"The network must give one value for each of {batch} observations, not {outputs[1].shape}."
            )
        variables = named_leaves(sown, is_leaf=lambda node: isinstance(node, nnx.Variable))
        metrics = {name: _unwrapped(variable.get_value()) for name, variable in variables.items()}
        memory = None if memory is None else outputs[2]
        return Prediction(outputs[0], outputs[1].reshape(batch), memory, metrics)


def unflattened(rows: Tree, batch_shape: tuple[int, ...]) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), rows)


def _unwrapped(sown: Tree) -> Tree:
    """Unwrap the tuples to which `sow` appends, where they hold one value."""
    return sown[0] if isinstance(sown, tuple) and len(sown) == 1 else sown
