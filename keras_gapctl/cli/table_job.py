"""`gapctl train` on a CSV file or a two-dimensional array."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from keras_gapctl import AdversarialModel, streams, tables
from keras_gapctl.cli.job import Job, load_samples
from keras_gapctl.cli.scaling import MIN_FLAT_IMAGE_VALUES, Scaling, fit_scaling

_CSV_SUFFIXES = {".csv", ".tsv", ".txt"}
_COMPRESSION_SUFFIXES = {".bz2", ".gz", ".xz", ".zip"}


class TableJob(Job):
    """The nets see the table's encoded rows.

    Args:
        array: The source, if it is not a CSV file. The export then outputs numbers.
    """

    def __init__(
        self, options: Namespace, table: tables.Table, array: streams.Samples | None = None
    ) -> None:
        if keras.backend.backend() == "torch":
            raise ValueError(
                "A table's decoder cannot be exported from PyTorch. Set KERAS_BACKEND=tensorflow."
            )
        self.table, self.is_array = table, array is not None
        self.default_batch_size, self.default_steps = table.batch_size, table.steps
        samples = streams.Samples(table, table.labels, class_names=table.class_names)
        if array is not None:
            samples = replace(samples, labels=array.labels, class_names=array.class_names)
        super().__init__(options, Scaling(samples, False, samples.shape))

    @cached_property
    def settings(self) -> dict[str, Any]:
        columns = [f"{name}={kind}" for name, kind in self.table.kinds.items()]
        return super().settings | {"columns": columns}

    def describe_data(self) -> str:
        return f"{len(self.table):,} rows of {len(self.table.columns)} columns"

    def serialize_columns(self) -> list[dict[str, Any]]:
        return [asdict(replace(column, dtype=str(column.dtype))) for column in self.table.columns]

    def _iterate_data_bytes(self) -> Iterator[bytes]:
        yield pd.util.hash_pandas_object(self.table.frame).to_numpy().tobytes()

    def _build_uncompiled_model(self) -> AdversarialModel:
        options = self.options
        return tables.build_table_gan(self.table, len(self.class_names), options.game, options.seed)


def create_job(options: Namespace) -> Job:
    """Read the data, and return the job that fits it."""
    path, kinds = Path(options.dataset).expanduser(), dict(options.column)
    names = (field.name for field in fields(tables.CsvFormat))
    csv_options = {name: value for name in names if (value := getattr(options, name)) is not None}
    uncompressed = path.parent / path.stem if path.suffix.lower() in _COMPRESSION_SUFFIXES else path
    if path.is_file() and uncompressed.suffix.lower() in _CSV_SUFFIXES:
        _check_csv_options(options)
        conditional = options.conditional or None
        kinds |= {conditional: "category"} if conditional else {}
        frame = tables.read_csv(path, tables.CsvFormat(**csv_options), kinds)
        return TableJob(options, tables.Table(frame, kinds, conditional, options.seed))
    samples = load_samples(options)
    if csv_options or kinds or isinstance(options.conditional, str):
        raise ValueError(
            f"{options.dataset} is not a CSV file. Leave out --column, the CSV format options and "
            "the name after --conditional."
        )
    is_flat_image = (
        samples.white and samples.shape[0] >= MIN_FLAT_IMAGE_VALUES and options.kind is None
    )
    if (
        len(samples.shape) == 1
        and not is_flat_image
        and options.kind != "images"
        and not options.drift
    ):
        try:
            return TableJob(options, _build_array_table(samples, options.seed), samples)
        except tables.TableSizeError as error:
            print(f"{error} Until then, generated values are only kept within each column's range.")
    return Job(options, fit_scaling(samples, options.kind))


def _build_array_table(samples: streams.Samples, seed: int) -> tables.Table:
    tables.Table.check_shape(len(samples), pd.RangeIndex(samples.shape[0]))  # before it is read
    frame = pd.DataFrame(np.asarray(samples.rows, np.float64))
    return tables.Table(frame, dict.fromkeys(frame.columns, "number"), seed=seed)


def _check_csv_options(options: Namespace) -> None:
    if options.conditional is True:
        raise ValueError("For a CSV file, give the class column's name: --conditional COLUMN.")
    if options.drift or options.image_size or options.kind == "images":
        raise ValueError("A CSV file takes no --drift, --image-size or --kind images. Remove it.")
