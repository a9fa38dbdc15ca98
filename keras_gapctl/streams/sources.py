"""Finding data by name or path, and putting it into one form."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.recfunctions import structured_to_unstructured

from keras_gapctl.streams.image_directory import ImageDirectory
from keras_gapctl.streams.numpy_files import read_numpy_file
from keras_gapctl.streams.splits import make_split_error
from keras_gapctl.streams.tfds import load_tfds
from keras_gapctl.utils.arrays import unbox_objects
from keras_gapctl.utils.images import MAX_PIXEL_VALUE, has_image_shape, infer_max_pixel_value
from keras_gapctl.utils.validation import check_count

_CHUNK_VALUES = 2**20


@dataclass(frozen=True)
class Samples:
    """A data set that is read row by row.

    Attributes:
        rows: Anything indexable by an array of row numbers, in memory or not.
        labels: One per row, or None.
        scale, offset: `take` returns `rows * scale + offset`.
        class_names: The name of each label, if the data has names.
        white: For pixels, the source's value that `take` returns as 1. It is 255 for all ordinary
            images, 1 for masks and 4095 for a 12-bit camera. For other data it is None.
    """

    rows: Any
    labels: np.ndarray | None = None
    scale: float | np.ndarray = 1.0
    offset: float | np.ndarray = 0.0
    class_names: tuple[str, ...] = ()
    white: int | None = None

    def __post_init__(self) -> None:
        if not len(self):
            raise ValueError("The data set is empty. Check its path and split.")
        if self.labels is not None and len(self.labels) != len(self):
            raise ValueError(f"There are {len(self)} samples but {len(self.labels)} labels.")

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.rows.shape[1:])

    def chunks(self) -> Iterator[np.ndarray]:
        """All rows, unscaled, a few megabytes at a time."""
        count = max(_CHUNK_VALUES // math.prod(self.shape), 1)
        return (self.rows[at : at + count] for at in range(0, len(self), count))

    def take(self, indices: Any) -> tuple[np.ndarray, np.ndarray | None]:
        rows = self.rows[indices].astype(np.float32)
        rows *= self.scale
        rows += self.offset
        return rows, None if self.labels is None else self.labels[indices]


def load(data: Any, split: str = "train", image_size: int | None = None) -> Samples:
    """Open a data set. Pixels are scaled to [-1, 1]; other values are left as they are.

    Args:
        data: "digits" (scikit-learn's 8x8 digits), a directory of images, a .npy or .npz file, a
            tfds name, an array or DataFrame, or `(samples, labels)`.
        split: Which split of a tfds data set, a .npz file or a directory.
        image_size: The side of the square that images from a directory or tfds are fitted to.

    Returns:
        The rows, with any labels and class names.
    """
    if image_size is not None:
        check_count("image_size", image_size)
    samples = _open(data, split, image_size)
    if image_size and samples.shape[:2] != (image_size, image_size):
        raise ValueError(
            "Only the images of a directory or of tfds can be resized, and this data is an array "
            f"with samples of shape {samples.shape}. Leave out the image size, or resize the array."
        )
    return samples


def _open(data: Any, split: str, image_size: int | None) -> Samples:
    if isinstance(data, Samples):
        return data
    if isinstance(data, tuple):
        return _from_arrays(*data)
    if not isinstance(data, str | os.PathLike):
        return _from_arrays(data)
    path = Path(data).expanduser()
    if path.is_dir():
        directory = ImageDirectory(path, split, image_size)
        scale = 2 / directory.max_pixel_value
        return Samples(
            directory,
            directory.labels,
            scale,
            -1,
            directory.class_names,
            directory.stored_max_pixel_value,
        )
    if data == "digits":
        if split != "train":
            raise make_split_error('"digits"', split)
        from sklearn.datasets import load_digits  # slow to import

        digits = load_digits()
        images = digits.images[..., None].astype(np.uint8)
        return Samples(images, digits.target, 1 / 8, -1, white=MAX_PIXEL_VALUE)
    if path.is_file():
        return _from_arrays(*read_numpy_file(path, split))
    return _from_arrays(*load_tfds(str(data), split, image_size))


def _from_arrays(rows: Any, labels: Any = None, class_names: tuple[str, ...] = ()) -> Samples:
    if labels is not None:
        labels = np.asarray(labels)
        labels = unbox_objects(labels[:, 0] if labels.shape[1:] == (1,) else labels)
    samples = Samples(_to_numeric_array(rows), labels, class_names=class_names)
    if samples.rows.dtype != np.uint8:
        return samples
    max_value = 0
    for chunk in samples.chunks():
        if (max_value := max(max_value, int(chunk.max()))) == MAX_PIXEL_VALUE:
            break  # a file larger than memory is seldom read further than its start
    # Bytes of another shape are ratings or counts, unless they fill the range as flat images do.
    if not has_image_shape(samples.shape) and max_value < MAX_PIXEL_VALUE:
        return samples
    white = infer_max_pixel_value(max_value)
    return replace(samples, scale=2 / white, offset=-1, white=white)


def _to_numeric_array(given: Any) -> np.ndarray:
    rows = np.asanyarray(given)
    rows = unbox_objects(structured_to_unstructured(rows) if rows.dtype.names else rows)
    if not rows.ndim or rows.dtype.kind not in "biuf" or 0 in rows.shape[1:]:
        if isinstance(given, pd.DataFrame):
            for name in given.select_dtypes(exclude=["number", "bool"]):
                raise ValueError(
                    f"Column {name!r} is not numeric. To generate such tables, use "
                    "`gapctl.tables.Synthesizer(frame)`."
                )
        invalid = next((item for item in rows.flat if not isinstance(item, Real | np.bool_)), None)
        found = "" if invalid is None else f", which holds {str(invalid)[:40]!r}. Drop or encode it"
        raise ValueError(
            "Samples must be numbers in an array of shape (count, ...). "
            f"Received {rows.dtype} of shape {rows.shape}{found}."
        )
    return rows[:, None] if rows.ndim == 1 else rows
