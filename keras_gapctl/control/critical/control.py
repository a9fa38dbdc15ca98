"""One fit under critical-rate control, in intervals of steps.

An interval's rates are planned before it starts, and its records are read after it ends, so the
device waits for the host once in an interval. Reading them sooner changes nothing in the run.
"""

import logging
import math
from collections import deque
from typing import Any

import numpy as np

from keras_gapctl.backend.protocol import LOOP_CAPACITY
from keras_gapctl.control.critical.limiter import RateLimiter
from keras_gapctl.control.critical.rollouts import Rollouts
from keras_gapctl.control.recovery import NOT_FINITE, Recovery, TrainingFailed
from keras_gapctl.control.runner import PendingSteps
from keras_gapctl.control.session import Monitor, Session, StepResults
from keras_gapctl.laws.critical.health import StepHealth, after_failure, assess, is_in_doubt
from keras_gapctl.optimizers.interceptor import UpdateRecord

_STEPS_PER_PLANNED_STEP = 4  # a run must have been stable for this long to plan one step further
_SNAPSHOT_STEPS = 50
_REPORT_STEPS = 20
_WARNING_STEPS = 100

_Step = list[tuple[RateLimiter, UpdateRecord, float]]
"""Each limiter whose optimizer a step applied, with its record and its loss."""


