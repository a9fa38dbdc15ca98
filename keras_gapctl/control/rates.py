"""Turns the rate that a law has chosen for each side into the settings of its interceptors."""

from collections.abc import Sequence
from typing import NamedTuple

from keras_gapctl.control.session import Session
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.optimizers.access import get_iteration
from keras_gapctl.optimizers.schedules import find_peak_rate, get_schedule


class RateState(NamedTuple):
    """What is saved of the rates.

    Attributes:
        rates: For each side, the chosen rate of its fastest optimizer, or None for the user's.
        references: For each optimizer, the highest rate that the user has set or scheduled.
        is_waiting: Whether there is no valid measurement, so that the user's momentum holds too.
    """

    rates: tuple[float | None, ...] = (None, None)
    references: tuple[float, ...] = ()
    is_waiting: bool = False


class GameRates:
    """Keeps the ratios between a side's optimizers, and the shape of each one's schedule.

    Attributes:
        has_new_optimizers: Whether a side has yet to make its first update.
    """

    def __init__(self, session: Session, momentum_limit: float | None) -> None:
        self._run_state, self._runner, self._momentum_limit = (
            session.state,
            session.runner,
            momentum_limit,
        )
        optimizers = [player.optimizer for player in self._runner.players]
        self._has_schedule = [get_schedule(optimizer) is not None for optimizer in optimizers]
        self.has_new_optimizers = not all(
            any(get_iteration(x.player.optimizer) for x in self._runner.get_side(role))
            for role in ROLES
        )
        if self.has_new_optimizers or len(self._state.references) != len(optimizers):
            references = tuple(map(find_peak_rate, optimizers))
            self._run_state.set_record(
                "rates", RateState(references=references, is_waiting=self.is_waiting)
            )
        for interceptor in self._runner.interceptors:  # slots may have been loaded just now
            interceptor.read_user_rate()
        self.update()

    @property
    def is_waiting(self) -> bool:
        return self._state.is_waiting

    def release(self) -> None:
        """Returns to the user's rates and momentum."""
        self._run_state.set_record("rates", RateState(references=self._state.references))
        self.update(is_waiting=True)

    def update(
        self, rates: Sequence[float | None] = (None, None), is_waiting: bool | None = None
    ) -> None:
        """Applies the saved state, with these changes. None leaves a value as it is."""
        state, interceptors = self._state, self._runner.interceptors
        references = {
            one: saved if has_schedule else max(saved, one.user_rate)
            for one, saved, has_schedule in zip(
                interceptors,
                state.references or [0.0] * len(interceptors),
                self._has_schedule,
                strict=True,
            )
        }
        chosen = tuple(
            old if new is None else new for old, new in zip(state.rates, rates, strict=True)
        )
        state = RateState(
            chosen,
            tuple(references.values()),
            state.is_waiting if is_waiting is None else is_waiting,
        )
        self._run_state.set_record("rates", state)
        self._runner.momentum_limit = None if state.is_waiting else self._momentum_limit
        for side, rate in zip(map(self._runner.get_side, ROLES), chosen, strict=True):
            highest = max(references[one] for one in side)
            for one in side:
                reference = references[one]
                one.set_rate(
                    rate * (reference / highest) if rate and reference else None, reference
                )

    @property
    def _state(self) -> RateState:
        return self._run_state.get_record("rates", RateState())
