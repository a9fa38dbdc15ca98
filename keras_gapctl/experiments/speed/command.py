"""`gapctl bench speed`: `fit` under control, timed beside the loops that users would write."""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras

from keras_gapctl.experiments import markdown
from keras_gapctl.experiments.programs import PROGRAMS
from keras_gapctl.experiments.speed import measurements, whole_programs
from keras_gapctl.experiments.speed.cases import CASES, CPU_CASES
from keras_gapctl.experiments.speed.expert_loop import STEPS_PER_CALL
from keras_gapctl.experiments.speed.time_to_quality import measure_time_to_quality
from keras_gapctl.experiments.speed.timers import BASELINES
from keras_gapctl.experiments.store import Store
from keras_gapctl.utils.validation import check_count

Rows = Iterator[tuple[Any, ...]]
"""A table: its header, and then each row as it is measured."""


def main(argv: list[str]) -> None:
    options = _parse_arguments(argv)
    store = Store(options.out)

    def measure(function: Callable, *arguments: Any) -> Any:
        settings = {"measurement": function.__name__, "arguments": arguments}
        return store.get_or_run(settings, lambda: run_in_subprocess(function, *arguments))

    rows = _PARTS[options.part](measure, options)
    for line in markdown.format_lines(next(rows), rows):
        print(line, flush=True)


def run_in_subprocess(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gapctl bench speed", description=__doc__)
    add = parser.add_argument
    add("part", nargs="?", default="steps", choices=list(_PARTS))
    add("--cases", nargs="+", choices=list(CASES), help="default: those sized for a CPU")
    add("--baselines", nargs="+", choices=BASELINES, default=BASELINES, help="for steps")
    add("--dtype-policy", choices=["float32", "mixed_bfloat16"], default="float32", help="likewise")
    add("--steps", type=int, default=1000, help="in each timed run; default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--cifar10", default="cifar10", help="for time-to-quality: a .npz or a directory")
    add("--out", type=Path, default=Path("bench/speed"), help="caches finished runs")
    options = parser.parse_args(argv)
    check_count("--rounds", options.rounds)
    if options.steps <= 0 or options.steps % STEPS_PER_CALL:
        parser.error(f"--steps must be a positive multiple of {STEPS_PER_CALL}")
    options.cases = options.cases or (["dcgan"] if options.part == "start" else list(CPU_CASES))
    return options


def _report_throughput(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Case", "Steps/s", *(f"Over {baseline}" for baseline in options.baselines)
    for name in options.cases:
        arguments = options.baselines, options.dtype_policy, options.steps, options.rounds
        seconds = measure(measurements.measure_throughput, name, *arguments)
        speed = options.steps / statistics.median(seconds["controlled"])
        cells = (
            _format_ratios(seconds.get(key), seconds["controlled"]) for key in options.baselines
        )
        yield name, f"{speed:.1f}", *cells


def _report_custom_step(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Program", "Time with the controller / time without"
    for name in ["dcgan"] if keras.backend.backend() == "torch" else PROGRAMS:
        seconds = measure(measurements.measure_custom_step, name, options.steps, options.rounds)
        yield name, _format_ratios(seconds["with"], seconds["without"])


def _report_dashboard(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Case", "Time with `Dashboard` / time without"
    for name in options.cases:
        seconds = measure(measurements.measure_dashboard, name, options.steps, options.rounds)
        yield name, _format_ratios(seconds["with"], seconds["without"])


def _report_memory(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Case", "Controlled, MB", "Usual, MB", "Ratio"
    for name in options.cases:
        controlled, usual = (
            measure(measurements.measure_peak_memory, name, timer_name, options.steps)
            for timer_name in ("controlled", "usual")
        )
        yield name, f"{controlled:.0f}", f"{usual:.0f}", f"{controlled / usual:.2f}"


def _report_time_to_quality(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Seed", "Distance", "Usual, s", "Controlled, s", "Ratio"
    for seed in range(1, options.rounds + 1):
        run = measure(measure_time_to_quality, options.cifar10, seed, 3000)
        cells = ["not reached", "–"]
        if seconds := run["controlled"]:
            cells = [f"{seconds:.1f}", f"{run['usual'] / seconds:.1f}"]
        yield seed, f"{run['distance']:.1f}", f"{run['usual']:.1f}", *cells


def _report_train_command(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Samples", "Steps", "Seconds", "Peak, MB"
    for sample_count, steps in (6000, 500), (60_000, 500), (6000, 5000):
        run = measure(whole_programs.measure_train_command, sample_count, steps)
        yield sample_count, steps, f"{run['seconds']:.1f}", f"{run['megabytes']:.0f}"


def _report_startup(measure: Callable, options: argparse.Namespace) -> Rows:
    yield "Case", "Imports, s", "Usual, s", "Controlled, s", "Ratio"
    for name in options.cases:
        for _ in range(options.rounds):
            usual, controlled = (
                whole_programs.measure_startup(name, timer) for timer in ("usual", "controlled")
            )
            seconds = controlled["imports"], usual["training"], controlled["training"]
            yield name, *(f"{value:.1f}" for value in (*seconds, seconds[2] / seconds[1]))


def _format_ratios(numerators: list[float] | None, denominators: list[float]) -> str:
    if not numerators:
        return "–"
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


_PARTS = {
    "steps": _report_throughput,
    "own-step": _report_custom_step,
    "start": _report_startup,
    "memory": _report_memory,
    "dashboard": _report_dashboard,
    "time-to-quality": _report_time_to_quality,
    "command": _report_train_command,
}
