"""A column of text cells as numbers, dates or text."""

import math
import re
import warnings

import pandas as pd
from pandas.tseries.api import guess_datetime_format

# These mean "missing" only among numbers or dates. Among text, "NA" may be Namibia.
_MISSING = ["", "-", "--", ".", "?", "#n/a", "n/a", "na", "nan", "nat", "none", "null", r"\n"]
_LEADING_ZERO_OR_LONG = r"[+]?0\d+|[+]?\d{16,}"  # a float would alter these digits
_FORMATTED_NUMBER = (
    "[-+−(]?[$€£¥]? ?-?[0-9]+(?:[.,'’ \xa0\u202f][0-9]{3})*(?:[.,][0-9]+)?[ \xa0]?[$€£¥%)-]?"
)
_DATE = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}|\d{4}-(?:0\d|1[012])"
    r"|\d\d?[-. ]+[A-Za-z]{3,9}[-., ]+\d{2,4}|[A-Za-z]{3,9}\.? \d\d?,? \d{4})(?:[T, ]+\d\d?:.*)?"
)
_MAJORITY, _FORMAT_EXAMPLES = 0.8, 20


def parse_cells(
    cells: pd.Series, kind: str | None, decimal: str, thousands: str | None, date_format: str | None
) -> pd.Series:
    """`cells` is indexed by row number. If `kind` is None, the majority of the cells decide it."""
    text = cells.mask(cells == "")
    present = cells[~cells.str.lower().isin(_MISSING)]
    if kind not in (None, "number", "date") or present.empty:
        return text
    distinct = present.drop_duplicates()
    if kind == "date" or (kind is None and present.str.fullmatch(_DATE).mean() > _MAJORITY):
        return _parse_dates(present, date_format).reindex(cells.index)
    if kind is None and distinct.str.fullmatch(_LEADING_ZERO_OR_LONG).any():
        return text
    plain = distinct.str.replace(thousands, "") if thousands else distinct
    if decimal != ".":  # a point that is left over must not be read as the decimal mark
        plain = plain.str.replace(".", "?").str.replace(decimal, ".")
    parsed = pd.to_numeric(plain, errors="coerce").replace([math.inf, -math.inf], math.nan)
    numbers = present.map(parsed.set_axis(distinct))
    if not numbers.hasnans:
        is_integer = not plain.str.contains(r"[^-+\d]").any() and numbers.abs().max() < 2**63
        return numbers.astype("Int64" if is_integer else float).reindex(cells.index)
    invalid = present[numbers.isna()]
    if invalid.str.fullmatch(_FORMATTED_NUMBER).mean() > _MAJORITY:
        advice = "Give the file's --decimal and --thousands marks, remove any units"
        raise _make_cell_error(invalid, "a plain number", advice)
    if kind == "number" or numbers.notna().mean() > _MAJORITY:
        raise _make_cell_error(invalid, "a number", "Correct or empty the cell")
    return text


def _parse_dates(cells: pd.Series, date_format: str | None) -> pd.Series:
    examples = cells.drop_duplicates()[:_FORMAT_EXAMPLES]  # "May" alone fits both %b and %B
    with warnings.catch_warnings(action="ignore"):  # it warns when `dayfirst` cannot apply
        guesses = {guess_datetime_format(x, first) for x in examples for first in (False, True)}
    inferred = sorted(guess for guess in guesses if guess and not re.match("%Y.%d", guess))
    formats = [date_format] if date_format else inferred
    has_offset = bool(cells.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|UTC|[-+]\d\d:?\d\d)$").any())
    attempts = [
        pd.to_datetime(cells, format=candidate, errors="coerce", utc=has_offset)
        for candidate in ["ISO8601", *formats]
    ]
    complete = [dates for dates in attempts if not dates.hasnans]
    advice = 'Give a --date-format such as "%d/%m/%Y"'
    if not complete:
        best = max(attempts, key=pd.Series.count)
        raise _make_cell_error(cells[best.isna()], "a date in the column's format", advice)
    if complete[0] is not attempts[0] and (differs := complete[0] != complete[-1]).any():
        raise _make_cell_error(cells[differs], "clearly day-first or month-first", advice)
    return complete[0]


def _make_cell_error(invalid: pd.Series, expected: str, advice: str) -> ValueError:
    return ValueError(
        f"Row {invalid.index[0]} of column {invalid.name!r} holds {invalid.iloc[0][:40]!r}, which "
        f'is not {expected}. {advice}, or keep it as text with --column "{invalid.name}=category".'
    )
