"""Bounds on the rates, around any law."""

import math
from dataclasses import dataclass
from typing import Any

from keras_gapctl.laws.arithmetic import clip
from keras_gapctl.laws.saddle.records import Decision, Law, Reading
from keras_gapctl.utils.validation import check_range


@dataclass(frozen=True)
class Limited:
    """Keeps both rates of `law` finite and within `[min_rate, max_rate]`, for any reading."""

    law: Law
    min_rate: float
    max_rate: float

    def __post_init__(self) -> None:
        check_range("min_rate", self.min_rate, 0)
        check_range("max_rate", self.max_rate, self.min_rate, ends="[)")

    @property
    def opening_rate(self) -> float:
        return getattr(self.law, "opening_rate", math.inf)

    @property
    def momentum(self) -> float | None:
        return getattr(self.law, "momentum", None)

    def initial_state(self) -> Any:
        return self.law.initial_state()

    def update(self, state: Any, reading: Reading) -> tuple[Any, Decision]:
        state, decision = self.law.update(state, reading)
        return state, self.limit(decision)

    def limit(self, decision: Decision) -> Decision:
        rates = {name: self.clamp(rate) for name, rate in decision.rates.items()}
        if rates == decision.rates:
            return decision
        reason = f"{decision.reason}; kept within {self.min_rate:g} and {self.max_rate:g}"
        return decision._replace(rates=rates, reason=reason)

    def clamp(self, rate: float) -> float:
        return self.min_rate if math.isnan(rate) else clip(rate, self.min_rate, self.max_rate)
