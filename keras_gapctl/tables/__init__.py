"""Synthetic tables whose columns keep their names, types and valid values."""

from keras_gapctl.tables.columns import Column, decode_rows
from keras_gapctl.tables.csv_files import CsvFormat, read_csv, write_csv
from keras_gapctl.tables.gan import build_table_gan
from keras_gapctl.tables.plots import plot_columns
from keras_gapctl.tables.quality import Report, compare_tables
from keras_gapctl.tables.sampler import Sampler
from keras_gapctl.tables.synthesizer import Synthesizer
from keras_gapctl.tables.table import Table, TableSizeError

__all__ = [
    "Column",
    "CsvFormat",
    "Report",
    "Sampler",
    "Synthesizer",
    "Table",
    "TableSizeError",
    "build_table_gan",
    "compare_tables",
    "decode_rows",
    "plot_columns",
    "read_csv",
    "write_csv",
]
