"""Data sets by name, through TensorFlow Datasets."""

import math
import os
import urllib.error
import urllib.request
from threading import Event, Thread
from typing import Any

import numpy as np

from keras_gapctl.streams.image_directory import DEFAULT_IMAGE_SIZE

_CATALOGUE_URL = "https://storage.googleapis.com/tfds-data/"
_TIMEOUT_SECONDS = 4
_MAX_BYTES = 8 * 2**30


def load_tfds(
    name: str, split: str, size: int | None
) -> tuple[np.ndarray, np.ndarray | None, tuple[str, ...]]:
    """All images of a split and, if it has any, their labels and the names of the classes."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    builder = _get_prepared_builder(tfds, name)
    features = builder.info.features
    if "image" not in features:
        raise ValueError(f"The tfds data set {name!r} has no `image`, only {sorted(features)}.")
    try:
        count = builder.info.splits[split].num_examples  # it also parses "test[:10]"
    except (AssertionError, KeyError, ValueError) as error:
        known = sorted(builder.info.splits)
        raise ValueError(f"{name!r} has the splits {known}, not {split!r}.") from error
    shape = tuple(features["image"].shape)
    if size or None in shape:
        shape = (*[size or DEFAULT_IMAGE_SIZE] * 2, shape[-1] or 3)
    if count * math.prod(shape) * np.dtype(features["image"].np_dtype).itemsize > _MAX_BYTES:
        raise ValueError(
            f"{name!r} needs more than the 8 GiB that a stream holds in memory. Choose a smaller "
            "image size, or pass your own `tf.data.Dataset` to `fit`."
        )
    labelled = "label" in features

    def fields(example: dict[str, Any]) -> tuple[Any, Any]:
        image = example["image"]
        if tuple(image.shape) != shape:
            side = tf.reduce_min(tf.shape(image)[:2])
            square = tf.image.resize_with_crop_or_pad(image, side, side)
            resized = tf.image.resize(square, shape[:2], antialias=True)
            if image.dtype.is_integer:
                resized = tf.round(resized)  # the cast alone would erase most of a mask
            image = tf.saturate_cast(resized, image.dtype)
        return image, example["label"] if labelled else 0

    once = tfds.ReadConfig(try_autocache=False)
    dataset = builder.as_dataset(split=split, read_config=once).map(fields).batch(1024)
    images, labels = zip(*dataset.as_numpy_iterator(), strict=True)
    if not labelled:
        return np.concatenate(images), None, ()
    names = tuple(getattr(features["label"], "names", ()))
    return np.concatenate(images), np.concatenate(labels), names


def _get_prepared_builder(tfds: Any, name: str) -> Any:
    data_dir = os.environ.get("TFDS_DATA_DIR")  # tfds reads it only once, when imported
    try:
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError):
        pass
    if name.split(":")[0].split("/")[0] not in tfds.list_builders(with_community_datasets=False):
        raise FileNotFoundError(
            f"{name!r} is not a file, a directory or a tfds data set. Check the path or the name."
        )
    # tfds retries for minutes when there is no network.
    if not _is_online():
        raise ConnectionError(
            f"The tfds data set {name!r} is not prepared, and there is no network to download it. "
            "Point TFDS_DATA_DIR at a prepared copy, or give a directory of images or a .npz file."
        )
    builder = tfds.builder(name, data_dir=data_dir)
    builder.download_and_prepare()
    return builder


def _is_online() -> bool:
    responded = Event()

    def request() -> None:
        try:
            urllib.request.urlopen(_CATALOGUE_URL, timeout=_TIMEOUT_SECONDS).close()
        except OSError as error:
            if not isinstance(error, urllib.error.HTTPError):
                return
        responded.set()

    Thread(target=request, daemon=True).start()  # a DNS lookup ignores urlopen's timeout
    return responded.wait(_TIMEOUT_SECONDS)
