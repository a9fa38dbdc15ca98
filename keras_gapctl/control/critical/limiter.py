"""One optimizer under critical-rate control: request → law → plan, and record → reading → law."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_gapctl.control.state import LimiterState
from keras_gapctl.laws.critical.health import StepHealth
from keras_gapctl.laws.critical.records import RateDecision, RateLaw, Request, StepReading
from keras_gapctl.measurement.updates import UpdateMeter
from keras_gapctl.optimizers.access import get_iteration, reset_slots
from keras_gapctl.optimizers.interceptor import (
    PLAN_CAPACITY,
    RateLimit,
    UpdateInterceptor,
    UpdateRecord,
)
from keras_gapctl.optimizers.schedules import ScheduleCache, get_schedule
from keras_gapctl.optimizers.stability import get_accumulation_steps


class RateLimiter:
    """All that a later interval depends on is in `state`.

    Args:
        states: The model's, to which a new one is added if none fits the optimizer.
        schedule: The controller's, which is scaled by any change that callbacks make to the
            optimizer's rate. Without one, the optimizer's own rate or schedule is followed.
        is_proposed: Whether another controller chooses the rate, which `schedule` then caps.

    Attributes:
        watcher: An observable's `(batch, rate) -> observation`, if there is one.
        observation_period: The updates from one observation to the next.
    """

    def __init__(
        self,
        interceptor: UpdateInterceptor,
        meter: UpdateMeter,
        states: dict[str, LimiterState],
        law: RateLaw,
        schedule: ScheduleCache | None,
        is_proposed: bool,
    ) -> None:
        self.interceptor, self.player, self._meter = interceptor, interceptor.player, meter
        own_schedule = None if is_proposed else get_schedule(self.player.optimizer)
        if schedule and own_schedule:
            raise ValueError(
                "Both the optimizer and CriticalRateController have a schedule. Leave out the "
                "controller's, and it follows the optimizer's."
            )
        self._law, self._is_proposed, self._is_own_schedule = law, is_proposed, bool(own_schedule)
        self._schedule = ScheduleCache(own_schedule) if own_schedule else schedule
        self._accumulation_steps = get_accumulation_steps(self.player.optimizer)
        self.watcher: Callable | None = None
        self.observation_period, self.scheduled_rate = 0, 0.0
        self.decision = RateDecision(0.0, "")
        self.reading: StepReading | None = None
        self._resume(states)
        self._create_request(self.state.iteration, self.state.requested_rate)  # raises early

    def refresh(self) -> None:
        """Drops the plan, and reads what callbacks may have changed since the last record."""
        self.interceptor.read_user_rate()
        self.state.iteration, self.state.plan = get_iteration(self.player.optimizer), []
        self.state.requested_rate = self.interceptor.requested_rate

    def restart_if_corrected(self) -> None:
        """A new fit that asks for much less has corrected a mistake, and is no decay of it."""
        request, _ = self._create_request(self.state.iteration, self.state.requested_rate)
        if request.peak < self.state.limited_from / 2:
            self._restart()

    def plan_limits(self, max_steps: int) -> list[RateLimit]:
        """Returns the next steps' limits as the law sees them now. Planning changes no state."""
        state, law_state, stride = self.state, self.state.law, self.state.iterations_per_step
        max_steps = min(max_steps, max(PLAN_CAPACITY // stride, 1))
        if self.watcher:  # an observation needs the weights, so it ends an interval
            max_steps = min(
                max_steps, max(state.updates_to_observation * self._accumulation_steps, 1)
            )
        limits: list[RateLimit] = []
        for iteration in range(state.iteration, state.iteration + max_steps * stride, stride):
            if self._schedule and not self._schedule.is_defined(iteration):
                break
            request, (factor, offset, bound) = self._create_request(iteration, state.requested_rate)
            advanced, decision = self._law.decide(law_state, request)
            law_state = advanced if self._is_update(iteration) else law_state
            # Never above the scheduled rate, whatever the law says.
            rate = min(decision.rate, request.rate) if decision.rate >= 0 else 0.0
            share = state.health.cut * (rate / request.rate if request.rate else 1.0)
            cap = state.health.cut * max(rate, decision.headroom)
            limits.append(RateLimit(factor * share, offset * share, min(cap, bound * share)))
        # A schedule may end with the run, so it is no error until a batch comes for that step.
        return limits or [RateLimit(0.0, 0.0, 0.0)]

    def upload_plan(self) -> None:
        limits = np.repeat(self.state.plan, self.state.iterations_per_step, 0)
        self.interceptor.set_plan(self.state.iteration, limits)

    def read_step(self, record: UpdateRecord, loss: float) -> StepReading:
        """Accounts for one step that applied the optimizer, whether it was healthy or not."""
        state, rate, gradient = self.state, float(record.applied_rate), record.gradient
        request, _ = self._create_request(state.iteration, float(record.requested_rate))
        self._advanced, decision = self._law.decide(state.law, request)
        self.scheduled_rate, self.decision = request.rate, decision._replace(rate=rate)
        state.clamp_events += rate < request.rate * (1 - 1e-5)
        state.limited_from = request.rate if rate < request.rate / 2 else 0.0
        if self._accumulation_steps > 1 and len(gradient):
            gradient = state.gradient = state.gradient + gradient / self._accumulation_steps
        self._is_update_due = self._is_update(state.iteration)
        self.reading = self._meter.create_reading(record, loss, state.update, gradient)
        self.count_step(record)
        return self.reading

    def count_step(self, record: UpdateRecord) -> None:
        state = self.state
        state.iteration += int(record.iterations)
        state.requested_rate = float(record.requested_rate)
        state.iterations_per_step = max(state.iterations_per_step, int(record.iterations))

    def update_law(self, record: UpdateRecord, batch: Any) -> None:
        """Gives the law the healthy step just read. An interval's last step has its `batch`."""
        state, reading = self.state, self.reading
        if reading is None or not (self._is_update_due or reading.update_norm):
            return
        state.updates_to_observation = max(state.updates_to_observation - 1, 0)
        if self.watcher and not state.updates_to_observation and batch is not None:
            reading = self.reading = reading._replace(sighting=self.watcher(batch, reading.rate))
            state.updates_to_observation = self.observation_period
        state.law, state.gradient = self._law.observe(self._advanced, reading), 0.0
        state.update = record.update if math.isfinite(reading.update_norm) else 0.0

    def get_logs(self) -> dict[str, float]:
        logs = {
            "asked_learning_rate": self.scheduled_rate,
            "applied_learning_rate": self.decision.rate,
            "stability_margin": self.decision.margin,
            "clamp_events": self.state.clamp_events,
            "rollbacks": self.state.rollbacks,
        }
        return {self.player.prefix_name(name): log for name, log in logs.items()}

    def _is_update(self, iteration: int) -> bool:
        period = self._accumulation_steps
        return (iteration + self.state.iterations_per_step) // period > iteration // period

    def _create_request(self, iteration: int, requested: float) -> tuple[Request, RateLimit]:
        """Returns the scheduled rate, and how it follows from the optimizer's `requested` one."""
        base, scale = self.state.base_rate, self.state.slope_scale
        if not 0 <= requested < math.inf:
            raise ValueError(
                f"The optimizer's rate must be finite and not negative. It is {requested}."
            )
        if self._schedule is None:
            return Request(requested, requested, scale), RateLimit()
        rate, peak = self._schedule.get_rate_and_peak(iteration)
        if self._is_own_schedule:
            return Request(rate, peak, scale), RateLimit()
        if self._is_proposed:
            return Request(min(rate, requested), min(peak, requested), scale), RateLimit(cap=rate)
        if not base:
            return Request(rate, peak, scale), RateLimit(0.0, rate)
        return Request(rate * requested / base, peak * requested / base, scale), RateLimit(
            rate / base
        )

    def _resume(self, states: dict[str, LimiterState]) -> None:
        """Continues from a kept or loaded state, unless it belongs to an earlier optimizer."""
        iteration, rate = get_iteration(self.player.optimizer), self.interceptor.user_rate
        state, initial = states.get(self.player.name), self._law.initial_state()
        shapes = (), (self.interceptor.sketch.size,)
        if state is None or iteration < state.iteration or np.shape(state.update) not in shapes:
            state = states[self.player.name] = LimiterState(base_rate=rate, requested_rate=rate)
        self.state, state.iteration = state, iteration
        if state.law_name != type(initial).__name__:
            self._restart()
        state.law = type(initial)(*state.law)
        state.health = StepHealth(*state.health)._replace(reach=0)  # the weights may be others now
        state.update, state.gradient = np.float32(state.update), np.float32(state.gradient)

    def _restart(self) -> None:
        state = self.state
        state.law, state.health = self._law.initial_state(), StepHealth()
        state.law_name, state.plan, state.stable_steps = type(state.law).__name__, [], 0
        if state.iteration:  # the law would attribute momentum from earlier rates to its own
            reset_slots(self.player.optimizer)
