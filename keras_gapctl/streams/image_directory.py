"""A directory of images as a lazy array."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from keras_gapctl.streams import decoding
from keras_gapctl.streams.image_search import find_images
from keras_gapctl.utils.images import infer_max_pixel_value

DEFAULT_IMAGE_SIZE = 64
_CACHE_BYTES, _CHUNK_BYTES = 2 * 2**30, 4 * 2**20


class ImageDirectory:
    """`uint8` images of one shape. Up to 2 GiB stay in memory; the rest are decoded when drawn.

    Every image is decoded once at the start, so that a corrupt one is reported before training.

    Args:
        path: The directory. docs/data.md says how its splits and classes are found.
        split: The split to read. "all" reads every image, with each subdirectory as a class.
        size: The side of the square that images are fitted to.
        max_count: Read only this many images.

    Attributes:
        root, paths: The directory whose subdirectories are the classes, and its image files.
        max_pixel_value: The value in this array that is scaled to 1.
        stored_max_pixel_value: The same value in the files' own units.
    """

    def __init__(
        self,
        path: Path,
        split: str = "train",
        size: int | None = None,
        max_count: int | None = None,
    ) -> None:
        self.root, paths = find_images(path, split)
        self.paths = paths = paths[:max_count]
        tops = [path.relative_to(self.root).parts[:-1][:1] for path in paths]
        self.class_names = tuple(sorted({top[0] for top in tops})) if all(tops) else ()
        number = {name: index for index, name in enumerate(self.class_names)}
        self.labels = np.array([number[top[0]] for top in tops]) if number else None

        infos = [decoding.inspect_image(path, 0 if size else DEFAULT_IMAGE_SIZE) for path in paths]
        sizes = {info.small_size for info in infos}
        shared = sizes.pop() if len(sizes) == 1 else None
        self._size = shared or (size or DEFAULT_IMAGE_SIZE,) * 2
        maxima = [info.max_16_bit_value for info in infos if info.max_16_bit_value is not None]
        # Cameras and microscopes store their 10, 12 or 14 bits unscaled.
        self._bit_depth = next(n for n in range(8, 17, 2) if max(maxima, default=0) < 2**n)

        max_value, has_colour = self._fill_cache()
        self.shape = (len(self), *self._size[::-1], 3 if has_colour else 1)
        self.max_pixel_value = self.stored_max_pixel_value = infer_max_pixel_value(max_value)
        if len(maxima) == len(paths) and 8 < self._bit_depth < 16:
            self.stored_max_pixel_value = 2**self._bit_depth - 1

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        indices = np.arange(len(self))[rows] if isinstance(rows, slice) else np.asarray(rows)
        cached = indices < len(self._cache)
        images = np.empty((len(indices), *self._cache.shape[1:]), np.uint8)
        images[cached] = self._cache[indices[cached]]
        if not cached.all():
            images[~cached] = self._decode(indices[~cached])
        return images[..., : self.shape[-1]]

    def _fill_cache(self) -> tuple[int, bool]:
        """Returns the largest value in any image, and whether any has colour."""
        image_bytes = 3 * self._size[0] * self._size[1]
        capacity, chunk_size = _CACHE_BYTES // image_bytes, max(_CHUNK_BYTES // image_bytes, 4)
        self._cache = np.empty((min(capacity, len(self)), *self._size[::-1], 3), np.uint8)
        max_value, has_colour = 0, False
        for start in range(0, len(self), chunk_size):
            images = self._decode(range(start, min(start + chunk_size, len(self))))
            max_value = max(max_value, int(images.max()))
            has_colour = has_colour or bool((images != images[..., :1]).any())
            self._cache[start : start + chunk_size] = images[: max(capacity - start, 0)]
        return max_value, has_colour

    def _decode(self, indices: range | np.ndarray) -> np.ndarray:
        def read(index: int) -> np.ndarray:
            return decoding.read_image(self.paths[index], self._size, self._bit_depth)

        with ThreadPoolExecutor(4) as pool:
            return np.stack(list(pool.map(read, indices)))
