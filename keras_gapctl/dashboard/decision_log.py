"""A readable log of decisions."""

from collections import deque
from typing import NamedTuple

from keras_gapctl.reports import get_category

_LINES = 200


class _Entry(NamedTuple):
    first: int
    last: int
    reason: str


class DecisionLog:
    """The latest decisions, newest first. A run of one kind is one line, with its last reason."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_LINES)

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __str__(self) -> str:
        return "\n".join(
            f"{f'step {first}' if first == last else f'steps {first}-{last}':<20} {reason}"
            for first, last, reason in self._entries
        )

    def add(self, step: int, reason: str, merge: bool = True) -> None:
        first = step
        if (
            merge
            and self._entries
            and get_category(self._entries[0].reason) == get_category(reason)
        ):
            first = self._entries.popleft().first
        self._entries.appendleft(_Entry(first, step, reason))
