"""Early errors for out-of-range options."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}. Received: {value!r}.")


def check_range(
    name: str, value: object, low: float, high: float = math.inf, ends: str = "()"
) -> None:
    """Refuse a value outside an interval. `ends` is "()", "[)", "(]" or "[]"."""
    number = float(value) if isinstance(value, Real) else math.nan
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        raise ValueError(
            f"`{name}` must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}. "
            f"Received: {value!r}."
        )


def choose(option: str, choice: Any, named: Mapping[str, Any], method: str) -> Any:
    """The object that `choice` names, or `choice` itself if it has `method`."""
    if isinstance(choice, str) and choice in named:
        return named[choice]
    if isinstance(choice, type) or not hasattr(choice, method):
        raise ValueError(f"`{option}` must be one of {list(named)} or an object. Got: {choice!r}.")
    return choice
