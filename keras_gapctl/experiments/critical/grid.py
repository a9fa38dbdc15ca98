"""Every job on its usual rate, on its tuned schedule and on schedules that peak too high."""

import argparse
import math
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from statistics import median
from typing import Any

from tqdm import tqdm

import keras_gapctl as gapctl
from keras_gapctl.experiments.critical import jobs
from keras_gapctl.experiments.critical.harness import (
    Harness,
    RunResult,
    Schedule,
    build_warmup_cosine,
)
from keras_gapctl.experiments.markdown import table
from keras_gapctl.experiments.store import Store

LAW = gapctl.laws.MeasuredMargin()

_WARMUP_DIVISOR = 20
_PEAK_MULTIPLIERS = (3, 10, 1000)


class Benchmark:
    """Runs jobs, or reads them from the store."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.tuning, self.held_out = (
            jobs.build_tuning_jobs(options),
            jobs.build_held_out_jobs(options),
        )
        every = self.tuning | self.held_out
        groups = {"tuning": self.tuning, "held-out": self.held_out}
        names = [name for given in options.jobs or every for name in groups.get(given, [given])]
        if unknown := set(names) - set(every):
            raise ValueError(f"Unknown jobs {sorted(unknown)}. Choose from {[*groups, *every]}.")
        self.jobs = {n: every[n]._replace(steps=options.steps or every[n].steps) for n in names}
        self.harness = lru_cache(1)(lambda name: Harness(self.jobs[name]))
        self._store = Store(options.out / "runs")
        self._sources = [str(getattr(options, name)) for name in ("mnist", "fashion", "cifar10")]

    def tune_peak(self, name: str) -> float:
        """Double or halve the peak until neither is better on the validation data."""
        job = self.jobs[name]

        @cache
        def cost(power: int) -> float:
            peak = job.start * 2.0**power
            runs = [self.run(name, peak, seed, False) for seed in range(job.tuning_seeds)]
            sign = -1 if job.loss is jobs.CLASSIFICATION_LOSS else 1
            return sum(math.inf if run.failed else sign * run.validation for run in runs)

        best = 0
        while cost(best) == math.inf:
            best -= 1
        while (better := min([best, best - 1, best + 1], key=cost)) != best:
            best = better
        return job.start * 2.0**best

    def build_schedule(self, name: str, peak: float | None) -> Schedule:
        """Without a peak, it is the job's usual constant rate."""
        job = self.jobs[name]
        if peak is not None:
            return build_warmup_cosine(peak, max(job.steps // _WARMUP_DIVISOR, 1), job.steps)
        usual = job.usual or float(jobs.OPTIMIZERS[job.optimizer]().learning_rate.numpy())
        return lambda step: usual

    def run(self, name: str, peak: float | None, seed: int, controlled: bool) -> RunResult:
        control = {"law": LAW} if controlled else None
        return self.get_or_run(
            lambda: self.harness(name).train(self.build_schedule(name, peak), seed, control),
            name,
            peak,
            seed,
            repr(control),
        )

    def get_or_run(self, train: Any, name: str, *run: Any) -> RunResult:
        settings = {"job": name, "steps": self.jobs[name].steps, "data": self._sources, "run": run}
        return RunResult(*self._store.get_or_run(settings, train))

    def compute_shortfall(self, name: str, score: float, reference: float) -> float:
        """Points of accuracy lost, or the rise of the loss in percent."""
        if self.jobs[name].loss is jobs.CLASSIFICATION_LOSS:
            return reference - score
        return 100 * (score - reference) / abs(reference)


def run(options: argparse.Namespace) -> str:
    benchmark = Benchmark(options)
    rows = {
        name: list(_format_row(benchmark, name, options.seeds))
        for name in tqdm(benchmark.jobs, desc="jobs", disable=None)
    }
    header = ["Job", "Tuned peak", "Tuned score", "Kept, usual", "Kept, tuned"]
    header += [
        *(f"{multiplier}x" for multiplier in _PEAK_MULTIPLIERS),
        "10x uncontrolled",
        "Rollbacks",
        "Failed",
    ]
    groups = {"Tuning": benchmark.tuning, "Held out": benchmark.held_out}
    return "\n\n".join(
        f"{title}\n\n{table(header, [row for name, row in rows.items() if name in group])}"
        for title, group in groups.items()
        if set(rows) & set(group)
    )


def _format_row(benchmark: Benchmark, name: str, seeds: list[int]) -> Iterator[Any]:
    tuned, is_classifier = (
        benchmark.tune_peak(name),
        benchmark.jobs[name].loss is jobs.CLASSIFICATION_LOSS,
    )

    def runs(controlled: bool, peak: float | None) -> list[RunResult]:
        return list(map(partial(benchmark.run, name, peak, controlled=controlled), seeds))

    # All the stock runs come first, so that the model is compiled once for each kind.
    uncontrolled = {peak: runs(False, peak) for peak in (None, tuned, 10 * tuned)}
    controlled_runs = {
        peak: runs(True, peak) for peak in (None, tuned, *(e * tuned for e in _PEAK_MULTIPLIERS))
    }
    reference = _compute_median_score(uncontrolled[tuned], is_classifier)

    def format_retained(peak: float | None) -> str:
        pairs = zip(controlled_runs[peak], uncontrolled[peak], strict=True)
        shares = [
            controlled.loss_decrease / baseline.loss_decrease
            for controlled, baseline in pairs
            if baseline.loss_decrease > 0
        ]
        return f"{median(shares):.1%}" if len(shares) > len(seeds) / 2 else "diverges uncontrolled"

    def format_shortfall(results: list[RunResult]) -> str:
        shortfall = benchmark.compute_shortfall(
            name, _compute_median_score(results, is_classifier), reference
        )
        if not shortfall < 1e4:
            return "diverges"
        return f"{-shortfall:+.1f}" if is_classifier else f"{shortfall:+.1f}%"

    yield from (name, f"{tuned:.3g}", f"{reference:.1f}%" if is_classifier else f"{reference:.4g}")
    yield from (
        format_retained(None),
        format_retained(tuned),
        *(format_shortfall(controlled_runs[e * tuned]) for e in _PEAK_MULTIPLIERS),
    )
    yield format_shortfall(uncontrolled[10 * tuned])
    every = [result for results in controlled_runs.values() for result in results]
    yield from (sum(one.rollbacks for one in every), sum(one.failed for one in every))


def _compute_median_score(results: list[RunResult], is_classifier: bool) -> float:
    worst = 0.0 if is_classifier else math.inf
    return median(one.test if math.isfinite(one.test) else worst for one in results)
