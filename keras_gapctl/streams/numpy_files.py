"""Samples and labels from a .npy or .npz file."""

import errno
import pickle
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from keras_gapctl.streams.decoding import SUFFIXES
from keras_gapctl.streams.safe_pickle import read_objects
from keras_gapctl.streams.splits import get_split_aliases, make_split_error

# In order of preference. A name without a split belongs to the training data.
_SAMPLE_KEYS = ("x", "x_{}", "{}_images", "images", "data", "arr_0", "{}_x", "{}_data")
_LABEL_KEYS = ("y", "y_{}", "{}_labels", "labels", "target", "arr_1", "{}_y", "label", "targets")
_UNPACK = "is an archive. Unpack it, and give the directory or the .npy file that it holds."
_ADVICE = {
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"), _UNPACK),
    **dict.fromkeys(
        (".csv", ".tsv", ".txt"),
        "is a table. Use `gapctl.tables.Synthesizer(gapctl.tables.read_csv(path))`.",
    ),
    **dict.fromkeys((".ods", ".parquet", ".xls", ".xlsx"), "is not a CSV file. Save it as one."),
    **dict.fromkeys(
        SUFFIXES, "is a single image. Give the directory that holds all of your images."
    ),
}
_CORRUPTION_ERRORS = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)


def read_numpy_file(path: Path, split: str) -> tuple[np.ndarray, np.ndarray | None]:
    with path.open("rb") as file:
        start = file.read(len(npy.MAGIC_PREFIX))
    if start == npy.MAGIC_PREFIX:
        if split != "train":
            raise make_split_error(path, split)
        return _read_array(path), None
    if names := _list_arrays(path):
        samples, labels = _choose_arrays(path, names, split)
        return _read_array(path, samples), _read_array(path, labels) if labels else None
    if path.suffix.lower() in (".npy", ".npz"):
        raise _make_corrupt_file_error(path)
    other = "is not a .npy or .npz file. Save the samples with `numpy.save`."
    raise ValueError(f"{path} {_ADVICE.get(path.suffix.lower(), other)}")


def _list_arrays(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def _choose_arrays(path: Path, names: list[str], split: str) -> tuple[str, str | None]:
    by_key = {name.lower(): name for name in names}

    def find(patterns: Iterable[str]) -> str | None:
        usable = (pattern for pattern in patterns if split == "train" or "{}" in pattern)
        keys = (pattern.format(name) for pattern in usable for name in get_split_aliases(split))
        return next((by_key[key] for key in keys if key in by_key), None)

    if samples := find(_SAMPLE_KEYS):
        return samples, find(_LABEL_KEYS)
    if split != "train":
        raise ValueError(
            f"{path} has no split {split!r}, only the arrays {sorted(names)}. Name its samples "
            f"`x_{split}`, and any labels `y_{split}`."
        )
    if len(names) == 1:
        return names[0], None
    raise ValueError(
        f"Cannot tell which of {sorted(names)} in {path} holds the samples. "
        "Name them `x`, and any labels `y`."
    )


def _read_array(path: Path, name: str | None = None) -> np.ndarray:
    """The array of a .npy file, which is memory-mapped, or the one with this name in a .npz."""
    try:
        if name is None:
            with path.open("rb") as file:
                return read_objects(file) if _holds_objects(file) else np.load(path, mmap_mode="r")
        with zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            if _holds_objects(member):
                return read_objects(member)
            member.seek(0)
            return npy.read_array(member)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"Cannot read {name or 'the array'} in {path}: {error}. Save it as one array of "
            "numbers or of text."
        ) from error
    except (MemoryError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise ValueError(
            f"{path} is too large for this process's memory or address space. Save fewer samples "
            "in a .npy file, or raise any `ulimit -v`."
        ) from error
    except _CORRUPTION_ERRORS as error:
        raise _make_corrupt_file_error(path) from error


def _holds_objects(file: IO[bytes]) -> bool:
    first_version = npy.read_magic(file) == (1, 0)
    header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    return header(file)[2].kind == "O"


def _make_corrupt_file_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is a truncated or corrupt NumPy file. Copy, download or save it again."
    )
