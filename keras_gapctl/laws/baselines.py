"""Other ways to set the rates, for comparison. None of them reads the gap."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from keras_gapctl.laws.arithmetic import clip, discounted_mean
from keras_gapctl.laws.saddle.records import Decision, Reading
from keras_gapctl.utils.validation import check_range


class BaselineState(NamedTuple):
    """The rates that the run began with, and the smoothed loss."""

    generator_rate: float = 0.0
    discriminator_rate: float = 0.0
    interval_count: int = 0
    loss: float = 0.0


class _Baseline:
    def initial_state(self) -> BaselineState:
        return BaselineState()

    def _advance(self, state: BaselineState, reading: Reading) -> BaselineState:
        if state.interval_count:
            return state._replace(interval_count=state.interval_count + 1)
        return BaselineState(reading.generator_rate, reading.discriminator_rate, 1)


@dataclass(frozen=True)
class FixedRates(_Baseline):
    """Leave the rates alone."""

    def update(self, state: BaselineState, reading: Reading) -> tuple[BaselineState, Decision]:
        return state, Decision(reading.rates, "hold: fixed")


@dataclass(frozen=True)
class LinearDecay(_Baseline):
    """Bring both rates to zero at the controller's `total_steps`, in a straight line."""

    def update(self, state: BaselineState, reading: Reading) -> tuple[BaselineState, Decision]:
        if reading.steps_left is None:
            raise ValueError("LinearDecay needs `SaddleGapController(total_steps=...)`.")
        state = self._advance(state, reading)
        share = reading.steps_left / (reading.step + reading.steps_left)
        rates = state.generator_rate * share, state.discriminator_rate * share
        return state, Decision(*rates, f"cut: {share:.0%} of the run is left")


@dataclass(frozen=True)
class LossAverage(_Baseline):
    """Cut both rates when the generator's smoothed loss rises, and raise them when it falls.

    Args:
        discount: Of the loss's moving average, per block.
        hysteresis: The relative change of that average which is ignored.
        beta_down, beta_up: The factors of a cut and a raise.
        reach: The rates stay within this factor of where they began.
    """

    discount: float = 0.9
    hysteresis: float = 0.05
    beta_down: float = 0.8
    beta_up: float = 1.2
    reach: float = 10.0

    def __post_init__(self) -> None:
        check_range("discount", self.discount, 0, 1, "[)")
        check_range("reach", self.reach, 1, ends="[]")

    def update(self, state: BaselineState, reading: Reading) -> tuple[BaselineState, Decision]:
        loss = statistics.fmean(reading.generator_losses)
        state, before = self._advance(state, reading), state.loss
        if math.isfinite(loss):
            state = state._replace(
                loss=discounted_mean(before, loss, self.discount, state.interval_count)
            )
        factor, reason = 1.0, "hold: the generator's loss shows no trend"
        if state.interval_count > 1 and abs(state.loss - before) > self.hysteresis * abs(before):
            factor, verb = (
                (self.beta_down, "cut") if state.loss > before else (self.beta_up, "raise")
            )
            reason = f"{verb}: the generator's loss went from {before:.3g} to {state.loss:.3g}"
        share = factor * reading.generator_rate / state.generator_rate
        share = clip(share, 1 / self.reach, self.reach)
        rates = state.generator_rate * share, state.discriminator_rate * share
        return state, Decision(*rates, reason)


@dataclass(frozen=True)
class GapAware(_Baseline):
    """The scheduler of Hazimeh and Ponomareva (arXiv 2302.00089), for games with a non-zero value.

    With L the discriminator's smoothed loss, V its ideal value and x = |L - V| / (0.1 V), the
    discriminator's base rate is multiplied by min(2^x, 2) if L > V, else by max(0.1^x, 0.1).

    Args:
        discount: Of L, per step.
    """

    discount: float = 0.95

    def __post_init__(self) -> None:
        check_range("discount", self.discount, 0, 1, "[)")

    def update(self, state: BaselineState, reading: Reading) -> tuple[BaselineState, Decision]:
        if not reading.value:
            raise ValueError("GapAware needs a game whose `value` is known and not zero.")
        ideal = -reading.value
        loss = state.loss if state.interval_count else ideal
        for sample in filter(math.isfinite, reading.discriminator_losses):
            loss += (1 - self.discount) * (sample - loss)
        state = self._advance(state, reading)._replace(loss=loss)
        excess = min(abs(loss - ideal) / (0.1 * abs(ideal)), 1.0)
        factor = (2.0 if loss > ideal else 0.1) ** excess
        reason = f"scale: the discriminator's loss is {loss:.3g}, and ideally {ideal:.3g}"
        return state, Decision(state.generator_rate, state.discriminator_rate * factor, reason)
