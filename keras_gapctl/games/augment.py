"""Differentiable augmentation of what a discriminator sees."""

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any

import keras
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.games.batch import Batch
from keras_gapctl.games.view import isolate_state

Augment = str | float | Callable | None

_SHIFT, _CUTOUT = 1 / 8, 1 / 2  # of the image's side, as in Zhao et al.'s DiffAugment


def check_augment(augment: Any) -> None:
    is_strength = isinstance(augment, Real) and not isinstance(augment, bool)
    if not (augment in (None, "auto") or callable(augment) or (is_strength and 0 <= augment <= 1)):
        raise ValueError(
            f'`augment` must be "auto", a strength from 0 to 1, or a function. Got: {augment!r}.'
        )


def is_adaptive_augmentation(augment: Augment) -> bool:
    """Whether it takes a strength, which a law then sets."""
    if callable(augment) and not isinstance(augment, keras.Layer):
        return "strength" in inspect.signature(augment).parameters
    return augment == "auto"


def apply_augmentation(augment: Augment, samples: Tensor, real: Tensor, batch: Batch) -> Tensor:
    """Within a step, row n of real and of generated samples is changed in the same way."""
    if not augment or batch.augmentation is None:
        return samples
    if not callable(augment):
        return _built_in(samples, real, batch, batch.augmentation if augment == "auto" else augment)
    layers = [augment] if isinstance(augment, keras.Layer) else []
    options = {"training": True} if layers else {}
    if is_adaptive_augmentation(augment):
        options["strength"] = batch.augmentation
    with isolate_state([], layers, batch.key, "augment"):
        return augment(samples, **options)


def _built_in(images: Tensor, real: Tensor, batch: Batch, strength: Tensor) -> Tensor:
    """Colour, a shift and a cutout. Each is applied to a share `strength` of the images."""
    if len(images.shape) == 3:
        return _built_in(images[..., None], real, batch, strength)[..., 0]
    if len(images.shape) != 4:
        raise ValueError(
            f"The built-in augmentation is for images, not for samples of shape "
            f"{tuple(images.shape[1:])}. Leave `augment` out, or pass a function of your own."
        )
    if keras.config.image_data_format() == "channels_first":
        turned = _transformed(ops.moveaxis(images, 1, 3), real, batch, strength)
        return ops.moveaxis(turned, 3, 1)
    return _transformed(images, real, batch, strength)


def _transformed(images: Tensor, real: Tensor, batch: Batch, strength: Tensor) -> Tensor:
    def amount(name: str, count: int) -> Tensor:
        """`count` numbers in [-1, 1] for each image, or zeros for one that is left alone."""
        draws = batch.uniform((count + 1,), f"augment {name}")
        return (2 * draws[:, 1:] - 1) * ops.cast(draws[:, :1] < strength, draws.dtype)

    # The data's own level and spread stand in for grey and for its range, whatever its units.
    level = ops.mean(real)
    images = ops.cast(images, real.dtype) - level
    brightness, saturation, contrast = ops.unstack(amount("colour", 3)[..., None, None, None], 3, 1)
    grey = ops.mean(images, 3, keepdims=True)
    images = grey + (images - grey) * (1 + saturation)
    mean = ops.mean(grey, (1, 2), keepdims=True)
    images = mean + (images - mean) * (1 + contrast / 2) + brightness * ops.std(real)

    shifts, centres, inside = amount("shift", 2), amount("cutout", 2), []
    # Products with 0/1 matrices, because a gather's gradient takes XLA off its fast path.
    for axis, formula in enumerate(("nij,njwc->niwc", "nij,nhjc->nhic")):
        side = images.shape[axis + 1]
        places = ops.arange(side, dtype=images.dtype)
        sources = places + ops.round(shifts[:, axis, None] * (side * _SHIFT + 0.499))
        picks = ops.cast(ops.equal(sources[:, :, None], places), images.dtype)
        images = ops.einsum(formula, picks, images)
        distance = ops.abs((2 * places + 1) / side - 1 - centres[:, axis, None])
        inside.append((distance < _CUTOUT) & ops.not_equal(centres[:, axis, None], 0))
    return ops.where(inside[0][:, :, None, None] & inside[1][:, None, :, None], 0, images) + level
