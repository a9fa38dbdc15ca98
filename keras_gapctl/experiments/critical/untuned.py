"""Training with no rate given: `schedule="auto"` against the optimizers that need no tuning."""

import argparse
from functools import cache, partial
from statistics import fmean, median

from tqdm import tqdm

from keras_gapctl.experiments.critical.benchmark import LAW, Benchmark
from keras_gapctl.experiments.critical.harness import RunResult
from keras_gapctl.experiments.markdown import table

BASELINES = ("Prodigy", "Schedule-Free", "Mechanic", "Clipping")
_METHODS = ("auto", *BASELINES)
_MAX_POINTS = 20.0  # or one job's loss, orders of magnitude too high, would decide the mean


def run(options: argparse.Namespace) -> str:
    benchmark = Benchmark(options)
    shortfalls = {
        name: [benchmark.compute_shortfall(name, run_method(benchmark, name, m)) for m in _METHODS]
        for name in tqdm(benchmark.jobs, desc="jobs", disable=None)
    }
    rows = {
        name: [name, *map(partial(benchmark.format_shortfall, name), values)]
        for name, values in shortfalls.items()
    }
    summary = []
    for title, group in {"Tuning": benchmark.tuning, "Held out": benchmark.held_out}.items():
        points = [
            [benchmark.convert_to_points(name, value) for value in values]
            for name, values in shortfalls.items()
            if name in group
        ]
        for method, column in zip(_METHODS, zip(*points, strict=True), strict=False):
            summary.append([title, method, *summarize_points(column)])
    header = ["Jobs", "Method", "Mean shortfall", "Median", "Within 1 point"]
    return f"{table(header, summary)}\n\n{benchmark.format_tables(['Job', *_METHODS], rows)}"


def summarize_points(points: tuple[float, ...]) -> list[str]:
    mean = fmean(min(max(value, 0.0), _MAX_POINTS) for value in points)
    within = sum(value <= 1 for value in points)
    return [f"{mean:.2f}", f"{median(points):.2f}", f"{within} of {len(points)}"]


def run_method(benchmark: Benchmark, name: str, method: str) -> list[RunResult]:
    """The results of one method on one job, for each seed."""

    @cache
    def compile_once() -> partial[RunResult]:
        harness = benchmark.harness(name)
        if method == "auto":
            return partial(harness.train, "auto", control={"law": LAW}, optimizer="adam")
        try:
            from keras_gapctl.experiments.critical.baselines import compile_baseline
        except ModuleNotFoundError as error:
            raise ValueError("The baselines need JAX and Optax: `pip install optax`.") from error
        return partial(compile_baseline(harness, method))

    def train(seed: int) -> RunResult:
        return compile_once()(seed)

    key = repr(LAW) if method == "auto" else ""
    return [
        benchmark.get_or_run(partial(train, seed), name, method, seed, key)
        for seed in benchmark.seeds
    ]
