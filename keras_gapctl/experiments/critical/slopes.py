"""Where steeper warmups begin to overshoot, and whether the saddle-node rule predicts it.

The network is the 784-256-10 MLP under SGD. The fold u = 0 is at the *static limit*: the peak at
which even the slowest warmup overshoots. A warmup's *ratio* is its largest slope of u over r_prior.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np
from tqdm import tqdm

import keras_gapctl as gapctl
from keras_gapctl.experiments.critical import data, nets
from keras_gapctl.experiments.critical.harness import Harness
from keras_gapctl.experiments.critical.jobs import CLASSIFICATION_LOSS, Job
from keras_gapctl.experiments.critical.plots import plot_slopes
from keras_gapctl.experiments.markdown import table
from keras_gapctl.experiments.store import Store
from keras_gapctl.laws.critical.health import overshoots
from keras_gapctl.laws.critical.records import StepReading

_CALIBRATION_SEEDS = (0, 1, 2)
_PEAK_FRACTIONS = (0.45, 0.6, 0.75)  # of the static limit; the middle one is calibrated on
_ABOVE_LIMIT = 2.0
_LAWS = {
    "no control": None,
    "plain rule": gapctl.laws.SaddleNodeRule(),
    "default law": gapctl.laws.MeasuredMargin(),
}


def build_cosine_warmup(peak: float, warmup: float) -> Callable[[float], float]:
    return lambda step: peak * (1 - math.cos(math.pi * min((step + 1) / warmup, 1))) / 2


def compute_slope_ratio(peak: float, warmup: float, limit: float) -> float:
    rates = np.array(
        [build_cosine_warmup(peak, warmup)(step) for step in np.linspace(0, warmup, 400) - 1]
    )
    u = np.log(rates[1:] / (2 * limit - rates[1:]))
    prior = list(map(gapctl.laws.SaddleNodeRule().compute_prior_rate, u))
    return float(np.max(np.gradient(u, warmup / 399) / prior))


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._store = options, Store(options.out / "slopes")
        self.longest = options.steps * 3 / 4
        self.warmups = [
            self.longest / 2 ** (k / 3) for k in range(int(3 * math.log2(self.longest)))
        ]

    def find_static_limit(self, seed: int) -> float:
        """By rollouts of the slowest warmup, at peaks a quarter apart."""
        peaks = (0.01 * 1.25**k for k in itertools.count())
        first = next(peak for peak in peaks if self._rollout_overshoots(peak, self.longest, seed))
        return first / math.sqrt(1.25)

    def calibrate_warmup(self, peak: float, seed: int) -> float:
        """By rollouts at 1, 1.25 and 1.5 times the slope, repeated from the steepest safe one."""
        factors = gapctl.Rollouts().factors
        levels = range(int(math.log(self.longest, max(factors))))
        warmups = [self.longest / max(factors) ** k / f for k in levels for f in factors[:-1]]
        return _find_boundary(warmups, lambda warmup: self._rollout_overshoots(peak, warmup, seed))

    def measure_warmup(self, peak: float, seed: int) -> float:
        return _find_boundary(
            self.warmups, lambda w: self.run("no control", peak, w, seed)["overshoot"]
        )

    def run(self, law: str, peak: float, warmup: float, seed: int) -> dict[str, Any]:
        def train() -> dict[str, Any]:
            recorder = _Recorder(_LAWS[law] or gapctl.laws.FollowSchedule())
            control = {"law": recorder, "recover": _LAWS[law] is not None}
            result = self._harness.train(build_cosine_warmup(peak, warmup), seed, control)
            names = "rate", "loss", "update_norm", "projection"
            return {
                "overshoot": overshoots(recorder.readings) or result.rollbacks > 0,
                "test": result.test,
                **{name: [getattr(r, name) for r in recorder.readings] for name in names},
            }

        return self._get_or_run(train, repr(_LAWS[law]), peak, warmup, seed)

    def _rollout_overshoots(self, peak: float, warmup: float, seed: int) -> bool:
        def roll() -> bool:
            harness = self._harness
            harness.reset(seed)
            rates = list(map(build_cosine_warmup(peak, warmup), range(harness.job.steps)))
            batches = list(itertools.islice(harness.generate_batches(seed), harness.job.steps))
            return overshoots(gapctl.Rollouts.run(harness.model, batches, rates))

        return self._get_or_run(roll, "rollout", peak, warmup, seed)

    def _get_or_run(self, compute: Callable[[], Any], *run: Any) -> Any:
        shared = {"dataset": self._options.mnist, "steps": self._options.steps}
        return self._store.get_or_run({"run": run} | shared, compute)

    @cached_property
    def _harness(self) -> Harness:
        digits = partial(data.load_images, self._options.mnist, halve=False)
        net = partial(nets.mlp, widths=(256,), outputs=10)
        return Harness(
            Job(digits, net, CLASSIFICATION_LOSS, "sgd", 128, self._options.steps, start=0.0)
        )


class _Recorder:
    """A law that keeps the readings which pass through another."""

    def __init__(self, law: Any) -> None:
        self._law, self.initial_state, self.decide = law, law.initial_state, law.decide
        self.readings: list[StepReading] = []

    def observe(self, state: Any, reading: StepReading) -> Any:
        self.readings.append(reading)
        return self._law.observe(state, reading)


def run(options: argparse.Namespace) -> str:
    if set(options.seeds) & set(_CALIBRATION_SEEDS):
        raise ValueError(f"Seeds {_CALIBRATION_SEEDS} calibrate the prediction. Score on others.")
    sweep = Sweep(options)
    limit = geometric_mean(map(sweep.find_static_limit, _CALIBRATION_SEEDS))
    peaks = [share * limit for share in _PEAK_FRACTIONS]
    calibrated = geometric_mean(map(partial(sweep.calibrate_warmup, peaks[1]), _CALIBRATION_SEEDS))
    predicted = compute_slope_ratio(peaks[1], calibrated, limit)

    def boundary(peak: float) -> Iterator[str]:
        warmups = [sweep.measure_warmup(peak, seed) for seed in options.seeds]
        ratio = compute_slope_ratio(peak, geometric_mean(warmups), limit)
        yield from (f"{peak:.3g}", ", ".join(f"{warmup:.3g}" for warmup in warmups), f"{ratio:.3g}")
        yield from (f"{ratio / prediction - 1:+.0%}" for prediction in (1, predicted))

    def comparison(peak: float, law: str) -> Iterator[str]:
        jobs = list(itertools.product(sweep.warmups[::3], options.seeds))
        runs = [sweep.run(law, peak, *job) for job in tqdm(jobs, desc=law, disable=None)]
        stable = [fmean(run["rate"]) for run in runs if not run["overshoot"]]
        yield from (f"{peak:.3g}", law, f"{len(runs) - len(stable)}/{len(runs)}")
        yield f"{max(stable):.3g}" if stable else "none"
        yield f"{fmean(run['test'] for run in runs):.1f}"

    compared = list(itertools.product((peaks[2], _ABOVE_LIMIT * limit), _LAWS))
    boundaries = ["Peak", "Boundary warmup, by seed", "Ratio", "Against 1", "Against calibration"]
    comparisons = ["Peak", "Law", "Overshoots", "Highest stable mean rate", "Mean accuracy"]
    report = [
        f"Static limit: {limit:.3g}. Calibrated boundary at the peak {peaks[1]:.3g}: a warmup of "
        f"{calibrated:.3g} steps, a ratio of {predicted:.3g}.",
        table(boundaries, map(boundary, peaks)),
        table(comparisons, itertools.starmap(comparison, compared)),
    ]
    seed, warmups = options.seeds[0], sweep.warmups[::6]
    curves = {law: {w: sweep.run(law, peaks[2], w, seed) for w in warmups} for law in _LAWS}
    plot_slopes(curves, options.out / "critical-slopes.png")
    return "\n\n".join(report)


def _find_boundary(warmups: list[float], fails: Callable[[float], bool]) -> float:
    """Midway from the last tracked warmup to the first that overshoots, or just off the grid."""
    candidates = [warmups[0] ** 2 / warmups[1], *warmups, warmups[-1] ** 2 / warmups[-2]]
    first = next((index for index, warmup in enumerate(warmups) if fails(warmup)), len(warmups))
    return geometric_mean(candidates[first : first + 2])
