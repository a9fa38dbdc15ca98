"""Notices when the data has moved by more than sampling explains."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from keras_gapctl.utils.arrays import to_array

SAMPLES = 256
"""How many of an interval's last samples are used. One batch is too few to tell classes apart."""

_FEATURES = 61
_MIN_BATCH_SIZE = 8
_THRESHOLD = 5.0  # a false alarm has a chance well under exp(-5) in each interval
_MIN_SHIFT = 0.03  # of the samples' variance: a smaller move is not worth a fresh start


@dataclass
class ShiftState:
    """Sums of features: over the data since the last shift, and over this interval so far."""

    steady_sum: list[float] = field(default_factory=list)
    steady_count: int = 0
    interval_sum: list[float] = field(default_factory=list)
    interval_count: int = 0

    @np.errstate(invalid="ignore")
    def add(self, batch: Any) -> None:
        parts = _flatten_parts(batch)
        total = _compute_features([part.sum(0, np.float32, keepdims=True) for part in parts])[0]
        self.interval_sum = (total + (self.interval_sum or 0)).tolist()
        self.interval_count += len(parts[0])

    @np.errstate(invalid="ignore")
    def end_interval(self, batch: Any) -> bool:
        """Whether the data shifted. `batch`, the last one added, shows how samples vary."""
        total, count = np.array(self.interval_sum), self.interval_count
        self.interval_sum, self.interval_count = [], 0
        rows = _compute_features(_flatten_parts(batch))
        if not count or len(rows) < _MIN_BATCH_SIZE or not np.isfinite([*total, rows.sum()]).all():
            return False
        shifted = self.steady_count > 0 and _is_significant(
            total / count - np.array(self.steady_sum) / self.steady_count,
            rows - rows.mean(0),
            1 / count + 1 / self.steady_count,
        )
        if shifted:
            self.steady_sum, self.steady_count = [], 0
        self.steady_sum = (total + (self.steady_sum or 0)).tolist()
        self.steady_count += count
        return shifted


@np.errstate(all="ignore")
def batches_differ(batch: Any, other: Any) -> bool:
    """The same test between two batches, on their variance as well as their mean."""
    before, now = _flatten_parts(batch), _flatten_parts(other)
    if [part.shape[1] for part in before] != [part.shape[1] for part in now]:
        return True
    for power in (1, 2):
        a, b = (
            _compute_features([part.astype(float) ** power for part in one])
            for one in (before, now)
        )
        change, error_share = b.mean(0) - a.mean(0), 1 / len(a) + 1 / len(b)
        if np.isfinite(change).all() and _is_significant(change, a - a.mean(0), error_share):
            return True
    return False


def _is_significant(change: np.ndarray, centred: np.ndarray, error_share: float) -> bool:
    covariance = centred.T @ centred / max(len(centred) - 1, 1)
    moved, variance = change @ change - 1e-9, np.trace(covariance)
    if moved <= _MIN_SHIFT * variance:
        return False
    # Laurent and Massart's bound on a weighted sum of squared Gaussians.
    variances = np.linalg.eigvalsh(covariance)
    deviation = math.sqrt(_THRESHOLD * (variances @ variances)) + _THRESHOLD * variances.max()
    return bool(moved > error_share * (variance + 2 * deviation))


def _flatten_parts(batch: Any) -> list[np.ndarray]:
    return [to_array(part).reshape(len(part), -1) for part in keras.tree.flatten(batch)]


def _compute_features(parts: list[np.ndarray]) -> np.ndarray:
    """Each sample's numbers, summed into a few. Random signs keep brightness from swamping them."""
    size = sum(part.shape[1] for part in parts)
    padding = np.zeros((len(parts[0]), -size % _FEATURES), np.float32)
    rows = np.concatenate([*parts, padding], 1, dtype=np.float32)
    rows *= _get_signs(rows.shape[1])
    return rows.reshape(len(rows), -1, _FEATURES).sum(1).astype(np.float64)


@lru_cache(maxsize=8)
def _get_signs(size: int) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(size) < 0.5, -1, 1).astype(np.float32)
