"""A 2-D convolution and its gradients, from forward channels-last convolutions and products alone.

XLA has fast CPU code for that one form. It converts the others to it, but not inside a loop.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.kernels.bilinear import Bilinear
from keras_gapctl.backend.kernels.dense import Dense

Padding = Sequence[tuple[int, int]]
"""Zeros to add before and after, on each of the two axes. A negative number crops."""

_UNPADDED = ((0, 0), (0, 0))
_FEW_CHANNELS = 8  # too few to fill a vector register
_CACHED_NUMBERS = 2**18
_LEAST_PATCHES = 512
_MOST_PATCH_NUMBERS, _MOST_TAPS = 2**24, 64  # for memory, and for the time to compile


class Axis(NamedTuple):
    """How a window slides along `size` inputs."""

    size: int
    window: int
    stride: int
    same: bool

    @property
    def positions(self) -> int:
        return (self.size - (1 if self.same else self.window)) // self.stride + 1

    @property
    def padding(self) -> tuple[int, int]:
        total = (self.positions - 1) * self.stride + self.window - self.size
        before = max(total, 0) // 2
        return before, total - before


class Convolution(Bilinear):
    def __init__(self, rows: Axis, columns: Axis) -> None:
        self._axes = rows, columns
        self._strides = rows.stride, columns.stride
        self._padding = rows.padding, columns.padding
        # With each stride's pixels moved into the channels, such a convolution has stride 1.
        self._tiles = self._strides != (1, 1) and all(a.window % a.stride == 0 for a in self._axes)

    def outputs(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self._tiles and kernel.shape[2] < _FEW_CHANNELS:
            return _convolve(self._fold(_pad(inputs, self._padding)), self._fold_kernel(kernel))
        return _convolve(inputs, kernel, self._padding, self._strides)

    def inputs(self, kernel: Tensor, outputs: Tensor) -> Tensor:
        if self._tiles:
            folded = self._fold_kernel(kernel)
            full = [(taps - 1, taps - 1) for taps in folded.shape[:2]]
            padded = self._unfold(_convolve(outputs, _turn(folded), full))
            return _pad(padded, [(-before, -after) for before, after in self._padding])
        phases = itertools.product(*map(range, self._strides))
        parts = [self._inputs_in_phase(kernel, outputs, phase) for phase in phases]
        rows, columns = self._axes
        return self._unfold(ops.concatenate(parts, -1))[:, : rows.size, : columns.size]

    def kernel(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        rows, columns = self._axes
        channels, filters = inputs.shape[3], outputs.shape[3]
        taps, positions = rows.window * columns.window, rows.positions * columns.positions
        patch = taps * channels
        patches = max(_CACHED_NUMBERS // patch, _LEAST_PATCHES)
        small = taps <= _MOST_TAPS and patch * positions <= _MOST_PATCH_NUMBERS
        total = _sum_in_chunks(
            self._by_patches if small and channels >= _FEW_CHANNELS else self._by_correlation,
            (inputs, outputs),
            most=patches // positions,
            shape=(filters, patch),
        )
        return ops.reshape(ops.transpose(total), (rows.window, columns.window, channels, filters))

    def _inputs_in_phase(self, kernel: Tensor, outputs: Tensor, phase: Sequence[int]) -> Tensor:
        """The pixels at one offset within the strides. Only some of the kernel's taps meet them."""
        taps, padding, lengths = [], [], []
        for axis, offset in zip(self._axes, phase, strict=True):
            lead, first = divmod(offset + axis.padding[0], axis.stride)
            count = len(range(first, axis.window, axis.stride))
            taps.append(slice(first, None, axis.stride))
            lengths.append(math.ceil(axis.size / axis.stride))
            padding.append((count - 1 - lead, lengths[-1] - axis.positions + lead))
        part = kernel[taps[0], taps[1]]
        if 0 in part.shape:
            return ops.zeros((outputs.shape[0], *lengths, kernel.shape[2]), outputs.dtype)
        return _convolve(outputs, _turn(part), padding)

    def _by_correlation(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The kernel's gradient as `(filters, patch)`, with the batch in place of the channels."""
        images, window = ops.transpose(inputs, (3, 1, 2, 0)), ops.transpose(outputs, (1, 2, 0, 3))
        gradient = _convolve(images, window, self._padding, dilations=self._strides)
        return ops.reshape(ops.transpose(gradient, (3, 1, 2, 0)), (outputs.shape[3], -1))

    def _by_patches(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The same, as a product with a row for each position of the window."""
        padded = _pad(inputs, self._padding)
        taps = [
            [slice(i, i + (a.positions - 1) * a.stride + 1, a.stride) for i in range(a.window)]
            for a in self._axes
        ]
        patches = ops.concatenate([padded[:, i, j] for i, j in itertools.product(*taps)], -1)
        return Dense().kernel(*(ops.reshape(t, (-1, t.shape[3])) for t in (outputs, patches)))

    def _fold(self, images: Tensor) -> Tensor:
        (count, height, width, _), (down, across) = images.shape, self._strides
        tiles = ops.reshape(images, (count, height // down, down, width // across, -1))
        tiles = ops.transpose(tiles, (0, 1, 3, 2, 4))
        return ops.reshape(tiles, (*tiles.shape[:3], -1))

    def _fold_kernel(self, kernel: Tensor) -> Tensor:
        folded = self._fold(ops.reshape(kernel, (1, *kernel.shape[:2], -1)))
        return ops.reshape(folded, (*folded.shape[1:3], -1, kernel.shape[3]))

    def _unfold(self, tiles: Tensor) -> Tensor:
        (count, height, width, _), (down, across) = tiles.shape, self._strides
        images = ops.transpose(
            ops.reshape(tiles, (count, height, width, down, -1)), (0, 1, 3, 2, 4)
        )
        return ops.reshape(images, (count, height * down, width * across, -1))


def _sum_in_chunks(
    function: Callable[..., Tensor], batches: Sequence[Tensor], most: int, shape: Sequence[int]
) -> Tensor:
    """Sum `function` over equal chunks of up to `most` samples, whose copies stay in the cache."""
    count = batches[0].shape[0]
    size = max(size for size in range(1, max(most, 1) + 1) if count % size == 0)
    if size == count:
        return function(*batches)
    stacks = [ops.reshape(batch, (-1, size, *batch.shape[1:])) for batch in batches]
    return ops.fori_loop(
        0,
        count // size,
        lambda index, total: total + function(*(backend.gather(s, index) for s in stacks)),
        ops.zeros(shape, batches[0].dtype),
    )


def _turn(kernel: Tensor) -> Tensor:
    """The kernel of the convolution that leads back."""
    return ops.transpose(kernel[::-1, ::-1], (0, 1, 3, 2))


def _pad(images: Tensor, padding: Padding) -> Tensor:
    added = [(max(before, 0), max(after, 0)) for before, after in padding]
    rows, columns = (slice(max(-before, 0), min(after, 0) or None) for before, after in padding)
    return ops.pad(images, [(0, 0), *added, (0, 0)])[:, rows, columns]


def _convolve(
    images: Tensor,
    kernel: Tensor,
    padding: Padding = _UNPADDED,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
) -> Tensor:
    if min(map(min, padding)) < 0:
        images, padding = _pad(images, padding), _UNPADDED
    return backend.convolve(images, kernel, padding, strides, dilations)
