"""Groups a game's steps into measurement intervals, and hands each reading to the listeners."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gapctl.control.runner import PendingSteps
from keras_gapctl.control.session import Monitor, Session, StepResults
from keras_gapctl.laws.saddle.records import ROLES, Reading
from keras_gapctl.measurement.meter import IntervalMeter, PendingMeasurement

_IDLE_INTERVALS = 10  # without an update, after which a side no longer takes part in the game


class GapMonitor(Monitor):
    """Once intervals have grown, results are fetched one synchronization point late.

    The device then has the next steps to work on while the host reads and decides.

    Attributes:
        listeners: Their `on_block_end(reading)` is called in order after each interval, and returns
            True if it has undone the interval. They may also have `on_tick()`, which is called at
            each synchronization point.
    """

    def __init__(self, session: Session, meter: IntervalMeter, listeners: Sequence[Any]) -> None:
        self._session, self.meter, self.listeners = session, meter, list(listeners)
        self._sides = list(map(session.runner.get_side, ROLES))
        self._variables = {net.role: net.variables for net in meter.evaluator.nets}
        self._scalars: list[dict[str, np.ndarray]] = []
        meter.state.step = session.state.step

    def add_controller(self, controller: Any) -> None:
        """Adds a listener before the user's, which then never see weights that are to be undone."""
        self.listeners.insert(sum(isinstance(x, Monitor) for x in self.listeners), controller)

    def get_rates(self) -> list[float]:
        """Returns each side's rate before the user's schedule scales it, as the laws see it."""
        return [max(interceptor.nominal_rate for interceptor in side) for side in self._sides]

    def get_step_limit(self) -> int:
        return self.meter.steps_to_sync

    def on_launch(self, steps: PendingSteps) -> None:
        meter, session = self.meter, self._session
        steps.batches = list(map(meter.convert_batch, steps.batches))
        for batch in steps.batches:
            meter.add_batch(batch)
        if meter.steps_to_sync < meter.probe.every:
            return
        if not meter.steps_to_reading:
            if meter.blocks_on_refresh:
                session.synchronize(steps.end_step - steps.count)
                if steps not in session.pending:  # rolled back
                    return
            is_known = len(meter.state.losses) == meter.state.interval_steps - 1 > 0
            reason = (is_known and self._describe_idle_side(steps.end_step)) or meter.refresh()
            steps.measurement = meter.end_interval(reason)
        is_late = meter.state.interval_multiplier > 1
        session.synchronize(steps.end_step - is_late * meter.probe.every)
        for listener in self.listeners:
            getattr(listener, "on_tick", lambda: None)()

    def on_results(self, results: StepResults) -> bool:
        steps, scalars, meter = results.steps, dict(results.scalars), self.meter
        for role, side in zip(ROLES, self._sides, strict=True):
            scalars[f"{role}_loss"] = np.sum(
                [scalars.pop(x.player.prefix_name("loss")) for x in side], 0
            )
        losses = np.stack([scalars[f"{role}_loss"] for role in ROLES], 1)
        for index, (batch, pair) in enumerate(zip(steps.batches, losses.tolist(), strict=True)):
            meter.add_losses(steps.end_step - steps.count + index, batch, pair)
        self._scalars.append(scalars)
        self._note_updates(results)
        measurement = steps.measurement
        if self._session.recovery and not np.isfinite(losses).all():
            # A broken interval ends at once, before any callback can save its weights.
            self._session.discard_pending()
            measurement = measurement or meter.end_interval("a loss is not finite")
        return bool(measurement and self._end_interval(measurement))

    def get_logs(self) -> dict[str, float]:
        state = self.meter.state
        if state.gap is None:
            # CSVLogger fixes its columns in the first epoch, which may end inside an interval.
            state.gap = math.nan if self.meter.refresh() else self.meter.measure()["gap"]
        discounted = state.discounted_gap if state.interval_count else state.gap
        return {"gap": state.gap, "discounted_gap": discounted} | get_rate_logs(self._session)

    def _note_updates(self, results: StepResults) -> None:
        state = self.meter.state
        for interceptor, record in zip(
            self._session.runner.interceptors, results.updates, strict=True
        ):
            player = interceptor.player
            if not len(rows := np.flatnonzero((record.iterations > 0) & (record.applied_rate > 0))):
                continue
            state.updated_at[player.role] = results.steps.end_step
            # While gradients are accumulated, most steps change no weight.
            if (row := next((n for n in rows[::-1] if record.update[n].any()), None)) is not None:
                update = record.update[row].astype(float) / float(record.applied_rate[row])
                norms = interceptor.sketch.estimate_kernel_norms(
                    update, self._variables[player.role]
                )
                state.update_norms[player.name] = norms

    def _describe_idle_side(self, step: int) -> str:
        for role in ROLES:
            if (updated_at := self.meter.state.updated_at.get(role)) is None:
                return f"the {role} has not been updated yet"
            if step - updated_at > _IDLE_INTERVALS * self.meter.probe.every:
                return f"the {role} has not been updated since step {updated_at}"
        return ""

    def _end_interval(self, measurement: PendingMeasurement) -> bool:
        norms, self.meter.state.update_norms = self.meter.state.update_norms, {}
        by_side = [
            [
                np.multiply(norms[x.player.name], x.nominal_rate)
                for x in side
                if x.player.name in norms
            ]
            or [np.zeros(0)]
            for side in self._sides
        ]
        reading = self.meter.complete_reading(measurement, self.get_rates(), by_side)
        if not reading.invalid_reason:
            reading = reading._replace(invalid_reason=self._describe_idle_side(reading.step))
        self._report(reading)
        is_undone = False
        for listener in self.listeners:
            if listener.on_block_end(reading):
                is_undone = True
                self._session.discard_pending()
        return is_undone

    def _report(self, reading: Reading) -> None:
        columns, self._scalars = self._scalars, []
        scalars = {
            "gap/gap": reading.gap,
            "gap/discounted": reading.discounted_gap,
            "gap/generator_half": reading.generator_half,
            "gap/discriminator_half": reading.gap - reading.generator_half,
            "samples/diversity": reading.diversity,
        }
        for role, side in zip(ROLES, self._sides, strict=True):
            scalars[f"gap/{role}_regret"] = reading.players[role].regret
            scalars[f"rate/{role}"] = max(interceptor.requested_rate for interceptor in side)
        scalars = {tag: value for tag, value in scalars.items() if not math.isnan(value)}
        for name in columns[0]:
            is_loss = name.split("_")[0] in ROLES
            tag = f"loss/{name.removesuffix('_loss')}" if is_loss else f"logs/{name}"
            scalars[tag] = float(np.concatenate([one[name] for one in columns]).mean())
        self._session.report(reading.step, scalars)


def get_rate_logs(session: Session) -> dict[str, float]:
    """Returns the rate at which each side's next update is requested."""
    sides = zip(ROLES, map(session.runner.get_side, ROLES), strict=True)
    return {f"{role}_learning_rate": max(x.requested_rate for x in side) for role, side in sides}
