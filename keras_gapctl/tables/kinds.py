"""The kind of a column, which decides how it is modelled or that it is left out."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

MODELLED_KINDS = "category", "code", "number", "date"
OMITTED_KINDS = "identifier", "text", "omit"
MAX_ONE_HOT_CATEGORIES = 100
_FEW_VALUES, _FREE_TEXT_LENGTH, _ACCOUNT_NUMBER_DIGITS = 20, 40, 9
_CODE_WORDS = {"code", "fips", "plz", "postal", "postcode", "zip", "zipcode"}
_IDENTIFIER_WORDS = {"address", "email", "guid", "iban", "id", "mobile", "name", "phone", "ssn"}
_IDENTIFIER_WORDS |= {"comment", "comments", "note", "notes", "surname", "username", "uuid"}


def check_kinds(kinds: Mapping[Any, str], names: Iterable[Any]) -> None:
    names, known = list(names), (*MODELLED_KINDS, *OMITTED_KINDS)
    for name, kind in kinds.items():
        if name not in names:
            raise ValueError(f"The table has no column {name!r}. Its columns are {names}.")
        if kind not in known:
            raise ValueError(f"The kind of {name!r} must be one of {list(known)}, not {kind!r}.")


def infer_kind(cells: pd.Series) -> str:
    counts = cells.value_counts()
    counts = counts[counts > 0]  # a categorical dtype also lists unused categories
    if len(counts) < 2 or pd.api.types.is_bool_dtype(cells):
        return "category"
    if pd.api.types.is_datetime64_any_dtype(cells):
        return "date"
    words = set(re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", str(cells.name)).lower()))
    unique_share = (counts == 1).sum() / counts.sum()
    is_mostly_unique = unique_share > (0.25 if len(counts) > _FEW_VALUES else 0.75)
    is_numeric = pd.api.types.is_numeric_dtype(cells)
    if is_numeric and (counts.index % 1 != 0).any():
        return "number"
    if words & _CODE_WORDS and not (is_mostly_unique and words & _CODE_WORDS == {"code"}):
        return "code"
    if words & _IDENTIFIER_WORDS and (is_mostly_unique or len(counts) > _FEW_VALUES):
        return "identifier"
    if is_numeric:
        return "identifier" if unique_share == 1 and _is_serial_number(counts.index) else "number"
    is_long = counts.index.astype(str).str.len().to_numpy().mean() > _FREE_TEXT_LENGTH
    if is_long and (len(counts) > _FEW_VALUES or is_mostly_unique):
        return "text"
    if is_mostly_unique:
        return "identifier"
    return "category" if len(counts) <= MAX_ONE_HOT_CATEGORIES else "code"


def _is_serial_number(values: pd.Index) -> bool:
    """Whether distinct integers are nearly consecutive, or all as long as an account number."""
    low, high = int(values.min()), int(values.max())
    is_long = len(str(low)) == len(str(high)) >= _ACCOUNT_NUMBER_DIGITS
    return len(values) >= _FEW_VALUES and (high - low < 5 * len(values) or is_long)
