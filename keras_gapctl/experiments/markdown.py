"""Markdown tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any


def format_lines(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Yields each line as soon as its row is available."""
    for row in chain([header, ["---"] * len(header)], rows):
        yield f"| {' | '.join(map(str, row))} |"


def table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    return "\n".join(format_lines(header, rows))
