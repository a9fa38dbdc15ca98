"""Renders the generator's samples as an image for the dashboard."""

import io
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from PIL.Image import Image
from PIL.Image import open as open_image

from keras_gapctl import games
from keras_gapctl.games.data import take_rows
from keras_gapctl.games.evaluator import create_fixed_batch
from keras_gapctl.utils import images as image_utils
from keras_gapctl.utils.arrays import to_array

_IMAGE_COUNT, _POINT_COUNT, _PAIR_COUNT, _WAVEFORM_COUNT = 64, 1024, 12, 8
_MIN_WAVEFORM_LENGTH = 128  # of a vector; a shorter one is taken for a point


def draw_model_samples(model: keras.Model, first_batch: Any) -> Image | None:
    """Draws an `AdversarialModel`'s samples, for fixed noise and `first_batch`'s conditions."""
    evaluator = model.meter.evaluator
    if not isinstance(model.game, games.GanGame):
        batch = create_fixed_batch(first_batch, "picture")
        with model.averaged():
            pair = evaluator.call_game(model.game.samples, batch, {}, training=False)
        return None if pair is None else draw_samples(to_array(pair[1]), to_array(pair[0]))
    nets = evaluator.generator.models[0], evaluator.discriminator.models[0]
    mapping, latest = (
        model.game.map_inputs(*nets, *(*batch, None)[:2])
        for batch in (first_batch, model.meter.batch)
    )
    real, is_paired = to_array(mapping.real), isinstance(model.game, games.Paired)
    is_image = image_utils.has_image_shape(real.shape[1:])
    count = _IMAGE_COUNT if is_image or _is_waveform(real) else _POINT_COUNT
    rows = np.resize(np.arange(len(real)), count)
    conditions = take_rows(keras.tree.map_structure(to_array, mapping.conditions), rows)
    generated = model.generate(count, conditions)
    if is_paired:
        return draw_samples(generated, real[rows], list(conditions.values()))
    return draw_samples(generated, to_array(latest.real))


def draw_samples(
    generated: np.ndarray, real: np.ndarray | None = None, inputs: Sequence[np.ndarray] = ()
) -> Image:
    """With `inputs`, each row of `real` is the target of that row of `generated`."""
    if _is_waveform(generated):
        return _draw_waveforms(generated, real)
    if not image_utils.has_image_shape(generated.shape[1:]):
        return image_utils.draw_scatter_plot(generated, real)
    if inputs and real is not None:
        return _draw_pairs([column[:_PAIR_COUNT] for column in (*inputs, generated, real)])
    return image_utils.draw_image_grid(
        generated[:_IMAGE_COUNT], *_get_value_range(generated if real is None else real)
    )


def _is_waveform(samples: np.ndarray) -> bool:
    if samples.ndim == 2:
        return samples.shape[1] >= _MIN_WAVEFORM_LENGTH
    is_image = image_utils.has_image_shape(samples.shape[1:])
    return samples.ndim == 3 and samples.shape[1] > 1 and not is_image


def _draw_waveforms(generated: np.ndarray, real: np.ndarray | None) -> Image:
    """Each row has a sample's first channel in orange, over a real one in grey."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((8, 8))
    rows = figure.subplots(_WAVEFORM_COUNT, sharex=True, sharey=True)
    for samples, colour in (real, "silver"), (generated, "darkorange"):
        for axes, sample in zip(rows, () if samples is None else samples, strict=False):
            axes.plot(sample.reshape(len(sample), -1)[:, 0], colour, linewidth=1)
    figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    return open_image(file).convert("RGB")


def _draw_pairs(columns: list[np.ndarray]) -> Image:
    """Each tile is one pair's inputs, output and target, from left to right."""
    target, panels = columns[-1], []
    for images in (column for column in columns if image_utils.is_image_shape(column.shape[1:])):
        low, high = _get_value_range(target if images is columns[-2] else images)
        panel = (images.reshape(*images.shape[:3], -1)[..., :3] - low) / (high - low)
        for axis in (1, 2):  # nearest-neighbour resize to the target's size
            size = target.shape[axis]
            panel = panel.take(np.arange(size) * panel.shape[axis] // size, axis)
        panels.append(np.broadcast_to(panel, (*panel.shape[:3], 3)))
    return image_utils.draw_image_grid(np.concatenate(panels, 2), 0, 1)


def _get_value_range(images: Any) -> tuple[float, float]:
    low, high = np.nan_to_num([images.min(), images.max()])
    return low, max(high, low + 1e-6)
