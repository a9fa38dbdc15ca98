"""Two-dimensional Gaussian mixtures, on which a lost mode is plain to see."""

from typing import Any

import numpy as np

from keras_gapctl.streams.stream import Stream


def ring_centres() -> np.ndarray:
    """Return the means of the modes of `ring`, with shape `(8, 2)`."""
    angles = np.arange(8) * np.pi / 4
    return 2 * np.stack([np.cos(angles), np.sin(angles)], axis=1)


def grid_centres() -> np.ndarray:
    """Return the means of the modes of `grid`, with shape `(25, 2)`."""
    return 2.0 * np.indices((5, 5)).reshape(2, -1).T - 4


def ring(spread: float = 0.05, **options: Any) -> Stream:
    """Return a `Stream(**options)` of 8 Gaussians on a circle, with standard deviation `spread`."""
    return _make_mixture_stream(ring_centres(), spread, **options)


def grid(spread: float = 0.05, **options: Any) -> Stream:
    """Return a `Stream(**options)` of 25 Gaussians on a grid, with standard deviation `spread`."""
    return _make_mixture_stream(grid_centres(), spread, **options)


def _make_mixture_stream(centres: np.ndarray, spread: float, **options: Any) -> Stream:
    def draw(random: np.random.Generator, step: int, count: int) -> Any:
        modes = random.integers(len(centres), size=count)
        return random.normal(centres[modes], spread).astype(np.float32), modes

    return Stream(draw, **options)
