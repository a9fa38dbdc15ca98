"""The losses on held-out data, for `evaluate` and for `fit`'s validation."""

import itertools
from collections import defaultdict
from typing import Any

import keras
import numpy as np

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.control.runner import sort_logs
from keras_gapctl.games.evaluator import create_replica_batch
from keras_gapctl.measurement.meter import IntervalMeter
from keras_gapctl.model.data_adapters import DataAdapter


def evaluate(
    model: keras.Model,
    adapter: DataAdapter,
    callbacks: keras.callbacks.CallbackList,
    steps: int | None,
) -> dict[str, float]:
    """Each loss's mean over the samples. The noise is the same in every call."""
    totals: dict[str, float] = defaultdict(float)
    samples, logs = 0, {}
    model.stop_evaluating = False
    callbacks.on_test_begin()
    batches = itertools.takewhile(lambda batch: batch is not None, adapter.batches(0, 0, False))
    for index, batch in enumerate(itertools.islice(batches, steps)):
        callbacks.on_test_batch_begin(index)
        count = adapter.count_new_rows(index, batch)
        samples += count
        for name, value in _compute_logs(model.meter, batch, index).items():
            totals[name] += value * count
        logs = {name: total / samples for name, total in totals.items()}
        callbacks.on_test_batch_end(index, logs)
        if model.stop_evaluating:
            break
    callbacks.on_test_end(logs)
    return logs


def _compute_logs(meter: IntervalMeter, data: Any, index: int) -> dict[str, float]:
    """The logs of one batch, in inference mode, with the `index`-th fixed noise."""
    evaluator = meter.evaluator

    def compute(data: Any, counter: Tensor) -> dict[str, Tensor]:
        batch = create_replica_batch(data, counter, "test")
        logs = [evaluator.loss(net, batch, {}, False)[1][0] for net in evaluator.nets]
        return logs[1] | logs[0]

    counter = np.array(index, backend.SEED_DTYPE)
    logs = backend.fetch(meter.compiler.call("test", compute, data, counter))
    return {name: float(logs[name]) for name in sort_logs(logs)}
