"""The plain rule's sweep, and the claims that were made for it."""

import itertools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import replace

from keras_gapctl import Probe, metrics
from keras_gapctl.experiments.quality import tables
from keras_gapctl.experiments.quality.methods import DEFAULT, FIXED, PLAIN, Method
from keras_gapctl.experiments.quality.runner import Result
from keras_gapctl.experiments.quality.study import Study, get_distances
from keras_gapctl.experiments.quality.tasks import Hyperparameters, Task
from keras_gapctl.laws import PlainRule

_START = Hyperparameters(3e-4, 3e-4, 0.5)
_DISCOUNTS, _PROBE_STEPS = (0.9, 0.99, 0.999), (1, 3, 5)
_BETAS = list(itertools.product((0.5, 0.8), (1.05, 1.2)))


def report_sweep(study: Study, task: Task) -> str:
    def format_cell(discount: float, steps: int, down: float, up: float) -> str:
        law = PlainRule(discount, beta_down=down, beta_up=up)
        runs = study.get_seed_results(
            task, replace(PLAIN, law=law, probe=Probe(steps=steps)), _START, 1
        )
        fractions = [run["readings"]["discriminator_rate"][-1] / _START[1] for run in runs]
        distance = tables.format_with_range(get_distances(runs))
        return f"{distance} (×{tables.compute_median(fractions):.1g})"

    rows = [
        [discount, steps, *(format_cell(discount, steps, *betas) for betas in _BETAS)]
        for discount, steps in itertools.product(_DISCOUNTS, _PROBE_STEPS)
    ]
    header = ["ρ", "K", *(f"β {down}, {up}" for down, up in _BETAS)]
    return tables.format_table(
        "The plain rule's sweep: distance (late rate / starting rate)", header, rows
    )


def report_claims(study: Study, drifting: Task, stationary: Task) -> str:
    """Recovery means reaching the distance that fixed Adam averages on the same task."""
    methods: Mapping[str, Method] = {
        "Fixed Adam": FIXED,
        "Plain rule": PLAIN,
        "Default law": DEFAULT,
    }
    audited = {
        name: study.get_seed_results(drifting, m, _START, audit=True) for name, m in methods.items()
    }
    stationary_runs = {
        name: study.get_seed_results(stationary, method, _START) for name, method in methods.items()
    }

    def get_second_half(run: Result, key: str) -> list:
        return [row[key] for row in run["audit"][len(run["audit"]) // 2 :]]

    def build_mean_getter(key: str) -> Callable[[Result], float]:
        return lambda run: statistics.fmean(get_second_half(run, key))

    threshold = tables.compute_median(
        list(map(build_mean_getter("frechet_distance"), audited["Fixed Adam"]))
    )

    def compute_recovery_steps(run: Result) -> float:
        series = get_second_half(run, "step"), get_second_half(run, "frechet_distance")
        steps = metrics.recovery_steps(*series, run["period"], threshold)
        return statistics.fmean(steps) * run["cost"]

    figures = {
        "Gap from an independent probe": (audited, build_mean_getter("held_out_gap")),
        "Steps to recover after a shift": (audited, compute_recovery_steps),
        "Collapse episodes": (audited, lambda run: run["audit"][-1]["collapse_episodes"]),
        "Loss oscillation": (audited, build_mean_getter("loss_oscillation")),
        "Recall": (audited, build_mean_getter("recall")),
        "Distance under drift": (audited, lambda run: run["distance"]),
        "Distance when stationary": (stationary_runs, lambda run: run["distance"]),
    }
    rows = [
        [label, *(tables.format_with_range(list(map(figure, runs[name]))) for name in methods)]
        for label, (runs, figure) in figures.items()
    ]
    return tables.format_table("The plain rule's claims", ["", *methods], rows)
