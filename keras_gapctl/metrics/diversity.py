"""Whether samples cover the data, and stay on it."""

import numpy as np
from numpy.typing import ArrayLike

from keras_gapctl.metrics.distances import to_matrices
from keras_gapctl.utils.validation import check_count


def class_entropy(labels: ArrayLike) -> float:
    """The entropy of the labels' frequencies in nats: log n when n classes are equally common."""
    counts = np.unique(np.asarray(labels), return_counts=True)[1]
    shares = counts / counts.sum()
    return float(shares @ np.log(1 / shares))


def precision_recall(real: ArrayLike, fake: ArrayLike, neighbours: int = 3) -> tuple[float, float]:
    """The share of generated samples near real ones, and of real ones near generated ones.

    Args:
        real, fake: Feature matrices.
        neighbours: "Near" a point means no farther than this neighbour of it in its own set.

    Returns:
        `(precision, recall)`.
    """
    check_count("neighbours", neighbours)
    real, fake = to_matrices(real, fake, min_rows=neighbours + 1)
    between = _squared_distances(real, fake)

    def compute_coverage(rows: np.ndarray, to_others: np.ndarray) -> float:
        radii = np.partition(_squared_distances(rows, rows), neighbours)[:, neighbours]
        return float((to_others <= radii[:, None]).any(0).mean())

    return compute_coverage(real, between), compute_coverage(fake, between.T)


def covered_modes(samples: ArrayLike, centres: ArrayLike, radius: float = 0.15) -> int:
    """How many centres have a sample within `radius`: by default 3σ of the ring and the grid."""
    centres, samples = to_matrices(centres, samples, min_rows=1)
    return int((_squared_distances(centres, samples) <= radius**2).any(1).sum())


def _squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist  # slow to import

    return cdist(first, second, "sqeuclidean")
