"""Time per step of a stock `fit` with a schedule, against the same with the controller."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

import keras_gapctl as gapctl
from keras_gapctl.experiments.critical import data, nets
from keras_gapctl.experiments.critical.jobs import CLASSIFICATION_LOSS, OPTIMIZERS
from keras_gapctl.experiments.markdown import table

_BATCH_SIZE = 128
_WARMUP_STEPS = 100  # the first blocks of a run are short, which is negligible in a long run
NETS: dict[str, tuple[Callable, int]] = {
    "mlp-256": (partial(nets.mlp, widths=(256,), outputs=10), 1),
    "convnet-32": (partial(nets.convnet, filters=32), 3),
}
"""Each net, and by what its number of steps is divided."""

_CASES = [(net, optimizer, 1) for net in NETS for optimizer in ("sgd", "adam")]
_CASES += [("mlp-256", optimizer, 20) for optimizer in ("sgd", "adam")]


class _EpochTimer(keras.callbacks.Callback):
    """Times an epoch from its second execution. Closing a `tf.data` iterator can take a second."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._starts: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._starts.append(time.perf_counter())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self._starts[1]


def run(options: argparse.Namespace) -> str:
    digits = data.load_images(options.mnist, halve=False).train
    rows = [compare(*case, digits, options.steps, options.rounds) for case in _CASES]
    header = ["Backend", "Net", "Optimizer", "Steps per execution", "Stock, ms", "Controlled, ms"]
    return table([*header, "Extra", "Quartiles"], rows)


def compare(
    net: str, optimizer: str, execution: int, digits: data.Pair, steps: int, rounds: int
) -> Iterator[Any]:
    """Interleaved rounds of one epoch each, after one that compiles."""
    build, step_divisor = NETS[net]
    steps = max(steps // step_divisor // execution, 1) * execution
    total = (steps + execution) * rounds + _WARMUP_STEPS + execution
    schedule = keras.optimizers.schedules.CosineDecay(1e-3, total)

    def timer(callbacks: list[Any], *rate: Any) -> Callable[[int], float]:
        keras.utils.set_random_seed(0)
        model = keras.Model(images := keras.Input(digits[0].shape[1:]), build(images))
        options = {"metrics": ["accuracy"], "steps_per_execution": execution}
        model.compile(OPTIMIZERS[optimizer](*rate), CLASSIFICATION_LOSS, **options)

        def milliseconds(count: int) -> float:
            rows = np.resize(np.arange(len(digits[0])), (count + 2 * execution) * _BATCH_SIZE)
            epoch_timer, x, y = _EpochTimer(), *(part[rows] for part in digits)
            epoch = {"steps_per_epoch": count + execution, "callbacks": [*callbacks, epoch_timer]}
            model.fit(x, y, _BATCH_SIZE, verbose=0, **epoch)
            return epoch_timer.seconds * 1e3 / count

        milliseconds(min(_WARMUP_STEPS, steps))
        return milliseconds

    timers = timer([], schedule), timer([gapctl.CriticalRateController(schedule)])
    times = np.array([[one(steps) for one in timers] for _ in range(rounds)])
    low, middle, high = np.percentile(times[:, 1] / times[:, 0] - 1, [25, 50, 75])
    yield from (keras.backend.backend(), net, optimizer, execution)
    yield from (f"{median:.2f}" for median in np.median(times, 0))
    yield from (f"{middle:+.0%}", f"{low:+.0%} to {high:+.0%}")
