"""The trees of arrays that pass between envs and policies. Their leading axes are those of the batch."""

from typing import TypeAlias

from jaxtyping import Array, Float, PyTree, Shaped

Obs: TypeAlias = PyTree[Shaped[Array, "..."]]
Action: TypeAlias = PyTree[Shaped[Array, "..."]]

EnvState: TypeAlias = PyTree[Array]
"""Whatever an env keeps from one step to the next."""

Memory: TypeAlias = PyTree[Float[Array, "row ..."]]
"""A recurrent network's state, with a row for each agent of each env. Any other network's is None."""
