"""Measures of a whole run, from its series of losses and scores."""

import itertools
import math
from collections.abc import Sequence

import numpy as np


def loss_oscillation(losses: Sequence[float]) -> float:
    """The standard deviation of a loss about its straight-line trend."""
    if len(losses) < 3 or not np.isfinite(losses).all():
        return math.nan
    steps = np.arange(len(losses))
    residuals = losses - np.polyval(np.polyfit(steps, losses, 1), steps)
    return float(residuals.std(ddof=2))


def collapse_episodes(collapsed: Sequence[float]) -> int:
    """How often a run went from healthy to collapsed. A generator that is still untrained is not
    an episode, unless it never becomes healthy."""
    falls = sum(bool(now and not before) for before, now in itertools.pairwise(collapsed))
    return falls or int(len(collapsed) > 0 and all(collapsed))


def recovery_steps(
    steps: Sequence[int], distances: Sequence[float], period: int, threshold: float
) -> list[int]:
    """For each shift, the steps until the distance is down to `threshold`; `period` if never.

    The data shifts after every `period` steps. A last phase that is cut short counts only if the
    run recovered in it.
    """
    recoveries = []
    scores = zip(steps, distances, strict=True)
    for phase, group in itertools.groupby(scores, lambda score: (score[0] - 1) // period):
        start = phase * period
        reached = [step - start for step, distance in group if distance <= threshold]
        if phase > 0 and (reached or steps[-1] >= start + period):
            recoveries.append(reached[0] if reached else period)
    return recoveries
