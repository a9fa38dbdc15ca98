"""From a DataFrame to a synthetic one."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import keras
import pandas as pd

from keras_gapctl import streams
from keras_gapctl.callbacks.saddle_gap import SaddleGapController
from keras_gapctl.tables.gan import build_table_gan
from keras_gapctl.tables.quality import Report, compare_tables
from keras_gapctl.tables.sampler import Sampler
from keras_gapctl.tables.table import Table
from keras_gapctl.utils.validation import check_count


class Synthesizer:
    """Trains a GAN on a DataFrame, and generates rows with its column names and dtypes.

    Args:
        frame: The real rows.
        kinds: By column name, a kind that overrides the inferred one. See docs/tables.md.
        conditional: The name of a column whose value `sample` can fix.
        seed: Seeds training, through `keras.utils.set_random_seed`.

    Attributes:
        table: The `Table`. Its `describe()` says how each column was read.
        model: The `AdversarialModel`.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        kinds: Mapping[Any, str] | None = None,
        conditional: Any = None,
        seed: int = 0,
    ) -> None:
        self.table, self._seed = Table(frame, kinds, conditional, seed), seed
        keras.utils.set_random_seed(seed)
        self.model = build_table_gan(self.table, len(self.table.class_names), seed=seed)
        self.model.compile()
        self._sampler: Sampler | None = None

    def fit(
        self, steps: int | None = None, callbacks: Sequence[Any] = (), verbose: Any = "auto"
    ) -> Self:
        """Train under `SaddleGapController`, and calibrate the columns.

        Args:
            steps: The number of further steps. The default is `table.steps`.
            callbacks: Further Keras callbacks.
            verbose: As in Keras. Unless it is 0, the columns and the verdict are printed too.

        Returns:
            This synthesizer.
        """
        table = self.table
        check_count("steps", steps := table.steps if steps is None else steps)
        if verbose:
            print(*table.describe(), sep="\n")
        samples = streams.Samples(table, table.labels)
        stream = streams.stationary(
            samples, batch_size=table.batch_size, seed=self._seed, labels=table.labels is not None
        )
        callbacks = [SaddleGapController(total_steps=self.model.step_count + steps), *callbacks]
        self.model.fit(stream, steps_per_epoch=steps, callbacks=callbacks, verbose=verbose)
        self._sampler = Sampler(table, self.model, table.labels)
        if verbose:
            print(f"Table: {self.evaluate().verdict}")
        return self

    def sample(self, count: int, label: Any = None, seed: int = 0) -> pd.DataFrame:
        """Generate rows.

        Args:
            count: The number of rows.
            label: A value of the conditional column. By default its values have their real shares.
            seed: The same seed gives the same rows.

        Returns:
            A table with the modelled columns.
        """
        check_count("count", count)
        if self._sampler is None:
            raise RuntimeError("The synthesizer is not trained. Call `fit` before `sample`.")
        names = self.table.class_names
        if label is not None and str(label) not in names:
            raise ValueError(
                f"`label` must be a value of the `conditional` column, one of {list(names)}. "
                f"Received: {label!r}."
            )
        return self._sampler.sample(count, None if label is None else names.index(str(label)), seed)

    def evaluate(self, count: int = 50_000) -> Report:
        """Return the comparison of `count` generated rows with the training rows."""
        return compare_tables(self.table.frame, self.sample(count), self.table.columns)
