"""Calibration: short trial runs at steeper slopes, which leave the model as it was."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_gapctl.compat.models import get_global_seed_state
from keras_gapctl.control.keras_runner import get_runner
from keras_gapctl.laws.arithmetic import clip
from keras_gapctl.laws.critical.health import overshoots
from keras_gapctl.laws.critical.records import StepReading
from keras_gapctl.measurement.updates import UpdateMeter
from keras_gapctl.optimizers.interceptor import RateLimit, UpdateRecord
from keras_gapctl.utils.validation import check_count, check_range

_SCALE_RANGE = 16.0


@dataclass(frozen=True)
class Rollouts:
    """Finds out whether a steeper rise of the rate would still be tracked.

    Args:
        every: Steps between calibrations, which take place only while the rate is held back.
        steps: The length of each rollout. It trains on the epoch's latest batches.
        factors: The multiples of the slope to try.
    """

    every: int = 200
    steps: int = 8
    factors: tuple[float, ...] = (1.0, 1.25, 1.5)

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 2)
        check_count("every", self.every, self.steps)
        check_count("len(factors)", len(self.factors))
        for factor in self.factors:
            check_range("factors", factor, 0)

    def tracked(
        self, model: keras.Model, batches: Sequence[Any], rate: float, slope: float
    ) -> dict[float, bool]:
        """Tests a rise of the rate at each of the `factors`, and leaves the model as it was.

        Args:
            model: A compiled model with one optimizer.
            batches: The `(x, y)` of each step.
            rate: The learning rate of the first step.
            slope: Its rise in each step, before the factor.

        Returns:
            For each factor, whether the rise was safe.
        """
        steps = np.arange(len(batches))
        return {
            f: not overshoots(self.run(model, batches, rate + f * slope * steps))
            for f in self.factors
        }

    @staticmethod
    def run(
        model: keras.Model, batches: Sequence[Any], rates: Iterable[float]
    ) -> list[StepReading]:
        """Trains on `batches` at `rates`, and then undoes it all.

        Args:
            model: A compiled model with one optimizer.
            batches: The `(x, y)` of each step.
            rates: The learning rate of each step.

        Returns:
            The reading of each step.
        """
        runner, readings, previous = (
            get_runner(model, batches[0], False),
            [],
            np.zeros((), np.float32),
        )
        (interceptor,) = runner.interceptors
        interceptor.reset()
        meter = UpdateMeter(interceptor)
        with _restore_variables(model), np.errstate(all="ignore"):
            for batch, rate in zip(batches, rates, strict=True):
                interceptor.set_plan(0, [RateLimit(0.0, rate, rate)])
                steps = runner.launch([batch])
                scalars, (rows,) = runner.unpack(steps)
                record = next(map(UpdateRecord, *rows))
                readings.append(
                    meter.create_reading(record, scalars["loss"].item(), previous, record.gradient)
                )
                previous = record.update
        return readings

    def rescale(self, scale: float, tracked: dict[float, bool]) -> float:
        """Multiplies by the steepest factor below the first overshoot; halves if there is none."""
        first_overshoot = min((f for f, safe in tracked.items() if not safe), default=float("inf"))
        factor = max((f for f in tracked if f < first_overshoot), default=0.5)
        return clip(scale * factor, 1 / _SCALE_RANGE, _SCALE_RANGE)


@contextmanager
def _restore_variables(model: keras.Model) -> Iterator[None]:
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    variables.append(get_global_seed_state())
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        model.reset_metrics()  # some may have been built meanwhile
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
