"""The selected jobs, their tuned schedules, and the stored runs."""

import argparse
import math
from functools import cache, lru_cache
from statistics import median
from typing import Any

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

WARMUP_DIVISOR = 20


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
        self.seeds = options.seeds
        self._store = Store(options.out / "runs")
        self._sources = [str(getattr(options, name)) for name in ("mnist", "fashion", "cifar10")]

    def tune_peak(self, name: str) -> float:
        """Double or halve the peak until neither is better on the validation data."""
        job = self.jobs[name]

        @cache
        def cost(power: int) -> float:
            peak = job.start * 2.0**power
            runs = [self.run(name, peak, seed, False) for seed in range(job.tuning_seeds)]
            sign = -1 if self.is_classifier(name) else 1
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
            return build_warmup_cosine(peak, max(job.steps // WARMUP_DIVISOR, 1), job.steps)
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

    def compute_shortfall(self, name: str, results: list[RunResult]) -> float:
        """Points of accuracy lost against the tuned schedule, or the loss' rise in percent."""
        score, reference = self.compute_median_score(name, results), self.get_tuned_score(name)
        if self.is_classifier(name):
            return reference - score
        return 100 * (score - reference) / abs(reference)

    def get_tuned_score(self, name: str) -> float:
        return self.compute_median_score(name, self.run_seeds(name, self.tune_peak(name), False))

    def run_seeds(self, name: str, peak: float | None, controlled: bool) -> list[RunResult]:
        return [self.run(name, peak, seed, controlled) for seed in self.seeds]

    def compute_median_score(self, name: str, results: list[RunResult]) -> float:
        worst = 0.0 if self.is_classifier(name) else math.inf
        return median(one.test if math.isfinite(one.test) else worst for one in results)

    def is_classifier(self, name: str) -> bool:
        return self.jobs[name].loss is jobs.CLASSIFICATION_LOSS

    def format_shortfall(self, name: str, shortfall: float) -> str:
        if not shortfall < 1e4:
            return "over +10,000%"
        return f"{-shortfall:+.1f}" if self.is_classifier(name) else f"{shortfall:+.1f}%"

    def convert_to_points(self, name: str, shortfall: float) -> float:
        """A rise of 5% in the loss counts as one point of accuracy."""
        return shortfall if self.is_classifier(name) else shortfall / 5

    def format_tables(self, header: list[str], rows: dict[str, list[Any]]) -> str:
        groups = {"Tuning": self.tuning, "Held out": self.held_out}
        return "\n\n".join(
            f"{title}\n\n{table(header, [row for name, row in rows.items() if name in group])}"
            for title, group in groups.items()
            if set(rows) & set(group)
        )
