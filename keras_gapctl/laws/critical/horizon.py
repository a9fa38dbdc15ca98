"""Conversions between a schedule and the length of its run."""

import math
from collections.abc import Callable, Iterable

from keras_gapctl.laws.arithmetic import clip

_AUTO_PEAK = 1e3  # any rate that is too high will do


def estimate_horizon(samples: Iterable[tuple[int, float]]) -> int:
    """Return twice the first step at which the rate is at most half of its earlier maximum.

    That is the length of a cosine or a linear decay.

    Args:
        samples: Pairs of a step and its scheduled rate, in ascending order. NaN is skipped.

    Returns:
        The estimate in steps, or 0 if the schedule does not decay that far.
    """
    peak = 0.0
    for step, rate in samples:
        if peak and rate <= peak / 2:
            return 2 * step
        peak = max(peak, rate)
    return 0


def build_auto_schedule(
    first_step: int, steps_per_epoch: int | None, epochs: int
) -> Callable[[int], float]:
    """Return a cosine decay over one `fit`, whose peak the default law has to scale down.

    Args:
        first_step: The optimizer's step count at the start of epoch 0.
        steps_per_epoch, epochs: The length of the `fit`.

    Returns:
        A function from the optimizer's step count to the scheduled rate.
    """
    if not steps_per_epoch:
        raise ValueError(
            '`schedule="auto"` needs the length of an epoch. Pass `steps_per_epoch` to `fit`.'
        )
    step_count = steps_per_epoch * epochs

    def compute_rate(step: int) -> float:
        progress = clip((step - first_step) / step_count, 0.0, 1.0)
        return _AUTO_PEAK * (1 + math.cos(math.pi * progress)) / 2

    return compute_rate
