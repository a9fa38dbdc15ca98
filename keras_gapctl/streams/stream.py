"""A stream: each step's batch is a pure function of the seed and the step."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_gapctl.utils.validation import check_count

Draw = Callable[[np.random.Generator, int, int], tuple[np.ndarray, np.ndarray | None]]
"""`(random, step, count) -> (samples, labels)`."""


class Stream(keras.utils.PyDataset):
    """Endless batches, for any Keras model.

    Args:
        draw: Draws from the distribution of a step.
        period: Steps in a phase; None if there is only one.
        batch_size: Samples in a batch.
        seed: The same seed gives the same batches.
        start_step: The step of the first batch. By default an `AdversarialModel` reads the stream
            at its own step count, so a resumed run carries on; anything else starts at 0.
        labels: Whether batches are `(samples, labels)` and not just samples.
    """

    def __init__(
        self,
        draw: Draw,
        period: int | None = None,
        *,
        batch_size: int = 64,
        seed: int = 0,
        start_step: int | None = None,
        labels: bool = False,
    ) -> None:
        super().__init__()
        check_count("period", 1 if period is None else period)
        check_count("batch_size", batch_size)
        check_count("seed", seed, 0)
        check_count("start_step", start_step or 0, 0)
        self._draw, self.period, self.batch_size = draw, period, batch_size
        self.seed, self.start_step, self.labels = seed, start_step, labels
        if labels and self.sample(0, 1)[1] is None:
            raise ValueError("`labels=True` needs labelled data. Pass `(samples, labels)`.")

    def phase(self, step: int) -> int:
        """How many periods have passed before `step`."""
        return step // self.period if self.period else 0

    def sample(self, step: int, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """`count` samples of the distribution at `step`, and their labels."""
        return self._draw(np.random.default_rng([self.seed, step]), step, count)

    def batch(self, step: int) -> Any:
        samples, labels = self.sample(step, self.batch_size)
        return (samples, labels) if self.labels else samples

    def __getitem__(self, index: int) -> Any:
        return self.batch((self.start_step or 0) + index)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, itertools.count())

    @property
    def num_batches(self) -> None:
        return None
