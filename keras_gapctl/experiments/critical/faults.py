"""Seeded faults in controlled runs on the tuned schedule, against the same runs without them."""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

from keras_gapctl.experiments.critical.data import Pair
from keras_gapctl.experiments.critical.grid import LAW, Benchmark
from keras_gapctl.experiments.critical.harness import RunResult
from keras_gapctl.experiments.markdown import table

FAULTS = ("NaN batch", "Inf batch", "rate spike", "exploding layer")
_JOBS = ["linear", "counts", "mlp", "zero-start", "convnet", "transformer", "autoencoder", "vae"]
_FACTOR = 1000.0
_SPIKE_STEPS = 5


class FaultInjector(keras.callbacks.Callback):
    """Causes `fault` at training step `step`. For a bad batch, pass the data to `corrupt`."""

    def __init__(self, fault: str, step: int, layer: int = 0) -> None:
        super().__init__()
        self._fault, self._step, self._layer, self._steps_seen = fault, step, layer, 0

    def corrupt(self, batches: Iterator[Pair]) -> Iterator[Pair]:
        value = {"NaN batch": np.nan, "Inf batch": np.inf}.get(self._fault)
        for step, (x, y) in enumerate(batches):
            yield (np.full_like(x, value) if value and step == self._step else x), y

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        since, self._steps_seen = self._steps_seen - self._step, self._steps_seen + 1
        if self._fault == "rate spike" and since in (0, _SPIKE_STEPS):
            rate = self.model.optimizer.learning_rate
            rate.assign(rate / _FACTOR if since else rate * _FACTOR)
        if self._fault == "exploding layer" and since == 0:
            kernels = [weight for weight in self.model.trainable_weights if weight.ndim > 1]
            kernel = kernels[self._layer % len(kernels)]
            kernel.assign(kernel * _FACTOR)


def run(options: argparse.Namespace) -> str:
    options.jobs = options.jobs or _JOBS
    benchmark = Benchmark(options)
    trials: dict[str, list[tuple[RunResult, float]]] = {fault: [] for fault in FAULTS}
    runs = list(itertools.product(benchmark.jobs, options.seeds, FAULTS))
    for name, seed, fault in tqdm(runs, desc="faults", disable=None):
        result = benchmark.get_or_run(
            partial(_run_trial, benchmark, name, seed, fault), name, seed, fault, repr(LAW)
        )
        clean = benchmark.run(name, benchmark.tune_peak(name), seed, controlled=True)
        trials[fault].append((result, result.loss_decrease / clean.loss_decrease))

    def summary(fault: str, results: list[tuple[RunResult, float]]) -> Iterator[Any]:
        results, shares = zip(*results, strict=True)
        yield from (fault, len(results), sum(not result.failed for result in results))
        yield sum(result.rollbacks > 0 for result in results)
        yield from (f"{np.median(shares):.1%}", f"{min(shares):.1%}")

    header = ["Fault", "Trials", "Finished", "Rolled back", "Kept, median", "Kept, worst"]
    return table(header, itertools.starmap(summary, trials.items()))


def _run_trial(benchmark: Benchmark, name: str, seed: int, fault: str) -> RunResult:
    harness, steps = benchmark.harness(name), benchmark.jobs[name].steps
    random = np.random.default_rng([seed, *f"{name} {fault}".encode()])
    step = int(random.integers(steps // 20, steps * 19 // 20))
    injector = FaultInjector(fault, step, layer=int(random.integers(100)))
    schedule, batches = (
        benchmark.build_schedule(name, benchmark.tune_peak(name)),
        harness.generate_batches(seed),
    )
    return harness.train(schedule, seed, {"law": LAW}, [injector], injector.corrupt(batches))