class CriticalControl(Monitor):
    """`recovery` is None if failures are not undone, or if another controller undoes them."""

    def __init__(
        self,
        session: Session,
        limiters: list[RateLimiter],
        recovery: Recovery | None,
        rollouts: Rollouts | None,
    ) -> None:
        self._session, self.limiters, self.recovery, self._rollouts = (
            session,
            limiters,
            recovery,
            rollouts,
        )
        self._states = [limiter.state for limiter in limiters]
        self._shared = self._states[0]  # it keeps the counts that all have in common
        self._indices = [session.runner.interceptors.index(x.interceptor) for x in limiters]
        self._batches: deque[Any] = deque(maxlen=rollouts.steps if rollouts else 1)
        self.needs_batches = bool(rollouts) or any(limiter.watcher for limiter in limiters)
        self._reasons: dict[str, str] = {}
        self._limited_steps = dict.fromkeys(limiters, 0)
        self._step, self._has_warned, self._is_saved = session.state.step, False, True
        self._planned_steps = min(len(state.plan) for state in self._states)
        for limiter in limiters if self._planned_steps else ():
            limiter.upload_plan()

    def get_step_limit(self) -> int:
        if not self._planned_steps:
            count = min(max(self._shared.stable_steps // _STEPS_PER_PLANNED_STEP, 1), LOOP_CAPACITY)
            if self._rollouts:
                count = min(count, self._rollouts.every - self._step % self._rollouts.every)
            plans = [limiter.plan_limits(count) for limiter in self.limiters]
            self._planned_steps = min(map(len, plans))
            for limiter, plan in zip(self.limiters, plans, strict=True):
                limiter.state.plan = plan[: self._planned_steps]
                limiter.upload_plan()
        return self._planned_steps

    def on_launch(self, steps: PendingSteps) -> None:
        self._planned_steps = max(self._planned_steps - steps.count, 0)
        if not self._planned_steps:
            self._session.synchronize()

    @np.errstate(all="ignore")
    def on_results(self, results: StepResults) -> bool:
        steps, is_undone = results.steps, False
        self._step = steps.end_step - steps.count
        self._batches.extend(steps.batches if self.needs_batches else ())
        losses = [results.scalars[x.player.prefix_name("loss")].tolist() for x in self.limiters]
        records = [list(map(UpdateRecord, *results.updates[index])) for index in self._indices]
        for row in range(steps.count):
            step = [
                (x, r[row], loss[row])
                for x, r, loss in zip(self.limiters, records, losses, strict=True)
            ]
            is_undone |= self._read_step(step)
        if is_undone and self.recovery:
            self.recovery.restore()
        return is_undone or not (self._shared.plan or self._end_interval())

    def on_discard(self) -> None:
        self._planned_steps = self._shared.discarded_steps = 0
        for limiter in self.limiters:
            limiter.refresh()

    def on_epoch_begin(self, epoch: int) -> None:
        """What is left of the last epoch's plan is dropped, as a resumed run has to drop it."""
        self._batches.clear()
        self.on_discard()
        for limiter in () if epoch else self.limiters:
            limiter.restart_if_corrected()

    def on_epoch_end(self) -> None:
        """A snapshot here gives a run that is resumed from here the same rollbacks."""
        self._update_snapshot()

    def get_logs(self) -> dict[str, float]:
        return {name: log for limiter in self.limiters for name, log in limiter.get_logs().items()}

    def _read_step(self, step: _Step) -> bool:
        """Returns whether the step has to be undone."""
        shared, applied = self._shared, [entry for entry in step if entry[1].iterations]
        self._step, self._is_saved = self._step + 1, False
        for state in self._states:
            del state.plan[0]
        if shared.discarded_steps:
            shared.discarded_steps -= 1
            for limiter, record, _ in applied:
                limiter.count_step(record)
            return True
        if failure := self._check_health(step, applied):
            # The device may have run the rest of the interval already, so that is always undone.
            shared.discarded_steps = len(shared.plan)
            self._roll_back(failure)
            return True
        shared.stable_steps += 1
        batch = self._batches[-1] if self._batches and not shared.plan else None
        for limiter, record, _ in applied:
            limiter.update_law(record, batch)
            self._warn_if_limited(limiter)
        self._report()
        return False

    def _check_health(self, step: _Step, applied: _Step) -> str:
        """Returns the failure that calls for a rollback, if any."""
        readings = {limiter: limiter.read_step(record, loss) for limiter, record, loss in applied}
        if not self.recovery:
            return ""
        findings = {x: assess(x.state.health, reading) for x, reading in readings.items()}
        if failure := next((failure for _, failure in findings.values() if failure), ""):
            return failure
        if not all(math.isfinite(loss) for *_, loss in step):
            return "the loss is not finite (the batch may hold NaN or Inf)"
        for limiter, (health, _) in findings.items():
            limiter.state.health = health
        return ""

    def _end_interval(self) -> bool:
        """Returns whether the weights are finite."""
        is_due = self.recovery and self._step - self.recovery.step >= _SNAPSHOT_STEPS
        if is_due and not self._update_snapshot():
            return False
        limiter, rollouts, state = self.limiters[0], self._rollouts, self._shared
        if rollouts and not self._step % rollouts.every and len(self._batches) == rollouts.steps:
            rate, slope = limiter.decision.rate, limiter.decision.slope
            if rate < limiter.scheduled_rate * (1 - 1e-5):
                tracked = rollouts.tracked(self._session.model, self._batches, rate, slope)
                state.slope_scale = rollouts.rescale(state.slope_scale, tracked)
                self._report(
                    f"calibration: the slope limit is {state.slope_scale:.3g} times the law's"
                )
        return True

    def _update_snapshot(self) -> bool:
        """Takes one, unless the run's health is in doubt. Returns whether the weights are finite."""
        if not self.recovery or self._is_saved or any(is_in_doubt(s.health) for s in self._states):
            return True
        if not (is_finite := self.recovery.update_snapshot(self._step)):
            self._roll_back(NOT_FINITE)
        self._is_saved = True
        return is_finite

    def _roll_back(self, failure: str) -> None:
        assert self.recovery
        for state in self._states:
            state.health, state.rollbacks = after_failure(state.health), state.rollbacks + 1
            state.update = state.gradient = state.stable_steps = 0
        try:
            self._report(
                self.recovery.roll_back(failure, self._step - 1, self._shared.health.failures)
            )
        except TrainingFailed:
            self._session.discard_pending()
            for state in self._states:
                state.health = StepHealth()  # the next fit starts without these failures
            raise

    def _report(self, event: str = "") -> None:
        texts = [event] * bool(event)
        for limiter in self.limiters:
            name, reason = limiter.player.name, limiter.decision.reason
            if self._reasons.get(name, "") != reason:
                self._reasons[name] = reason
                texts.append(f"{reason} ({name})" if name else reason)
        if texts or self._step % _REPORT_STEPS == 0:
            self._session.report(
                self._step, {f"critical/{k}": x for k, x in self.get_logs().items()}
            )
        for text in texts:
            self._session.report(self._step, text=text)

    def _warn_if_limited(self, limiter: RateLimiter) -> None:
        steps = self._limited_steps[limiter] + 1 if limiter.state.limited_from else 0
        self._limited_steps[limiter], name = steps, limiter.player.name
        if steps == _WARNING_STEPS and not self._has_warned:
            self._has_warned = True
            logging.getLogger("keras_gapctl").warning(
                f"CriticalRateController has held the learning rate{name and f' of {name}'} back for "
                f"{steps} steps: it applies {limiter.decision.rate:.3g} where "
                f"{limiter.scheduled_rate:.3g} is asked, because a higher rate looks unsafe. Training "
                'goes on. Ask for a lower rate next time, or pass `law="follow"` to apply the asked one.'
            )
