"""Samples as one canvas."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

_SIDE = 512
_SIGNATURE = "Software", "gapctl"
_MIN_STRIP_WIDTH = 8
MAX_PIXEL_VALUE = 255


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Whether samples of this shape are images."""
    return (len(shape) == 2 or (len(shape) == 3 and shape[-1] in (1, 3, 4))) and min(shape[:2]) > 1


def has_image_shape(shape: tuple[int, ...]) -> bool:
    """Like `is_image_shape`, but a narrow strip, such as 24 hours of 3 sensors, is a series."""
    is_strip = len(shape) == 2 and shape[0] != shape[1] and min(shape) < _MIN_STRIP_WIDTH
    return is_image_shape(shape) and not is_strip


def infer_max_pixel_value(max_value: int) -> int:
    """8-bit data whose `max_value` is in the lowest quarter of the range is masks or counts."""
    return MAX_PIXEL_VALUE if max_value > MAX_PIXEL_VALUE // 4 else max(max_value, 1)


def draw_image_grid(images: np.ndarray, low: float = -1.0, high: float = 1.0) -> Image.Image:
    """A square grid, with `low` as black and `high` as white."""
    canvas = tile_images(images, math.ceil(math.sqrt(len(images))), low, high)
    zoom = max(_SIDE // max(canvas.size), 1)
    return canvas.resize((canvas.width * zoom, canvas.height * zoom), Image.Resampling.NEAREST)


def tile_images(
    images: np.ndarray, columns: int, low: float, high: float, zoom: int = 1
) -> Image.Image:
    """Rows of `columns` images, enlarged by `zoom` and parted by thin lines."""
    images = images.reshape(*images.shape[:3], -1)
    levels = np.clip(np.nan_to_num((images - low) / (high - low or 1)), 0, 1) * 255
    pixels = levels.round().astype(np.uint8).repeat(zoom, 1).repeat(zoom, 2)
    spare = -len(images) % columns
    tiles = np.pad(pixels, ((0, spare), (0, 1), (0, 1), (0, 0)), constant_values=64)
    sheet = np.vstack([np.hstack(row) for row in tiles.reshape(-1, columns, *tiles.shape[1:])])
    return Image.fromarray(sheet.squeeze())


def save_signed_png(canvas: Image.Image, path: Path) -> None:
    """Save with a metadata tag that excludes the file from image data sets."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text(*_SIGNATURE)
    canvas.save(path, "PNG", pnginfo=notes)


def is_signed(image: Image.Image) -> bool:
    return _SIGNATURE in image.info.items()


def draw_scatter_plot(generated: np.ndarray, real: np.ndarray | None = None) -> Image.Image:
    """The first two coordinates: generated points in orange over real ones in grey."""
    layers = [(real, "silver", 5)] if real is not None else []
    layers.append((generated, "darkorange", 1))
    planes = [np.nan_to_num(_first_two(points)) for points, _, _ in layers]
    low, high = planes[0].min(axis=0), planes[0].max(axis=0)
    span = 1.3 * np.maximum(high - low, 1e-6)
    canvas = Image.new("RGB", (_SIDE, _SIDE), "white")
    draw = ImageDraw.Draw(canvas)
    for plane, (_, colour, radius) in zip(planes, layers, strict=True):
        positions = np.clip((plane - (low + high) / 2) / span * (1, -1) + 0.5, -1, 2) * _SIDE
        for position in positions.tolist():
            draw.circle(position, radius, colour)
    return canvas


def _first_two(points: np.ndarray) -> np.ndarray:
    flat = points.reshape(len(points), -1)
    return flat[:, [0, min(1, flat.shape[1] - 1)]]
