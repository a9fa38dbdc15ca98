"""One job's compiled model, trained afresh many times."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_gapctl as gapctl
from keras_gapctl.control.memory import state_of
from keras_gapctl.experiments.critical.data import Pair
from keras_gapctl.experiments.critical.jobs import CLASSIFICATION_LOSS, OPTIMIZERS, Job

Schedule = Callable[[int], float]

EPOCHS = 4
_STEPS_PER_EXECUTION = 20


class RunResult(NamedTuple):
    """How a run ended.

    Attributes:
        loss_decrease: On a sample of the training data, from the first weights to the last.
        validation, test: Accuracy in percent for a classifier, and otherwise the loss.
        failed: Whether `fit` raised `TrainingFailed`, or the loss ended as NaN or Inf.
    """

    loss_decrease: float
    validation: float
    test: float
    rollbacks: int
    failed: bool


class Harness:
    def __init__(self, job: Job) -> None:
        self.job, self.data = job, job.data()
        self.model = self.build(0)
        self._initial = cache(lambda seed: [v.numpy() for v in self.build(seed).variables])
        self._first_loss: dict[int, float] = {}
        self._execution = 0

    def build(self, seed: int) -> keras.Model:
        keras.utils.set_random_seed(seed)
        examples = self.data.train[0]
        inputs = keras.Input(examples.shape[1:], dtype=examples.dtype.name)
        return keras.Model(inputs, self.job.net(inputs))

    def reset(self, seed: int, steps_per_execution: int = 0) -> None:
        """By default, the model stays compiled as it is."""
        model, steps_per_execution = self.model, steps_per_execution or self._execution or 1
        if steps_per_execution != self._execution:
            self._execution, optimizer = steps_per_execution, OPTIMIZERS[self.job.optimizer]()
            metrics = ["accuracy"] if self.job.loss is CLASSIFICATION_LOSS else []
            options = {"metrics": metrics, "steps_per_execution": steps_per_execution}
            model.compile(optimizer, self.job.loss, **options)
            optimizer.build(model.trainable_weights)
            self._initial_slots = [variable.numpy() for variable in optimizer.variables]
        for variable, value in zip(model.variables, self._initial(seed), strict=True):
            variable.assign(value)
        model.optimizer.set_weights(self._initial_slots)
        state_of(model).tracks.clear()

    def generate_batches(self, seed: int) -> Iterator[Pair]:
        (x, y), random = self.data.train, np.random.default_rng(seed)
        while True:
            rows = random.integers(len(x), size=self.job.batch_size)
            yield x[rows], y[rows]

    def train(
        self,
        schedule: Schedule,
        seed: int,
        control: dict[str, Any] | None = None,
        callbacks: Sequence[Any] = (),
        batches: Iterator[Pair] | None = None,
    ) -> RunResult:
        """`control` holds the controller's options. Without it, this is a stock `fit`."""
        steps = self.job.steps // EPOCHS
        single = control is None or callbacks
        self.reset(seed, 1 if single else math.gcd(steps, _STEPS_PER_EXECUTION))
        (x, y), count = self.data.train, len(self.data.test[0])
        sample = x[:count], y[:count]
        if seed not in self._first_loss:
            self._first_loss[seed] = self._evaluate(sample)["loss"]
            self.reset(seed)  # a VAE has drawn noise
        rate_callback = (
            _ScheduleCallback(schedule)
            if control is None
            else gapctl.CriticalRateController(schedule, **control)
        )
        options = {"epochs": EPOCHS, "steps_per_epoch": steps, "shuffle": False, "verbose": 0}
        try:
            self.model.fit(
                batches or self.generate_batches(seed),
                callbacks=[rate_callback, *callbacks],
                **options,
            )
            failed = False
        except gapctl.TrainingFailed:
            failed = True
        loss = self._evaluate(sample)["loss"]
        scores = map(self._evaluate, (self.data.validation, self.data.test))
        validation, test = (100 * s["accuracy"] if "accuracy" in s else s["loss"] for s in scores)
        rollbacks = sum(t.rollbacks for t in state_of(self.model).tracks.values())
        failed = failed or not math.isfinite(loss)
        return RunResult(self._first_loss[seed] - loss, validation, test, rollbacks, failed)

    def _evaluate(self, pair: Pair) -> dict[str, float]:
        return self.model.evaluate(*pair, len(pair[0]), verbose=0, return_dict=True)


def build_warmup_cosine(peak: float, warmup: int, steps: int) -> Schedule:
    """A linear rise that reaches `peak` on its `warmup`-th step, then a cosine decay."""

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        return peak * (1 + math.cos(math.pi * min((step - warmup) / (steps - warmup), 1))) / 2

    return rate


class _ScheduleCallback(keras.callbacks.Callback):
    """Applies a schedule. One inside the optimizer would be compiled anew for every peak."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self._schedule, self._step = schedule, 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.optimizer.learning_rate = np.float32(self._schedule(self._step))
        self._step += 1
