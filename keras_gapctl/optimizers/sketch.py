"""A fixed random sample of a player's weights, which measures updates without copying them."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor

_PER_KERNEL = 128  # coordinates, which estimate an update's norm to about 10%
_DETAILED_TOTAL, _DETAILED_PER_TENSOR = 4096, 64


class Sketch:
    """Some coordinates of each of `variables`.

    Args:
        is_detailed: Whether all tensors are sampled, by size, for estimates of dot products.
            Otherwise only the kernels are, for estimates of norms.
    """

    def __init__(self, variables: Sequence[keras.Variable], is_detailed: bool = False) -> None:
        is_kernel = [len(variable.shape) > 1 for variable in variables]
        # Biases start at zero, so their relative updates count only if there is no kernel.
        kernels = [v for v, chosen in zip(variables, is_kernel, strict=True) if chosen] or variables
        self.variables = list(variables if is_detailed else kernels)
        self.kernel_indices = np.flatnonzero(
            np.isin(list(map(id, self.variables)), list(map(id, kernels)))
        )
        sizes, random = [math.prod(v.shape) for v in self.variables], np.random.default_rng(0)
        share = is_detailed * _DETAILED_TOTAL / sum(sizes)
        minimum = _DETAILED_PER_TENSOR if is_detailed else _PER_KERNEL
        self.counts = [min(size, max(math.ceil(share * size), minimum)) for size in sizes]
        self._indices = [
            np.sort(random.choice(size, count, replace=False)) if count < size else None
            for size, count in zip(sizes, self.counts, strict=True)
        ]
        self.size, self._starts = sum(self.counts), np.cumsum([0, *self.counts[:-1]])
        self._scales = sizes / np.maximum(self.counts, 1)

    def sample_weights(self) -> Tensor:
        return self.sample(list(map(backend.read_variable, self.variables)))

    def sample(self, tensors: Sequence[Any]) -> Tensor:
        """Returns the sketch of tensors shaped like `variables`. None stands for zeros."""
        return ops.concatenate(list(map(_gather, tensors, self._indices, self.counts)))

    def estimate_sums(self, sketches: np.ndarray) -> np.ndarray:
        """Estimates the sum of each whole tensor, along the last axis."""
        return np.add.reduceat(sketches, self._starts, -1) * self._scales

    def estimate_kernel_norms(self, sketch: np.ndarray, variables: Sequence[Any]) -> list[float]:
        """Returns a norm for each of `variables`, which is 0 unless that is a sampled kernel."""
        norms = np.sqrt(self.estimate_sums(np.square(sketch, dtype=float))).tolist()
        by_id = {id(self.variables[index]): norms[index] for index in self.kernel_indices}
        return [by_id.get(id(variable), 0.0) for variable in variables]


def compute_update_ratio(update_norms: Any, weight_norms: Any, rounds_down: bool = False) -> float:
    """Returns the median ‖Δθ‖ / ‖θ‖ over the tensors that moved, or 0 if none did."""
    ratios = [float(a / b) for a, b in zip(update_norms, weight_norms, strict=False) if a]
    return (statistics.median_low if rounds_down else statistics.median)(ratios or [0.0])


def _gather(tensor: Any, indices: np.ndarray | None, count: int) -> Tensor:
    if tensor is None:
        return ops.zeros(count, keras.config.floatx())
    flat = ops.reshape(ops.convert_to_tensor(tensor, sparse=False), [-1])
    return ops.cast(
        flat if indices is None else backend.gather(flat, indices), keras.config.floatx()
    )
