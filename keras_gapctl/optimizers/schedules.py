"""Evaluating a learning-rate schedule on the host, ahead of the steps that need it."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
from keras import ops
from keras.optimizers import Optimizer
from keras.optimizers.schedules import LearningRateSchedule
from numpy.lib.stride_tricks import sliding_window_view

from keras_gapctl import backend
from keras_gapctl.compat.optimizers import get_rate_source
from keras_gapctl.optimizers.access import get_rate, get_rate_owner
from keras_gapctl.utils.arrays import to_array

_PAGE_SIZE = 512
_CACHED_PAGES = 8  # players may be at different steps
_PEAK_STEPS = 20  # a rate that is held for fewer steps is a spike
_RUN_SAMPLES = np.geomspace(1, 1e7, _PAGE_SIZE).astype(np.int32) - 1


def get_schedule(optimizer: Optimizer) -> LearningRateSchedule | None:
    source = get_rate_source(get_rate_owner(optimizer))
    return source if isinstance(source, LearningRateSchedule) else None


def find_peak_rate(optimizer: Optimizer) -> float:
    """Returns its rate, or its schedule's highest among `sample_run`'s."""
    if not (schedule := get_schedule(optimizer)):
        return get_rate(optimizer)
    rates = (rate for _, rate in ScheduleCache(schedule).sample_run())
    return max([get_rate(optimizer), *filter(math.isfinite, rates)])


class ScheduleCache:
    """Pages of a schedule's values. One eager call of a Keras schedule takes as long as a step."""

    def __init__(self, schedule: Callable[[Any], Any]) -> None:
        self._schedule = schedule
        self._compiled: Callable | None = None
        if isinstance(schedule, LearningRateSchedule):
            self._compiled = backend.compile_function(
                partial(ops.map, schedule), [], backend.STATELESS, writes=False
            )
        self._get_page = lru_cache(_CACHED_PAGES)(self._compute_page)
        self._get_peak = lru_cache(_CACHED_PAGES)(self._compute_peak)

    def is_defined(self, step: int) -> bool:
        return 0 <= self._get_page(step // _PAGE_SIZE)[step % _PAGE_SIZE] < math.inf

    def get_rate_and_peak(self, step: int) -> tuple[float, float]:
        """Returns the rate at `step`, and the peak over its page and the next."""
        if not self.is_defined(step):
            raise ValueError(
                f"The schedule gives the rate {float(self._schedule(step))} at step {step}. "
                "It must be finite and not negative."
            )
        page, offset = divmod(step, _PAGE_SIZE)
        return (rate := self._get_page(page)[offset]), max(rate, self._get_peak(page))

    def sample_run(self) -> list[tuple[int, float]]:
        """Returns 512 `(step, rate)` pairs that span the first ten million steps."""
        return list(zip(_RUN_SAMPLES.tolist(), self._evaluate(_RUN_SAMPLES), strict=True))

    def _evaluate(self, steps: np.ndarray) -> list[float]:
        """Returns NaN where the schedule raises, since it need not be defined past the run."""
        steps = steps.astype(np.int32)
        if self._compiled:
            try:
                return to_array(self._compiled(steps)).reshape(len(steps)).tolist()
            except Exception:  # a user's schedule may branch in Python
                self._compiled = None
        rates = [math.nan] * len(steps)
        for index, step in enumerate(steps.tolist()):
            with suppress(Exception):
                rates[index] = float(self._schedule(step))
        return rates

    def _compute_page(self, page: int) -> list[float]:
        return self._evaluate(np.arange(page * _PAGE_SIZE, (page + 1) * _PAGE_SIZE))

    def _compute_peak(self, page: int) -> float:
        rates = np.nan_to_num(self._get_page(page) + self._get_page(page + 1), posinf=0.0)
        return float(sliding_window_view(rates, _PEAK_STEPS).min(1).max())
