"""One image file as upright 8-bit pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

# Pillow may lack a HEIC decoder. Such photos then get an error, and are not left out in silence.
SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".heif", ".png", ".tga", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".pnm", ".ppm"}


class ImageInfo(NamedTuple):
    """The properties of a file that decide how its directory is decoded.

    Attributes:
        small_size: Its upright width and height, if neither is above `max_size`.
        max_16_bit_value: Its largest value, if it has 16 bits.
    """

    small_size: tuple[int, int] | None
    max_16_bit_value: int | None


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a TIFF into memory, and scrambles one with an EXIF rotation.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except (OSError, RuntimeError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        raise ValueError(
            f"Cannot read the image {path} ({'unknown format' if unknown else error}). "
            "Convert, replace or remove it."
        ) from error


def inspect_image(path: Path, max_size: int) -> ImageInfo:
    with open_image(path) as image:
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            problem = (
                "has 32-bit or signed pixels, so it does not say which value is white. Save the "
                "images with 8 or 16 unsigned bits, or together in a .npy file."
            )
        elif image.format == "TIFF" and _is_stack(image):
            problem = "is a stack of images. Save each page as a file, or all in a .npy file."
        else:
            pixels = _read_16_bit_pixels(image, path)
            size = image.size if max(image.size) <= max_size else None
            if size and ExifTags.Base.Orientation in image.getexif():
                size = ImageOps.exif_transpose(image).size
            return ImageInfo(size, None if pixels is None else int(_drop_alpha(pixels).max()))
    raise ValueError(f"{path} {problem}")


def read_image(path: Path, size: tuple[int, int], bit_depth: int) -> np.ndarray:
    """RGB, cropped and resized to `size`. A 16-bit image uses its lowest `bit_depth` bits."""
    with open_image(path) as image:
        if (pixels := _read_16_bit_pixels(image, path)) is not None:
            levels = (pixels >> 8).astype(np.uint8)  # alpha always spans all 16 bits
            _drop_alpha(levels)[:] = _drop_alpha(pixels) >> (bit_depth - 8)
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            image = Image.fromarray(levels)
            image.getexif()[ExifTags.Base.Orientation] = orientation
        image = ImageOps.exif_transpose(image)
        # Transparent pixels hide arbitrary colours; show what a viewer would.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(ImageOps.fit(image.convert("RGB"), size))


def _read_16_bit_pixels(image: Any, path: Path) -> np.ndarray | None:
    """None for an 8-bit image. Pillow keeps only the high byte of a 16-bit colour image."""
    import imagecodecs  # only image files need it, so training on arrays runs without it

    if image.mode.startswith("I"):
        return np.asarray(image)
    if image.format == "PNG" and ";16" in image.tile[0].args:
        return imagecodecs.png_decode(path.read_bytes())
    tags = image.tag_v2 if image.format == "TIFF" and image.mode.startswith("RGB") else {}
    if 16 in tags.get(ExifTags.Base.BitsPerSample, ()):
        pixels = imagecodecs.tiff_decode(path.read_bytes())
        is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
        return np.moveaxis(pixels, 0, -1) if is_planar else pixels
    return None


def _drop_alpha(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :-1] if pixels.shape[2:] in ((2,), (4,)) else pixels


def _is_stack(image: Image.Image) -> bool:
    """A second page of another size is only a preview."""
    sizes = [page.size for page in islice(ImageSequence.Iterator(image), 2)]
    image.seek(0)
    return sizes[1:] == sizes[:1]
