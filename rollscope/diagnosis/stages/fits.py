"""Least squares, and the rounding that a fit must allow for."""

from typing import NamedTuple

import numpy as np

SINGLE_PRECISION = 2.0**-23


class Fit(NamedTuple):
    """A target as a weighted sum of columns.

    Attributes:
        sensitivities: How far each weight could be off, for each unit of noise in the target.
    """

    weights: np.ndarray
    residual: np.ndarray
    sensitivities: np.ndarray

    @property
    def error(self) -> float:
        return float(abs(self.residual).max())


def fit(target: np.ndarray, *columns: np.ndarray | float) -> Fit:
    """Fit by least squares. Where the data leave a weight open, it is near 0 and its sensitivity is huge."""
    design = np.stack([np.broadcast_to(column, target.shape) for column in columns], axis=1)
    sizes = np.linalg.norm(design, axis=0) + 1e-30
    left, singular, right = np.linalg.svd(design / sizes, full_matrices=False)
    inverse = np.where(singular > 1e-9, 1 / np.maximum(singular, 1e-9), 0)
    weights = right.T @ (inverse * (left.T @ target)) / sizes
    sensitivities = np.linalg.norm(right.T / np.maximum(singular, 1e-15), axis=1) / sizes
    return Fit(weights, target - design @ weights, sensitivities)


def precision(*arrays: np.ndarray) -> float:
    """Find the relative rounding of the coarsest array, even if it was cast back from 16 bits."""
    coarsest = SINGLE_PRECISION
    for array in arrays:
        bits = np.bitwise_or.reduce(np.asarray(array, np.float32).ravel().view(np.uint32))
        if not bits & 0x1FFF and bits & 0x3E000:  # round numbers, such as 0.5, show nothing
            coarsest = max(coarsest, 2.0**-10 if bits & 0xFFFF else 2.0**-7)
    return coarsest


def correlation(left: np.ndarray, right: np.ndarray) -> float:
    """Correlate two vectors. It is NaN if either is constant."""
    left, right = left - left.mean(), right - right.mean()
    return float(left @ right / np.sqrt((left @ left) * (right @ right)))


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
