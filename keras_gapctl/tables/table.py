"""A DataFrame as training data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from keras_gapctl.tables.columns import Column, fit_column
from keras_gapctl.tables.kinds import OMITTED_KINDS, check_kinds, infer_kind

MIN_ROWS, MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 20, 2_000_000, 200, 30_000_000
_BATCH_SIZE, _MIN_STEPS, _MAX_STEPS = 256, 3000, 12_000
_MAX_CODES, _MAX_STATES = 50_000, 2_000
_OBJECT_CONVERTERS = {
    **dict.fromkeys(("date", "datetime"), pd.to_datetime),
    **dict.fromkeys(("integer", "floating", "mixed-integer-float", "decimal"), pd.to_numeric),
}


class TableSizeError(ValueError):
    """A table has too few rows, or too many rows, columns or categories."""


class Table:
    """A table's columns, and its rows as a lazy array of normal scores and one-hot states.

    Args:
        frame: The real rows. Its index is ignored.
        kinds: By column name, a kind that overrides the inferred one. See docs/tables.md.
        conditional: The name of a column that the generator takes as its class.
        seed: Seeds the order of tied values.

    Attributes:
        columns: The modelled columns, in their original order.
        frame: The real rows of those columns.
        omitted: By name, the kind of each column that is left out.
        labels, class_names: Each row's class index and each class's name, if `conditional`.
        batch_size, steps: The defaults for training. Larger tables get more steps.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        kinds: Mapping[Any, str] | None = None,
        conditional: Any = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"`frame` must be a DataFrame. Received: {type(frame).__name__}.")
        self.check_shape(len(frame), frame.columns)
        kinds = dict(kinds or {}) | ({} if conditional is None else {conditional: "category"})
        check_kinds(kinds, frame.columns)
        frame = frame.reset_index(drop=True)
        for name, cells in frame.select_dtypes(object, exclude="str").items():
            if convert := _OBJECT_CONVERTERS.get(pd.api.types.infer_dtype(cells)):
                frame[name] = convert(cells)
        self.kinds = {name: kinds.get(name) or infer_kind(frame[name]) for name in frame.columns}
        self.omitted = {name: kind for name, kind in self.kinds.items() if kind in OMITTED_KINDS}
        self.frame, self.conditional = frame.drop(columns=list(self.omitted)), conditional
        if not set(self.frame.columns) - {conditional}:
            raise ValueError(
                f"No column is left to model, since these are left out: {self.omitted}. Give "
                "one of them another kind."
            )
        for name, cells in self.frame.items():
            _check_cells(cells, self.kinds[name])
        random = np.random.default_rng(seed)
        fitted = [fit_column(cells, self.kinds[name], random) for name, cells in self.frame.items()]
        self.columns: list[Column] = [column for column, _, _ in fitted]
        self._set_labels(fitted)
        self._set_layout([parts for parts in fitted if parts[0].name != conditional])
        self.batch_size, self.steps = _BATCH_SIZE, min(max(len(self), _MIN_STEPS), _MAX_STEPS)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, indices: Any) -> np.ndarray:
        scores, hot = self._scores[indices], self._hot_indices[indices]
        rows = np.zeros((len(scores), self.shape[1]), np.float32)
        rows[:, : scores.shape[1]] = scores
        np.put_along_axis(rows, hot, 1, axis=1)
        return rows

    @staticmethod
    def check_shape(row_count: int, names: pd.Index) -> None:
        """Raise if `row_count` or the column `names` are outside the limits."""
        if len(names) > MAX_COLUMNS:
            raise TableSizeError(
                f"The table has {len(names):,} columns, but the limit is {MAX_COLUMNS}. Drop some."
            )
        limit = get_max_rows(len(names))
        if not MIN_ROWS <= row_count <= limit:
            problem = (
                f"has {row_count}. Add rows" if row_count < MIN_ROWS else "has more. Use a sample"
            )
            raise TableSizeError(
                f"A table of {len(names)} columns must have {MIN_ROWS} to {limit:,} rows, but this "
                f"one {problem}."
            )
        if names.has_duplicates:
            raise ValueError(f"Two columns are named {names[names.duplicated()][0]!r}. Rename one.")

    def describe(self) -> list[str]:
        """Return a line for each column of the source, with how it is modelled."""
        texts = {column.name: column.describe() for column in self.columns}
        width = max(len(str(name)) for name in self.kinds)
        return [
            f"{name!s:{width}}  {texts.get(name) or f'left out ({kind})'}"
            for name, kind in self.kinds.items()
        ]

    def _set_labels(self, fitted: list[tuple[Column, np.ndarray, np.ndarray]]) -> None:
        self.labels: np.ndarray | None = None
        self.class_names: tuple[str, ...] = ()
        if self.conditional is None:
            return
        column, states, _ = next(parts for parts in fitted if parts[0].name == self.conditional)
        if column.rank_shares:
            raise ValueError(
                f"The conditional column {self.conditional!r} must be a category of at most 100 "
                "values. Group its values, or choose another column."
            )
        self.labels = np.asarray(states, np.int32)
        self.class_names = tuple("(missing)" if v is None else str(v) for v in column.values)

    def _set_layout(self, fitted: list[tuple[Column, np.ndarray, np.ndarray]]) -> None:
        """An encoded row holds all scores, and then each one-hot group of several states."""
        self.score_indices: dict[Any, int] = {}
        self.state_slices: dict[Any, slice] = {}
        all_scores: list[np.ndarray] = []
        hot_indices = []
        for column, _, scores in fitted:
            if column.rank_shares:
                self.score_indices[column.name] = len(all_scores)
                all_scores.append(scores)
        width = len(all_scores)
        for column, states, _ in fitted:
            if (count := len(column.state_shares)) > 1:
                self.state_slices[column.name] = slice(width, width + count)
                hot_indices.append(width + states)
                width += count
        if not width:
            raise ValueError("Every modelled column is constant, so there is nothing to learn.")
        if width - len(all_scores) > _MAX_STATES:
            raise TableSizeError(
                f"The columns have {width - len(all_scores):,} categories in total, above the "
                f"limit of {_MAX_STATES:,}. Group rare categories, or leave out some columns."
            )
        self.shape = len(self), width
        self._scores = np.array(all_scores, np.float32).reshape(-1, len(self)).T.copy()
        self._hot_indices = np.array(hot_indices, np.int16).reshape(-1, len(self)).T.copy()


def get_max_rows(column_count: int) -> int:
    return min(MAX_ROWS, MAX_CELLS // max(column_count, 1))


def _check_cells(cells: pd.Series, kind: str) -> None:
    types, name = pd.api.types, cells.name
    is_date, is_numeric = types.is_datetime64_any_dtype(cells), types.is_numeric_dtype(cells)
    if (kind == "number" and not is_numeric) or (kind == "date") != is_date:
        raise ValueError(
            f"Column {name!r} has dtype {cells.dtype}, so its kind cannot be {kind!r}. Convert it "
            "with `pandas.to_numeric`, `pandas.to_datetime` or `astype(str)`."
        )
    if types.is_float_dtype(cells) and (cells.abs() > np.finfo(np.float32).max).any():
        row = cells.abs().idxmax()
        raise ValueError(f"Row {row} of column {name!r} is {cells[row]}. Remove or replace it.")
    if kind in ("category", "code") and (count := cells.nunique()) > _MAX_CODES:
        raise TableSizeError(
            f"Column {name!r} has {count:,} values, above the limit of {_MAX_CODES:,}. Group its "
            'values, or give it the kind "omit".'
        )
