"""Summaries over seeds and tasks, and their Markdown."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from keras_gapctl.experiments import markdown

_RESAMPLES = 2000
Sample = Sequence[float]
"""One figure per seed; empty if the runs are not finished."""


def compute_median(sample: Sample) -> float:
    return float(np.median(sample)) if len(sample) else math.nan


def compute_ratio(
    numerators: Sequence[Sample], denominators: Sequence[Sample]
) -> tuple[float, float, float]:
    """The geometric mean over tasks of the ratio of medians, and its 90% bootstrap interval."""
    if not numerators or not all(map(len, (*numerators, *denominators))):
        return math.nan, math.nan, math.nan
    random = np.random.default_rng(0)

    def compute_log_means(samples: Sequence[Sample]) -> np.ndarray:
        """The first is of the samples as they are, and the rest of resampled seeds."""
        draws = [np.vstack([s, random.choice(s, (_RESAMPLES, len(s)))]) for s in samples]
        return np.log([np.median(draw, axis=1) for draw in draws]).mean(0)

    with np.errstate(invalid="ignore"):
        point, *resampled = np.exp(compute_log_means(numerators) - compute_log_means(denominators))
    low, high = np.quantile(resampled, [0.05, 0.95], method="nearest")
    return float(point), float(low), float(high)


def format_number(value: float) -> str:
    return "–" if math.isnan(value) else f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_with_range(sample: Sample) -> str:
    """The median, and the lowest and highest seed."""
    middle = format_number(compute_median(sample))
    return (
        f"{middle} ({format_number(min(sample))}–{format_number(max(sample))})"
        if len(sample) > 1
        else middle
    )


def format_ratio_with_interval(numerators: Sequence[Sample], denominators: Sequence[Sample]) -> str:
    point, low, high = compute_ratio(numerators, denominators)
    return "–" if math.isnan(point) else f"{point:.2f} ({low:.2f}–{high:.2f})"


def format_ratio(numerators: Sequence[Sample], denominators: Sequence[Sample]) -> str:
    point = compute_ratio(numerators, denominators)[0]
    return "–" if math.isnan(point) else f"{point:.2f}"


def format_hyperparameters(numbers: Sequence[float] | None) -> str:
    return ", ".join(f"{value:.2g}" for value in numbers) if numbers else "–"


def format_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return f"### {title}\n\n{markdown.table(header, rows)}\n"


def summarize_ratios(
    numerators: Mapping[str, Sample], denominators: Mapping[str, Sample]
) -> dict[str, str]:
    """Returns the median, the worst and the geometric mean of the tasks' ratios, by row label."""
    ratios = {
        task: compute_ratio([numerators[task]], [denominators[task]])[0] for task in numerators
    }
    worst = max(ratios, key=ratios.__getitem__)
    mean = format_ratio_with_interval(list(numerators.values()), list(denominators.values()))
    cells = {
        "Median task": f"{compute_median(list(ratios.values())):.2f}",
        "Worst task": f"{ratios[worst]:.2f} ({worst})",
        "Geometric mean": mean,
    }
    return dict.fromkeys(cells, "–") if any(map(math.isnan, ratios.values())) else cells
