"""Divergence detection, and the backoff factor that follows a failure."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from keras_gapctl.laws.arithmetic import discounted_mean
from keras_gapctl.laws.critical.records import StepReading

_DISCOUNT = 0.95
_JUMP_FACTOR = 3.0  # a loss, or the weights' norm, that grows by this factor has jumped
_HIGH_LOSS_COUNT = 5
_MAX_PATH_RATIO = 0.25  # of the weights' norm
_MAX_PREDICTED_DECREASE = 10.0  # times the loss; on a parabola, such a step raises it sixteenfold
_RELEASE = 1.005
_FAILURE_RESET_STEPS = 50
_MIN_BACKOFF = 1e-8


class StepHealth(NamedTuple):
    """Running statistics for divergence detection.

    Attributes:
        reach: The most that the weights' norm can be after the last update.
        high_losses: The latest losses, for as long as each has jumped.
        path: The length of the updates since the last ordinary loss.
        had_long_update: Whether the update before the first high loss was long enough to do damage.
        failures: Those that followed each other closely.
        cut: The backoff factor, which multiplies the law's rate.
    """

    steps: int = 0
    mean_loss: float = 0.0
    reach: float = 0.0
    high_losses: Sequence[float] = ()
    path: float = 0.0
    had_long_update: bool = False
    healthy_steps: int = 0
    failures: int = 0
    cut: float = 1.0


def assess(state: StepHealth, reading: StepReading) -> tuple[StepHealth, str]:
    """Check one step. Returns the new state and the failure message, empty if there is none.

    A hard batch gives one high loss. Shifted data gives high losses that training then lowers.
    Only a damaged net gives high losses that its own long updates have caused.
    """
    loss, weights, update = reading.loss, reading.weight_norm, reading.update_norm
    if not math.isfinite(weights):
        return state, "a weight is not finite"
    if not math.isfinite(loss + update):
        return state, "the loss or its gradient is not finite (the batch may hold NaN or Inf)"
    if weights > _JUMP_FACTOR * state.reach > 0:
        return state, f"blow-up: the weights grew {weights / state.reach:.3g}-fold between steps"
    is_excessive = reading.minimises and reading.gain > _MAX_PREDICTED_DECREASE * abs(loss)
    if (
        is_excessive and update > _MAX_PATH_RATIO * weights
    ):  # it kills units, whatever the loss shows
        return state, "blow-up: a long update went far past its batch's minimum"

    steps, mean_loss, high, path = state.steps + 1, state.mean_loss, [], 0.0
    if state.steps and reading.minimises and _has_jumped(loss, mean_loss):
        high, path = [*state.high_losses, loss], state.path
    is_long = path > _MAX_PATH_RATIO * weights
    had_long_update = state.had_long_update if high[1:] else is_long
    if len(high) == _HIGH_LOSS_COUNT:
        if had_long_update or (is_long and _has_jumped(fmean(high[1:]), high[0])):
            return state, f"blow-up: the loss rose from {mean_loss:.3g} to {max(high):.3g}"
        mean_loss, high, path = loss, [], 0.0
    elif not high[1:]:  # a hard batch is part of the data, but what follows it may not be
        mean_loss = discounted_mean(mean_loss, loss, _DISCOUNT, steps)

    healthy_steps = state.healthy_steps + 1
    failures = state.failures if healthy_steps < _FAILURE_RESET_STEPS else 0
    cut, reach = min(state.cut * _RELEASE, 1.0), weights + update
    streak = high, path + update, had_long_update
    return StepHealth(steps, mean_loss, reach, *streak, healthy_steps, failures, cut), ""


def is_in_doubt(state: StepHealth) -> bool:
    """Whether the weights may be damaged, although no failure is confirmed yet."""
    return len(state.high_losses) > 1 or state.path > _MAX_PATH_RATIO * state.reach


def after_failure(state: StepHealth) -> StepHealth:
    """Start afresh at a lower rate: the n-th failure in a row halves it n times."""
    failures = state.failures + 1
    return StepHealth(failures=failures, cut=max(state.cut * 0.5**failures, _MIN_BACKOFF))


def overshoots(readings: Sequence[StepReading]) -> bool:
    """Whether a run left its branch.

    It has if its loss rose by more than the size it began with, or it ends on the unstable side.
    """
    losses = [reading.loss for reading in readings]
    if not all(map(math.isfinite, [*losses, *(reading.update_norm for reading in readings)])):
        return True
    last = readings[-max(len(readings) // 4, 1) :]
    if fmean(reading.observed.closeness for reading in last) > 1:
        return True
    lowest = itertools.accumulate(losses, min)
    rise = max(loss - low for loss, low in zip(losses, lowest, strict=True))
    return readings[0].minimises and rise > abs(fmean(losses[:2]))


def _has_jumped(loss: float, mean_loss: float) -> bool:
    return loss - mean_loss > (_JUMP_FACTOR - 1) * abs(mean_loss)
