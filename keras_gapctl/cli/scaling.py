"""The affine scaling of the training data, and its inverse for the export."""

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from keras_gapctl.streams import Samples
from keras_gapctl.utils import images as image_utils
from keras_gapctl.utils.images import MAX_PIXEL_VALUE, has_image_shape

MIN_FLAT_IMAGE_VALUES = 16 * 16
_NARROW_SHARE = 0.1  # of the data's range; a column within it would be lost on a common scale


@dataclass(frozen=True)
class Scaling:
    """The export gives `output * spread + centre`, in `shape`.

    Attributes:
        samples: The data as the nets see it.
        spread: It is 0 for a feature that never varies.
        bounds: Each feature's minimum and maximum, to which the outputs are clipped, if any.
    """

    samples: Samples
    is_image: bool
    shape: tuple[int, ...]
    spread: Any = 1.0
    centre: Any = 0.0
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    def decode(self, outputs: Any) -> Any:
        """Takes arrays and Keras tensors."""
        if not isinstance(outputs, keras.KerasTensor):
            decoded = (outputs * self.spread + self.centre).reshape(-1, *self.shape)
            return np.clip(decoded, *self.bounds) if self.bounds else decoded
        factors = (np.asarray(factor).tolist() for factor in (self.spread, self.centre))
        # Named, since an automatic name may be one that a loaded generator already has.
        scaled = keras.layers.Rescaling(*factors, name="own_units")(outputs)
        if self.bounds:
            low, high = (bound.astype(np.float32) for bound in self.bounds)
            scaled = keras.ops.minimum(keras.ops.maximum(scaled, low), high)
        return keras.layers.Reshape(self.shape, name="own_shape")(scaled)

    def get_output_range(self) -> list[float] | None:
        if not self.is_image:
            return None
        return [float(np.min(self.centre - self.spread)), float(np.max(self.centre + self.spread))]


def fit_scaling(samples: Samples, kind: str | None) -> Scaling:
    """Images are stretched to [-1, 1]; any other feature gets mean 0 and spread 1."""
    shape = samples.shape
    _check_kind(shape, kind)
    is_image = kind == "images" or (kind is None and has_image_shape(shape))
    is_flat_image = kind is None and len(shape) == 1 and shape[0] >= MIN_FLAT_IMAGE_VALUES
    if samples.white == MAX_PIXEL_VALUE and (is_image or is_flat_image):
        scaled = add_channel_axis(samples) if is_image else samples
        return Scaling(scaled, is_image, scaled.shape)
    if samples.white and is_image:
        return Scaling(add_channel_axis(samples), True, shape, samples.white / 2, samples.white / 2)

    low, high, centre, spread = _compute_statistics(samples)
    is_image = is_image and (kind == "images" or not _has_unequal_column_ranges(low, high))
    if is_image:
        samples = add_channel_axis(samples)
        low, high = (bound.reshape(-1, samples.shape[-1]) for bound in (low, high))
        centre, spread = (high.max(0) + low.min(0)) / 2, (high.max(0) - low.min(0)) / 2
    else:
        spread = np.where(high - low > np.spacing(np.abs(centre), dtype=np.float32), spread, 0)
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    scaled = replace(samples, scale=scale, offset=-centre * scale)
    return Scaling(scaled, is_image, shape, spread, centre, None if is_image else (low, high))


def add_channel_axis(images: Samples) -> Samples:
    return replace(images, rows=images.rows[..., None]) if len(images.shape) == 2 else images


def _check_kind(shape: tuple[int, ...], kind: str | None) -> None:
    if kind == "table" or image_utils.is_image_shape(shape):
        return
    if len(shape) == 3 and shape[0] in (1, 3, 4):
        raise ValueError(
            f"Samples of shape {shape} look like images with their channels first. Save "
            "`numpy.moveaxis(images, 1, -1)` or, if they are not images, pass --kind table."
        )
    if kind == "images":
        raise ValueError(
            "--kind images needs samples of shape (height, width) or (height, width, channels), "
            f"with 1, 3 or 4 channels, not {shape}. Reshape the array."
        )


def _compute_statistics(samples: Samples) -> list[np.ndarray]:
    """Each feature's minimum, maximum, mean and standard deviation, at float32 precision."""
    bounds, moments, row_count = MinMaxScaler(), StandardScaler(), 0
    for chunk in samples.chunks():
        with np.errstate(over="ignore"):
            rows = chunk.reshape(len(chunk), -1).astype(np.float32).astype(np.float64)
        if not (finite := np.isfinite(rows).all(axis=1)).all():
            raise ValueError(
                f"Row {row_count + finite.argmin()} of the data holds NaN, Inf or a number above "
                "3e38. Remove or fill such rows."
            )
        bounds.partial_fit(rows)
        moments.partial_fit(rows)
        row_count += len(rows)
    statistics = bounds.data_min_, bounds.data_max_, moments.mean_, np.sqrt(moments.var_)
    return [statistic.reshape(samples.shape) for statistic in statistics]


def _has_unequal_column_ranges(low: np.ndarray, high: np.ndarray) -> bool:
    """The columns of an image share a scale. Those of a series, such as its sensors, need not."""
    if low.ndim != 2:
        return False
    ranges = high.max(axis=0) - low.min(axis=0)
    narrow = ranges[ranges > 0] < _NARROW_SHARE * (high.max() - low.min())
    height, width = low.shape
    # Square samples are nearly always images, whose margins may well be faint.
    return bool(narrow.sum() > (len(narrow) / 2 if height == width else 0))
