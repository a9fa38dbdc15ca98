"""How closely generated rows follow real ones, column by column."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from keras_gapctl.tables.columns import Column, to_seconds

_COMMON_SHARE, _MIN_EXPECTED_COUNT, _LOST_RATIO = 0.01, 10, 0.25
_MAX_DISTANCE, _MAX_PAIR_DISTANCE, _MAX_EXTRA_COPIES = 0.05, 0.15, 0.05
_PAIR_BINS, _MAX_PAIR_ROWS = 5, 20_000


@dataclass(frozen=True)
class Report:
    """The comparison of a generated table with a real one.

    Attributes:
        distances: By column, the Kolmogorov-Smirnov distance of numbers and dates or the total
            variation distance of categories. It is no less than the error in the missing share.
        share_ratios: By `(column, value)`, the generated over the real share of each value that
            fills at least 1% of its column.
        lost_values: The `(column, value)` pairs that have under a quarter of their real share.
        worst_pair, pair_distance: The two columns whose joint distribution is furthest from the
            real one, and that total variation distance, with at most five bins a column.
        copy_share: The share of generated rows that equal a real row.
        duplicate_share: The share of real rows that equal another real row.
        real_count: The number of real rows.
    """

    distances: dict[Any, float]
    share_ratios: dict[tuple[Any, Any], float]
    lost_values: list[tuple[Any, Any]]
    worst_pair: tuple[Any, ...]
    pair_distance: float
    copy_share: float
    duplicate_share: float
    real_count: int

    @property
    def verdict(self) -> str:
        """One line that starts with "Healthy", "Narrow", "Memorized" or "Inaccurate"."""
        worst = max(self.distances, key=self.distances.__getitem__)
        summary = (
            f"The worst column is {worst!r}, at a distance of {self.distances[worst]:.3f}, and "
            f"{self.copy_share:.1%} of the rows are copies of training rows."
        )
        noise = 1 / math.sqrt(self.real_count)
        if self.lost_values:
            (name, value), advice = self.lost_values[0], "Train for more steps."
            return f"Narrow: column {name!r} has lost the value {value!r}. {summary} {advice}"
        if self.copy_share > self.duplicate_share + _MAX_EXTRA_COPIES:
            advice = "Train for fewer steps, or on more rows."
            return f"Memorized: too many rows are copies. {summary} {advice}"
        if self.distances[worst] > _MAX_DISTANCE + noise:
            return f"Inaccurate: a column's distribution is off. {summary} Train for more steps."
        if self.pair_distance > _MAX_PAIR_DISTANCE + 2 * noise:
            first, second = self.worst_pair
            return (
                f"Inaccurate: the joint distribution of {first!r} and {second!r} is off by "
                f"{self.pair_distance:.2f}. {summary} Train for more steps."
            )
        return f"Healthy: no category is lost. {summary}"


def compare_tables(
    real: pd.DataFrame, generated: pd.DataFrame, columns: Sequence[Column]
) -> Report:
    """Compare two tables.

    Args:
        real, generated: Tables that both have `columns`.
        columns: Their kinds decide which distance is used.

    Returns:
        The figures and the verdict.
    """
    distances, ratios, lost, codes, bins = {}, {}, [], [], []
    for column in columns:
        cells = pd.concat([real[column.name], generated[column.name]], ignore_index=True)
        cells = to_seconds(cells) if column.kind == "date" else cells
        indices, values = pd.factorize(cells, sort=column.is_ordinal)
        labels = [None, *values.tolist()]  # index 0 is a missing cell
        real_shares, shares = (
            np.bincount(part + 1, minlength=len(labels)) / len(part)
            for part in np.split(indices, [len(real)])
        )
        distances[column.name] = _compute_distance(real_shares, shares, column.is_ordinal)
        is_common = real_shares >= _COMMON_SHARE
        if column.resolution is not None:  # an interpolated value need not equal a rare real one
            is_common &= real_shares * len(real) >= _MIN_EXPECTED_COUNT
        for index in np.flatnonzero(is_common):
            ratios[column.name, labels[index]] = float(shares[index] / real_shares[index])
        is_checked = is_common if column.is_ordinal else real_shares > 0
        is_checked = is_checked & (real_shares * len(generated) >= _MIN_EXPECTED_COUNT)
        is_lost = is_checked & (shares < _LOST_RATIO * real_shares)
        lost += [(column.name, labels[index]) for index in np.flatnonzero(is_lost)]
        codes.append(indices)
        bins.append(_assign_bins(real_shares, column.is_ordinal)[indices + 1])
    hashes = pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(codes))), index=False)
    real_hashes, generated_hashes = hashes[: len(real)], hashes[len(real) :]
    pair, pair_distance = _find_worst_pair(np.array(bins), len(real))
    return Report(
        distances,
        ratios,
        lost,
        tuple(columns[index].name for index in pair),
        pair_distance,
        float(generated_hashes.isin(real_hashes).mean()),
        float(real_hashes.duplicated(keep=False).mean()),
        len(real),
    )


def _compute_distance(real: np.ndarray, generated: np.ndarray, is_ordinal: bool) -> float:
    """From the share of missing cells and then of each value."""
    if not (is_ordinal and real[1:].any() and generated[1:].any()):
        return float(np.abs(real - generated).sum() / 2)
    first, second = (shares[1:].cumsum() / shares[1:].sum() for shares in (real, generated))
    return float(max(np.abs(first - second).max(), abs(real[0] - generated[0])))


def _assign_bins(shares: np.ndarray, is_ordinal: bool) -> np.ndarray:
    """Quantile bins, or else one bin for each of the most common values and one for the rest."""
    bins = (
        (shares.cumsum() - shares / 2) * _PAIR_BINS if is_ordinal else (-shares).argsort().argsort()
    )
    return np.minimum(bins, _PAIR_BINS - 1).astype(np.int8)


def _find_worst_pair(bins: np.ndarray, real_count: int) -> tuple[tuple[int, ...], float]:
    tables = [
        part[:, :: -(-part.shape[1] // _MAX_PAIR_ROWS)] for part in np.split(bins, [real_count], 1)
    ]

    def compute_distance(pair: tuple[int, ...]) -> float:
        joint = (table[pair[0]] * _PAIR_BINS + table[pair[1]] for table in tables)
        real, generated = (np.bincount(b, minlength=_PAIR_BINS**2) / len(b) for b in joint)
        return float(np.abs(real - generated).sum() / 2)

    pairs = itertools.combinations(range(len(bins)), 2)
    pair = max(pairs, key=compute_distance, default=())
    return pair, compute_distance(pair) if pair else 0.0
