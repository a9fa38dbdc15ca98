"""Distances between two sets of features."""

import math

import numpy as np
from numpy.typing import ArrayLike

_BLOCK = 1000  # rows; the kernel distance's time then grows with the samples, and not their square


def frechet_distance(real: ArrayLike, fake: ArrayLike) -> float:
    """Return ‖μ₁ - μ₂‖² + tr(Σ₁ + Σ₂ - 2(Σ₁Σ₂)^½) of two feature sets; inf if one is not finite."""
    real, fake = to_matrices(real, fake, min_rows=2)
    if not (np.isfinite(real).all() and np.isfinite(fake).all()):
        return math.inf
    first, second = _covariance_factor(real), _covariance_factor(fake)
    # tr (Σ₁Σ₂)^½ is the nuclear norm of R₁R₂ᵀ, which stays real when a covariance is singular.
    overlap = np.linalg.norm(first @ second.T, "nuc")
    shift = np.sum((real.mean(0) - fake.mean(0)) ** 2)
    return max(float(shift + np.sum(first**2) + np.sum(second**2) - 2 * overlap), 0.0)


def _covariance_factor(rows: np.ndarray) -> np.ndarray:
    """R such that Σ = RᵀR."""
    centred = (rows - rows.mean(0)) / math.sqrt(len(rows) - 1)
    return np.asarray(np.linalg.qr(centred, mode="r"))


def kernel_distance(real: ArrayLike, fake: ArrayLike) -> float:
    """The squared maximum mean discrepancy under the kernel (x·y / d + 1)³.

    Unlike the Fréchet distance it has no bias, so figures from different numbers of samples can be
    compared, and it may be slightly negative. It is infinite if either set is not finite.
    """
    real, fake = to_matrices(real, fake, min_rows=2)
    if not (np.isfinite(real).all() and np.isfinite(fake).all()):
        return math.inf
    blocks = min(math.ceil(max(len(real), len(fake)) / _BLOCK), len(real) // 2, len(fake) // 2)
    # Blocks are strided, so that each block of sorted data is like the whole.
    return float(np.mean([_estimate_mmd(real[n::blocks], fake[n::blocks]) for n in range(blocks)]))


def _estimate_mmd(real: np.ndarray, fake: np.ndarray) -> float:
    from sklearn.metrics.pairwise import polynomial_kernel  # slow to import

    within = (polynomial_kernel(rows)[np.triu_indices(len(rows), 1)] for rows in (real, fake))
    return sum(kernel.mean() for kernel in within) - 2 * polynomial_kernel(real, fake).mean()


def to_matrices(real: ArrayLike, fake: ArrayLike, min_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Both sets as matrices of one width, with at least `min_rows` rows each."""
    sets = [np.atleast_1d(np.asarray(part, np.float64)) for part in (real, fake)]
    if min(map(len, sets)) < min_rows:
        raise ValueError(
            f"Each set needs at least {min_rows} rows. Received {len(sets[0])} and {len(sets[1])}."
        )
    first, second = (part.reshape(len(part), -1) for part in sets)
    if first.shape[1] != second.shape[1]:
        raise ValueError(
            f"Real samples have {first.shape[1]} features but generated ones {second.shape[1]}. "
            "Put both through the same extractor."
        )
    return first, second
