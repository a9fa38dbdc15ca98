"""The channel through which callbacks tell a dashboard what they measured and decided."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

VERDICT = "verdict"
"""The kind of text that sums up a run."""


class Report(NamedTuple):
    step: int
    scalars: Mapping[str, float]
    text: str


Listener = Callable[[Report], None]
_listeners: WeakKeyDictionary[Any, tuple[Callable[[], Any], list[Listener]]] = WeakKeyDictionary()


def get_listeners(model: Any) -> list[Listener]:
    """The functions that receive the reports of `model`'s present fit. Append to subscribe."""
    # An interrupted fit tells no callback that it is over. But each fit has its own History.
    history = vars(model).get("history", model)
    if model not in _listeners or _listeners[model][0]() is not history:
        _listeners[model] = ref(history), []
    return _listeners[model][1]


def report(
    model: Any, step: int, scalars: Mapping[str, float] | None = None, text: str = ""
) -> None:
    """Send scalars (named "group/name") and a line of text to `model`'s dashboards, if any."""
    for listener in get_listeners(model):
        listener(Report(step, scalars or {}, text))


def get_category(reason: str) -> str:
    """What was done: the words of a reason before its colon."""
    return reason.split(":")[0]
