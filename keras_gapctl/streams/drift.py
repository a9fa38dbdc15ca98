"""Streams over a data set. `data` is anything that `load` takes; `options` are `Stream`'s."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gapctl.streams.sources import load
from keras_gapctl.streams.stream import Stream
from keras_gapctl.utils.validation import check_count, check_range


def stationary(data: Any, *, split: str = "train", **options: Any) -> Stream:
    """Return a stream of batches drawn uniformly from the `split` of `data`."""
    samples = load(data, split)
    return Stream(
        lambda random, step, count: samples.take(random.integers(len(samples), size=count)),
        **options,
    )


def rotating_classes(
    data: Any,
    period: int = 500,
    *,
    classes: int | Sequence[Sequence[int]] = 2,
    split: str = "train",
    **options: Any,
) -> Stream:
    """Batches from one group of classes, which moves on every `period` steps.

    Args:
        data, split: As for `load`.
        classes: The size of a group, or the groups themselves: `[[0, 1], [7]]`.

    Returns:
        A `Stream` with the given `options`.
    """
    samples = load(data, split)
    if samples.labels is None or samples.labels.ndim != 1:
        raise ValueError("Rotating classes needs one label per sample. Pass `(samples, labels)`.")
    present = np.unique(samples.labels).tolist()
    if not isinstance(classes, Sequence):
        check_count("classes", classes)
        classes = [present[start : start + classes] for start in range(0, len(present), classes)]
    if not classes or not all(classes):
        raise ValueError(f"`classes` must hold groups of at least one class. Received: {classes}.")
    if absent := sorted(set(itertools.chain(*classes)) - set(present)):
        raise ValueError(f"The data has no class {absent}. Choose from {present}.")
    pools = [np.flatnonzero(np.isin(samples.labels, group)) for group in classes]

    def draw(random: np.random.Generator, step: int, count: int) -> Any:
        pool = pools[step // period % len(pools)]
        return samples.take(pool[random.integers(len(pool), size=count)])

    return Stream(draw, period, **options)


def rotating_images(
    data: Any, period: int = 500, *, degrees: float = 15.0, split: str = "train", **options: Any
) -> Stream:
    """Return a stream of the images of `data`, rotated by `degrees` more every `period` steps."""
    check_range("degrees", degrees, -math.inf)
    samples = load(data, split)
    if len(samples.shape) not in (2, 3):
        raise ValueError(f"Rotating needs images, but the samples have shape {samples.shape}.")

    def draw(random: np.random.Generator, step: int, count: int) -> Any:
        images, labels = samples.take(random.integers(len(samples), size=count))
        return rotate_images(images, degrees * step / period), labels

    return Stream(draw, period, **options)


def rotate_images(images: np.ndarray, degrees: float) -> np.ndarray:
    """Return the batch `images`, rotated anticlockwise by `degrees`, with edges extended."""
    # One bilinear map serves the whole batch. SciPy computes it again for every image.
    count, height, width = images.shape[:3]
    angle = math.radians(degrees)
    centre = np.array([(height - 1) / 2, (width - 1) / 2])[:, None]
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    source = rotation @ (np.indices((height, width)).reshape(2, -1) - centre) + centre
    source = np.clip(source, 0, 2 * centre)
    corner = np.floor(source).astype(int)
    down, right = (source - corner).astype(np.float32)[..., None]
    top, left = corner
    bottom, beside = np.minimum(top + 1, height - 1), np.minimum(left + 1, width - 1)
    pixels = np.moveaxis(images, 0, 2).reshape(height * width, -1)
    upper = pixels[top * width + left] * (1 - right) + pixels[top * width + beside] * right
    lower = pixels[bottom * width + left] * (1 - right) + pixels[bottom * width + beside] * right
    mixed = (upper * (1 - down) + lower * down).reshape(height, width, count, *images.shape[3:])
    return np.ascontiguousarray(np.moveaxis(mixed, 2, 0))
