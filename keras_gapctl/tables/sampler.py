"""A trained generator, followed by the layers that turn its output into valid cells.

The GAN learns how the columns depend on each other. Each column's own distribution is then
calibrated: a bias on each state restores its share, and scores are mapped by their quantiles.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from keras_gapctl.model.adversarial import AdversarialModel
from keras_gapctl.tables.columns import Column, decode_rows
from keras_gapctl.tables.gan import NOISE_SIZE, TEMPERATURE
from keras_gapctl.tables.table import Table

_MAX_ROWS, _MAX_VALUES, _BATCH_SIZE = 100_000, 2**26, 4096
_BIAS_ITERATIONS, _TINY = 30, 1e-37
_CALIBRATION_SEED = 2**32  # no sample is drawn from the same noise


class Sampler:
    """A calibrated copy of a model's averaged generator.

    Args:
        table: The data that `model` was trained on.
        model: A model from `build_table_gan`.
        labels: The training labels of a conditional model.

    Attributes:
        index_model: A Keras model with the generator's inputs, whose output `decode_rows` takes.
    """

    def __init__(
        self, table: Table, model: AdversarialModel, labels: np.ndarray | None = None
    ) -> None:
        self._columns, self._labels = table.columns, labels
        generator = keras.models.clone_model(model.generator)
        with model.averaged():
            generator.set_weights(model.generator.get_weights())
        count = min(_MAX_ROWS, _MAX_VALUES // table.shape[1])
        encoded = _generate_outputs(generator, count, labels, _CALIBRATION_SEED)
        if not np.isfinite(encoded).all():
            raise ValueError("The generator's output is not finite. Train with another seed.")
        indices = _CalibratedIndices(table, encoded)([generator.output, *generator.inputs[1:]])
        self.index_model = keras.Model(generator.input, indices)

    def sample(self, count: int, label: int | None = None, seed: int = 0) -> pd.DataFrame:
        """Return `count` rows of the class index `label`, or with the real class shares."""
        labels = self._labels if label is None else np.array([label], np.int32)
        return decode_rows(self._columns, _generate_outputs(self.index_model, count, labels, seed))

    def build_number_model(self) -> keras.Model:
        """Return a model that outputs the cells of an all-numeric table, with NaN for missing."""
        numbers = _NumberLookup(self._columns)(self.index_model.output)
        return keras.Model(self.index_model.input, numbers)


def _generate_outputs(net: keras.Model, count: int, labels: Any, seed: int) -> np.ndarray:
    """Run `net` on noise and, unless `labels` is None, on random draws from it."""
    random, chunks = np.random.default_rng(seed), []
    for start in range(0, count, _BATCH_SIZE):
        size = min(_BATCH_SIZE, count - start)
        noise = random.standard_normal((size, NOISE_SIZE), np.float32)
        inputs = noise if labels is None else [noise, random.choice(labels, size)]
        chunks.append(ops.convert_to_numpy(net(inputs)))
    return np.concatenate(chunks)


class _CalibratedIndices(keras.Layer):
    """From encoded rows, and any labels, to an index into each column's `values`."""

    def __init__(self, table: Table, encoded: np.ndarray) -> None:
        super().__init__(dtype="float32")
        self._decoders = [_fit_decoder(table, column, encoded) for column in table.columns]

    def call(self, inputs: list[Any]) -> Any:
        return ops.stack([decode(*inputs) for decode in self._decoders], axis=1)

    def compute_output_shape(self, input_shapes: list[Any]) -> tuple[Any, int]:
        return input_shapes[0][0], len(self._decoders)


def _fit_decoder(table: Table, column: Column, encoded: np.ndarray) -> Any:
    """Return the function from encoded rows, and any labels, to `column`'s indices."""
    if column.name == table.conditional:
        return lambda _, labels: ops.cast(labels, "float32")
    group, score_index = table.state_slices.get(column.name), table.score_indices.get(column.name)
    is_ranked = np.ones(len(encoded), bool)
    if group:
        logits = np.log(encoded[:, group] + _TINY)
        bias = _fit_bias(logits, np.array(column.state_shares))
        is_ranked = (logits + bias).argmax(1) == column.level_count
    if score_index is not None:
        scores = encoded[is_ranked if is_ranked.any() else slice(None), score_index]
        knots = np.quantile(scores, column.rank_shares).astype(np.float32)

    def compute_indices(rows: Any, labels: Any = None) -> Any:
        states = ops.zeros_like(rows[:, 0])
        if group:
            logits = ops.add(ops.log(rows[:, group] + _TINY), bias)
            states = ops.cast(ops.argmax(logits, 1), "float32")
        if score_index is None:
            return states
        ranks = _locate_scores(rows[:, score_index], knots, column.resolution is not None)
        return ops.where(states == column.level_count, states + ranks, states)

    return compute_indices


def _fit_bias(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Iterative proportional fitting. The step is exact for logits with Gumbel noise alone."""
    bias, expected = np.zeros(len(shares), np.float32), shares * len(logits)
    for _ in range(_BIAS_ITERATIONS):
        counts = np.bincount((logits + bias).argmax(1), minlength=len(shares))
        bias += np.clip(np.log((expected + 0.5) / (counts + 0.5)), -1, 1) / TEMPERATURE
    return bias


def _locate_scores(scores: Any, knots: np.ndarray, interpolate: bool) -> Any:
    """The index of each score's interval between `knots`, with or without the fraction."""
    lower = ops.clip(ops.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    if not interpolate:
        return ops.cast(lower, "float32")
    widths = np.maximum(np.diff(knots), 1e-12)
    fraction = (scores - ops.take(knots, lower)) / ops.take(widths, lower)
    return ops.cast(lower, "float32") + ops.clip(fraction, 0, 1)


class _NumberLookup(keras.Layer):
    """`Column.decode` inside the graph, at float32 precision. A missing cell is NaN."""

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__(dtype="float32")
        self._values = np.concatenate([np.array(c.values, np.float32) for c in columns])
        self._offsets = np.cumsum([0, *(len(c.values) for c in columns[:-1])], dtype=np.int32)
        self._resolutions = np.array([c.resolution or 0 for c in columns], np.float32)

    def call(self, indices: Any) -> Any:
        lower, upper = ops.floor(indices), ops.ceil(indices)
        low, high = (
            ops.take(self._values, ops.cast(index, "int32") + self._offsets)
            for index in (lower, upper)
        )
        numbers = low + (indices - lower) * (high - low)
        is_rounded = self._resolutions > 0
        scale = 1 / np.where(is_rounded, self._resolutions, 1)
        numbers = ops.where(is_rounded, ops.round(numbers * scale) / scale, numbers)
        return ops.minimum(ops.maximum(numbers, low), high)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape
