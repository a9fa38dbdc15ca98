"""One column's distribution, and its conversion to and from the numbers that the nets see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from keras_gapctl.tables.kinds import MAX_ONE_HOT_CATEGORIES

MAX_DECIMALS = 8
_MAX_ONE_HOT_NUMBERS = 20
_DOMINANT_SHARE = 0.2
_QUANTILE_COUNT = 2001
_MIN_MEAN_REPEATS = 10  # values that repeat this often form a fixed set, such as a price list
_EPOCH, _SECONDS_PER_DAY = pd.Timestamp(0).as_unit("s"), 86_400


@dataclass(frozen=True)
class Column:
    """A column as a list of values. A generated cell is an index into that list.

    The first `level_count` values are levels, which the nets generate one-hot: categories, a
    dominant number, and None for a missing cell. The others are sorted, and the nets generate a
    cell's rank among them as a normal score. A fractional index interpolates between two of them.

    Attributes:
        kind: "category", "code", "number" or "date". A date is stored as seconds since 1970.
        dtype: The pandas dtype of decoded cells.
        state_shares: The share of each level, and then of all ranked cells if there are any.
        rank_shares: The cumulative share of ranked cells at each index, from 0 to 1.
        resolution: An interpolated value is rounded to a multiple of this, unless it is 0.
            If it is None, only listed values are generated.
    """

    name: Any
    kind: str
    dtype: Any
    values: list[Any]
    level_count: int
    state_shares: list[float]
    rank_shares: list[float]
    resolution: float | None

    @property
    def is_ordinal(self) -> bool:
        return self.kind in ("number", "date")

    def describe(self) -> str:
        """Return one line on how the column is modelled."""
        present = [value for value in self.values if value is not None]
        if self.is_ordinal and present:
            ends = self._restore_dtype(np.array([min(present), max(present)])).astype(str)
            is_integer = self.kind == "number" and not np.mod(present, 1).any()
            text = f"{'integer' if is_integer else self.kind}, {ends[0]} to {ends[1]}"
        elif {str(value).lower() for value in present} == {"true", "false"}:
            text = "boolean"
        else:
            text = f"{self.kind}, {len(present):,} values"
        if None in self.values[: self.level_count]:
            text += f", {self.state_shares[self.values.index(None)]:.1%} missing"
        return text

    def decode(self, indices: np.ndarray) -> pd.Series:
        """Return the cells for `indices` into `values`."""
        lower = np.floor(indices).astype(int)
        if self.resolution is None:
            return self._restore_dtype(pd.Series(self.values, dtype=object).to_numpy()[lower])
        values = np.array(self.values, float)
        low, high = values[lower], values[np.ceil(indices).astype(int)]
        numbers = low + (indices - lower) * (high - low)
        if self.resolution:
            numbers = np.round(np.round(numbers / self.resolution) * self.resolution, MAX_DECIMALS)
        return self._restore_dtype(np.clip(numbers, low, high))

    def _restore_dtype(self, values: np.ndarray) -> pd.Series:
        cells = pd.Series(values, name=self.name)
        if self.kind == "date":
            cells = pd.to_datetime(cells.astype(float), unit="s")
            zone = getattr(pd.api.types.pandas_dtype(self.dtype), "tz", None)
            cells = cells.dt.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
        return cells.astype(self.dtype)


def decode_rows(columns: Sequence[Column], indices: np.ndarray) -> pd.DataFrame:
    """Turn a sampler's output into a table.

    Args:
        columns: The table's columns.
        indices: An index into each column's `values` for each row, shaped `(rows, columns)`.

    Returns:
        The rows, with the columns' names and dtypes.
    """
    return pd.DataFrame({c.name: c.decode(indices[:, n]) for n, c in enumerate(columns)})


def to_seconds(dates: pd.Series) -> pd.Series:
    """In local time, so that a date stays at midnight."""
    return (dates.dt.tz_localize(None).dt.as_unit("s") - _EPOCH).dt.total_seconds()


def fit_column(
    cells: pd.Series, kind: str, random: np.random.Generator
) -> tuple[Column, np.ndarray, np.ndarray]:
    """Return the column, and each cell's state index and normal score. `cells` has a RangeIndex."""
    from scipy.special import ndtri  # slow to import

    dtype, is_ordinal = cells.dtype, kind in ("number", "date")
    cells = to_seconds(cells) if kind == "date" else cells
    cells = cells if pd.api.types.is_numeric_dtype(cells) else cells.astype(object)
    shares = cells.value_counts() / len(cells)
    if len(shares) > (_MAX_ONE_HOT_NUMBERS if is_ordinal else MAX_ONE_HOT_CATEGORIES):
        shares = shares[shares >= _DOMINANT_SHARE]
    levels = sorted(shares.index.tolist(), key=None if is_ordinal else str)
    states = pd.Index(levels, dtype=object).get_indexer(cells.astype(object))
    if cells.hasnans:
        states[cells.isna()] = len(levels)
        levels.append(None)
    ranked = cells[states < 0]
    states[states < 0] = len(levels)

    # Shuffling breaks ties at random. A level's score is noise, which tells the nets nothing.
    scores, order = random.standard_normal(len(cells)), ranked if is_ordinal else ranked.astype(str)
    ranks = order.sample(frac=1, random_state=random).rank(method="first")
    scores[ranks.index] = ndtri((ranks.to_numpy(float) - 0.5) / len(ranks))

    counts = ranked.value_counts().sort_index(key=None if is_ordinal else lambda i: i.astype(str))
    if is_ordinal and len(counts) * _MIN_MEAN_REPEATS > len(ranked):
        numbers = ranked.to_numpy(float)
        rank_shares = np.linspace(0, 1, min(len(ranked), _QUANTILE_COUNT))
        values = np.quantile(numbers, rank_shares, method="nearest").tolist()
        resolution = _find_resolution(numbers, kind)
    else:
        rank_shares = np.r_[0, counts.to_numpy(int).cumsum() / len(ranked)][: len(counts) * 2]
        values, resolution = counts.index.tolist(), None
    state_shares = (np.bincount(states) / len(states)).tolist()
    distribution = state_shares, rank_shares.tolist(), resolution
    column = Column(cells.name, kind, dtype, levels + values, len(levels), *distribution)
    return column, states, scores


def _find_resolution(numbers: np.ndarray, kind: str) -> float:
    if kind == "date":
        return next(step for step in (_SECONDS_PER_DAY, 60, 1) if not (numbers % step).any())
    for decimals in range(MAX_DECIMALS + 1):
        if np.array_equal(numbers.round(decimals), numbers):
            return 10.0**-decimals
    return 0.0
