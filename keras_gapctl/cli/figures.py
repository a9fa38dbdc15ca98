"""The command's images: generated samples beside real ones, with the classes named."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from keras_gapctl.cli.classes import format_captions
from keras_gapctl.utils import images as image_utils

_PANEL_WIDTH, _MARGIN, _TEXT_SIZE, _MAX_CAPTION_LENGTH = 768, 16, 20, 28
_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
_MAX_LINES, _MAX_CHANNELS = 40, 6
_COLOURS = matplotlib.color_sequences["tab20"][::2] + matplotlib.color_sequences["tab20"][1::2]


class LabelledSamples(NamedTuple):
    """Samples, and the class number of each. Without classes, every label is 0."""

    samples: np.ndarray
    labels: np.ndarray


Panels = Mapping[str, LabelledSamples]
"""By title, from left to right."""


def draw_image_sheet(panels: Panels, names: Sequence[str], low: float, high: float) -> Image.Image:
    """A band of rows for each class. All panels hold as many images of it as the first."""
    first = next(iter(panels.values()))
    shown, counts = np.unique(first.labels, return_counts=True)
    rows_each = max(round(counts.max() / math.sqrt(len(first.labels))), 1)
    columns = math.ceil(counts.max() / rows_each)
    slots = max(columns, 4, len(shown) / 4)  # few images, or a tall sheet, must not grow huge
    zoom = max(round(_PANEL_WIDTH / slots / max(first.samples.shape[1:3])), 1)
    bands = [
        [
            image_utils.tile_images(samples[labels == label], columns, low, high, zoom)
            for samples, labels in panels.values()
        ]
        for label in shown
    ]
    font, texts = ImageFont.truetype(_FONT, _TEXT_SIZE), _truncate_captions(names)
    indent = math.ceil(max(font.getlength(texts[at]) for at in shown)) + _MARGIN if texts else 0
    panel_width = bands[0][0].width + _MARGIN
    lefts = [_MARGIN + indent + panel_width * index for index in range(len(panels) + 1)]
    heights = [max(band[0].height, _TEXT_SIZE) + _MARGIN // 4 for band in bands]
    tops = np.cumsum([2 * _MARGIN + _TEXT_SIZE, *heights]).tolist()

    sheet = Image.new("RGB", (lefts[-1], tops[-1] + _MARGIN), "white")
    draw = ImageDraw.Draw(sheet)
    for left, title in zip(lefts, panels, strict=False):
        draw.text((left, _MARGIN), title, "black", font)
    for top, label, band in zip(tops, shown, bands, strict=False):
        if texts:
            draw.text((_MARGIN, top + band[0].height // 2), texts[label], "black", font, "lm")
        for left, part in zip(lefts, band, strict=False):
            part = part.convert("RGBA")
            sheet.paste(part, (left, top), part)
    return sheet


def draw_chart(panels: Panels, names: Sequence[str]) -> Image.Image:
    """Series as lines, and any other data as points, with a colour for each class."""
    last = list(panels.values())[-1].samples
    is_series = last.ndim == 3 and last.shape[1] > 1
    rows = min(last.shape[2], _MAX_CHANNELS) if is_series else 1
    figure = Figure((7.5 * len(panels) + 1.5, max(7, 2 * rows)), dpi=100, layout="constrained")
    grid = figure.subplots(rows, len(panels), sharex=True, sharey="row", squeeze=False)
    for axes, (title, drawn) in zip(grid.T, panels.items(), strict=True):
        axes[0].set_title(title)
        if is_series:
            _plot_series(axes, drawn)
        else:
            _plot_points(axes[0], drawn, _find_varying_features(last))
    texts = _truncate_captions(names)
    shown = np.unique(next(iter(panels.values())).labels)
    if texts and len(shown) <= len(_COLOURS):
        marks = [grid[0, 0].plot([], [], "o", color=_get_colour(label))[0] for label in shown]
        legend = figure.legend(marks, [texts[label] for label in shown], loc="outside right upper")
        for text in legend.get_texts():
            text.set_parse_math(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file)


def _plot_series(axes: np.ndarray, drawn: LabelledSamples) -> None:
    for row in np.unique(np.linspace(0, len(drawn.labels) - 1, _MAX_LINES, dtype=int)):
        for channel, plot in enumerate(axes):
            plot.plot(
                drawn.samples[row, :, channel], color=_get_colour(drawn.labels[row]), alpha=0.5
            )
            plot.set_ylabel(f"feature {channel}")
    axes[-1].set_xlabel("step")


def _plot_points(plot: Axes, drawn: LabelledSamples, features: list[int]) -> None:
    values = drawn.samples.reshape(len(drawn.samples), -1)[:, features]
    plot.set_xlabel(f"feature {features[0]}")
    if len(features) == 1:
        shown = np.unique(drawn.labels)
        by_class = [values[drawn.labels == label, 0] for label in shown]
        plot.hist(by_class, 50, stacked=True, color=list(map(_get_colour, shown)))
        return
    plot.scatter(
        values[:, 0], values[:, 1], 8, list(map(_get_colour, drawn.labels)), alpha=0.5, linewidths=0
    )
    plot.set_ylabel(f"feature {features[1]}")


def _find_varying_features(samples: np.ndarray) -> list[int]:
    flat = samples.reshape(len(samples), -1)
    return np.flatnonzero((flat != flat[0]).any(axis=0))[:2].tolist() or [0]


def _get_colour(label: int) -> str:
    return to_hex(_COLOURS[label % len(_COLOURS)])


def _truncate_captions(names: Sequence[str]) -> list[str]:
    return [
        text if len(text) <= _MAX_CAPTION_LENGTH else f"{text[: _MAX_CAPTION_LENGTH - 1]}…"
        for text in format_captions(names)
    ]
