"""The plain discounted saddle-gap rule."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from keras_gapctl.laws.saddle.records import Decision, Reading
from keras_gapctl.utils.validation import check_count, check_range


class PlainState(NamedTuple):
    discounted_gap: float | None = None
    falling_intervals: int = 0


@dataclass(frozen=True)
class PlainRule:
    """Cut both rates when the discounted gap rises; raise them after it has kept falling.

        R ← ρR + (1 - ρ)·gap, from R = 0
        R > previous·(1 + τ):               rates ← β_down·rates, and reset the slots
        R < previous·(1 - τ) for P blocks:  rates ← min(maximum, β_up·rates)

    It is here for comparison. It tends to drive the rates towards zero; see docs/law.md.

    Args:
        discount: ρ.
        hysteresis: τ.
        beta_down, beta_up: β_down and β_up.
        patience: P.
        max_generator_rate, max_discriminator_rate: The limits on a raise.
        normalise: Whether the gap is divided by |payoff| + ε.
    """

    discount: float = 0.9
    hysteresis: float = 0.05
    beta_down: float = 0.8
    beta_up: float = 1.2
    patience: int = 3
    max_generator_rate: float = math.inf
    max_discriminator_rate: float = math.inf
    normalise: bool = True

    def __post_init__(self) -> None:
        check_range("discount", self.discount, 0, 1, "[)")
        check_range("hysteresis", self.hysteresis, 0, 1, "[)")
        check_range("beta_down", self.beta_down, 0, 1, "(]")
        check_range("beta_up", self.beta_up, 1, ends="[)")
        check_count("patience", self.patience)
        check_range("max_generator_rate", self.max_generator_rate, 0, ends="(]")
        check_range("max_discriminator_rate", self.max_discriminator_rate, 0, ends="(]")

    def initial_state(self) -> PlainState:
        return PlainState()

    def update(self, state: PlainState, reading: Reading) -> tuple[PlainState, Decision]:
        rates = reading.generator_rate, reading.discriminator_rate
        gap = reading.gap / (abs(reading.payoff) + 1e-8) if self.normalise else reading.gap
        if not math.isfinite(gap):
            return state, Decision(*rates, "hold: the gap is not finite")
        previous = state.discounted_gap
        level = self.discount * (previous or 0.0) + (1 - self.discount) * gap
        if previous is None:
            return PlainState(level), Decision(*rates, "hold: first block")

        upper, lower = previous * (1 + self.hysteresis), previous * (1 - self.hysteresis)
        falling = state.falling_intervals + 1 if level < lower else 0
        if level > upper:
            rates = rates[0] * self.beta_down, rates[1] * self.beta_down
            reason = f"cut: the discounted gap rose from {previous:.3g} to {level:.3g}"
        elif falling >= self.patience:
            rates = (
                min(self.max_generator_rate, rates[0] * self.beta_up),
                min(self.max_discriminator_rate, rates[1] * self.beta_up),
            )
            reason = f"raise: the discounted gap has fallen for {falling} blocks"
        else:
            reason = "hold: the discounted gap shows no lasting trend"
        signals = {"gap_level": level, "gap_upper": upper, "gap_lower": lower}
        decision = Decision(*rates, reason, reset_slots=level > upper, signals=signals)
        return PlainState(level, falling), decision
