"""Sums over samples: of single columns, and of their products, from which the host can fit any line."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rollscope.reducers.kernels import reduce_together, stacked

Term = np.ndarray
"""A linear combination of columns, as its weights. Terms add and scale as the columns would."""

_ROUNDING = 2e-6
"""How far a float32 sum of products may be off, as a share of its size."""


def sums_of(**columns: jax.Array) -> dict[str, jax.Array]:
    """Of arrays of one size, in one kernel."""
    flat = [column.astype(float).ravel() for column in columns.values()]
    return dict(zip(columns, reduce_together(["sum"] * len(flat), flat), strict=True))


class Products(struct.PyTreeNode):
    """The sum of the product of each two columns, among them the constant `one`.

    Rounding is relative to the columns' sizes. So where two arrays nearly cancel, give one and their
    difference as columns, and rebuild the other as a term.
    """

    names: tuple[str, ...] = struct.field(pytree_node=False)
    triangle: jax.Array

    @classmethod
    def of(cls, where: jax.Array, **columns: jax.Array) -> Self:
        return cls.by_group({"": where}, **columns)[""]

    @classmethod
    def by_group(cls, groups: Mapping[str, jax.Array], **columns: jax.Array) -> dict[str, Self]:
        stack = stacked([1.0, *columns.values()])
        kept = jnp.where(stacked(list(groups.values()))[:, None], stack, 0).reshape(
            len(groups), len(stack), -1
        )
        squares = jnp.einsum("gin,gjn->gij", kept, kept, precision="highest")
        upper = np.ravel_multi_index(np.triu_indices(len(stack)), (len(stack),) * 2)
        triangles = squares.reshape(len(groups), -1).at[:, upper].get(mode="promise_in_bounds")
        return {group: cls(("one", *columns), triangles[index]) for index, group in enumerate(groups)}

    # On the host.

    @property
    def count(self) -> float:
        return float(self.triangle[0])

    @cached_property
    def _means(self) -> np.ndarray:
        upper = np.zeros((len(self.names),) * 2)
        upper[np.triu_indices(len(upper))] = self.triangle
        return (upper + np.triu(upper, 1).T) / (self.count or 1)

    def terms(self, *names: str) -> np.ndarray:
        return np.eye(len(self.names))[[self.names.index(name) for name in names]]

    def mean(self, term: Term) -> float:
        return float(term @ self._means[0])

    def rounding(self, term: Term) -> float:
        """The least mean square of this term that can be told from zero."""
        return _ROUNDING * float(abs(term) @ np.sqrt(np.diag(self._means))) ** 2

    def square(self, term: Term) -> float:
        """The mean square, and never less than rounding allows, so that ratios of them can be trusted."""
        return max(float(term @ self._means @ term), self.rounding(term))

    def variance(self, term: Term) -> float:
        return self.square(self.fit(term, *self.terms("one"))[1])

    def fit(self, target: Term, *sources: Term) -> tuple[np.ndarray, Term]:
        """Least squares: the weight of each source, and the residual."""
        sizes = np.sqrt([self.square(source) or 1 for source in sources])
        scaled = np.array(sources) / sizes[:, None]
        weights = np.linalg.lstsq(
            scaled @ self._means @ scaled.T, scaled @ self._means @ target, rcond=_ROUNDING
        )[0]
        return weights / sizes, target - weights @ scaled
