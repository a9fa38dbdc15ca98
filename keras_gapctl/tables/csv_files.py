"""Reading and writing CSV files."""

import csv
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import pandas as pd

from keras_gapctl.tables.cell_parsing import parse_cells
from keras_gapctl.tables.kinds import check_kinds
from keras_gapctl.tables.table import Table, get_max_rows

_FORMULA = r"^(?![+-][\d.]*$)(?=\s*[=+@-]|[\t\r])"
_HEADER_ADVICE = "If lines precede the header, give their count as --skip-rows"


@dataclass(frozen=True)
class CsvFormat:
    """How a file is written. Each field is also an option of `gapctl train`.

    Attributes:
        separator: By default, the header's comma, semicolon, tab or vertical bar.
        encoding: A Python codec, such as "cp1252" or "utf-16".
        decimal, thousands: The marks within numbers.
        date_format: A `strptime` format for dates that are not ISO 8601. By default it is inferred.
        skip_rows: The number of lines before the header.
    """

    separator: str | None = None
    encoding: str = "utf-8"
    decimal: str = "."
    thousands: str | None = None
    date_format: str | None = None
    skip_rows: int = 0


def read_csv(
    path: str | os.PathLike,
    csv_format: CsvFormat | None = None,
    kinds: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Read a file with a header line. Ambiguous content raises `ValueError`.

    Args:
        path: A delimited text file, which may be compressed.
        csv_format: How it is written.
        kinds: By column name, a kind that overrides the inferred one.

    Returns:
        Numbers and dates under their own dtypes, and all other cells as text.
    """
    csv_format, kinds = csv_format or CsvFormat(), kinds or {}
    try:
        frame = _read_text_cells(path, csv_format)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {csv_format.encoding} text. Give its --encoding, such as cp1252 or "
            "utf-16, or save it as CSV UTF-8."
        ) from error
    except pd.errors.EmptyDataError as error:
        raise ValueError(f"{path} has no rows. Check the path and --skip-rows.") from error
    except pd.errors.ParserError as error:
        raise ValueError(
            f"Cannot parse {path}: {str(error).rpartition('error: ')[2].strip()}. "
            f"{_HEADER_ADVICE}. Otherwise correct that line, or give --separator."
        ) from error
    check_kinds(kinds, frame.columns)
    marks = csv_format.decimal, csv_format.thousands, csv_format.date_format
    parsed = {name: parse_cells(cells, kinds.get(name), *marks) for name, cells in frame.items()}
    return pd.DataFrame(parsed).reset_index(drop=True)


def write_csv(frame: pd.DataFrame, file: str | os.PathLike | IO[str], header: bool = True) -> None:
    """Write UTF-8 with commas. Text that a spreadsheet would run gets a leading apostrophe.

    Args:
        frame: The rows.
        file: A path, or a text file opened with `newline=""`.
        header: Whether to write the column names.
    """
    frame = frame.copy(deep=False)
    for name in frame.select_dtypes([object, "str", "string", "category"]):
        frame[name] = _escape_formulas(frame[name])
    frame.to_csv(file, index=False, header=header and list(_escape_formulas(frame.columns)))


def _escape_formulas(cells: Any) -> Any:
    # Python's `re` has the lookaheads that Arrow's engine lacks.
    return cells.astype("string[python]").str.replace(_FORMULA, "'", regex=True)


def _read_text_cells(path: str | os.PathLike, csv_format: CsvFormat) -> pd.DataFrame:
    """The index is each row's number in the file, where a blank line is not counted."""
    options: dict[str, Any] = {"header": None, "dtype": "str", "na_filter": False}
    options["skipinitialspace"] = True
    options |= {"encoding": csv_format.encoding, "skiprows": csv_format.skip_rows}
    line = pd.read_csv(path, sep="\x1f", quoting=csv.QUOTE_NONE, nrows=1, **options).iat[0, 0]
    try:
        options["sep"] = csv_format.separator or csv.Sniffer().sniff(line, ",;\t|").delimiter
    except csv.Error as error:
        raise ValueError(
            f"The first line of {path}, {line[:60]!r}, has no comma, semicolon or tab. "
            f"{_HEADER_ADVICE}. Otherwise give --separator, which may be a comma for one column."
        ) from error
    names = pd.Index(pd.read_csv(path, nrows=1, **options).iloc[0].str.strip().to_list())
    is_named = (names != "") | (pd.RangeIndex(len(names)) == 0)  # pandas saves its index unnamed
    limit = get_max_rows(len(names))
    Table.check_shape(limit, names[is_named])  # the columns, before any row is read
    frame = pd.read_csv(path, nrows=limit + 2, **options).iloc[1:]
    if len(frame) > limit:
        Table.check_shape(len(frame), names)
    frame = frame.apply(lambda cells: cells.str.strip()).set_axis(
        frame.index + 1 + csv_format.skip_rows
    )
    is_filled = frame.fillna("") != ""
    if is_filled.loc[:, ~is_named].any(axis=None):
        raise ValueError(
            f"The header of {path}, {line[:60]!r}, leaves a column of data unnamed. "
            f"{_HEADER_ADVICE}. Otherwise name every column."
        )
    is_kept = is_named & ((names != "") | is_filled.any().to_numpy())
    frame = frame.loc[is_filled.any(axis=1), is_kept].set_axis(names[is_kept], axis=1)
    _check_header(frame, path)
    return frame.fillna("")


def _check_header(frame: pd.DataFrame, path: str | os.PathLike) -> None:
    names = frame.columns
    if list(names) == [str(index) for index in range(len(names))]:  # pandas' default names
        return
    is_data = (frame == names).any() | names.str.fullmatch(r"-?\d*\.\d+")
    if is_data.mean() >= 0.5:
        raise ValueError(
            f"The header of {path}, {list(names[:4])}, looks like data or occurs again further "
            "down. Keep exactly one line of column names, above the data."
        )
