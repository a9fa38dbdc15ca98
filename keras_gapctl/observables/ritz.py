"""The top curvature of the loss, by Lanczos on Hessian-vector products."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from keras import ops
from scipy.linalg import eigvalsh_tridiagonal

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.laws.critical.records import Sighting
from keras_gapctl.observables.base import Observer, Subject
from keras_gapctl.optimizers.stability import get_curvature_limit, get_preconditioner
from keras_gapctl.utils.validation import check_count


@dataclass(frozen=True)
class RitzValue:
    """The largest Ritz value λ of the batch's Hessian, preconditioned if the optimizer is Adam.

    Training is unstable if rate·λ > 2 for SGD, 2 + 2β with momentum, and (2 + 2β1) / (1 - β1) for
    Adam.

    Args:
        every: Updates between measurements.
        iterations: Lanczos iterations. Each costs two to three training steps.
    """

    every: int = 20
    iterations: int = 8

    def __post_init__(self) -> None:
        check_count("every", self.every)
        check_count("iterations", self.iterations)

    def watch(self, subject: Subject) -> Observer:
        limit = get_curvature_limit(subject.optimizer)
        product = subject.compile(partial(_multiply_hessian, subject))
        size = sum(math.prod(variable.shape) for variable in subject.network.trainable_weights)

        def observe(batch: Any, rate: float) -> Sighting:
            start = np.random.default_rng(0).standard_normal(size, np.float32)
            value = estimate_top_eigenvalue(
                lambda v: backend.fetch(product(batch, v)).copy(), start, self.iterations
            )
            return Sighting(value, rate * value / limit)

        return observe


def estimate_top_eigenvalue(
    product: Callable[[np.ndarray], np.ndarray], start: np.ndarray, iterations: int
) -> float:
    """Estimates a symmetric operator's top eigenvalue from below.

    No basis is kept: lost orthogonality only repeats Ritz values, and leaves the largest as it is.
    """
    vector, previous = start / np.linalg.norm(start), np.zeros_like(start)
    diagonal, off_diagonal = [], [0.0]
    for _ in range(iterations):
        image = product(vector)
        if not np.isfinite(image).all():
            return math.nan
        diagonal.append(float(vector @ image))
        image -= diagonal[-1] * vector + off_diagonal[-1] * previous
        off_diagonal.append(float(np.linalg.norm(image)))
        if off_diagonal[-1] <= 1e-6 * max(map(abs, diagonal)):
            break
        previous, vector = vector, image / off_diagonal[-1]
    return float(eigvalsh_tridiagonal(diagonal, off_diagonal[1:-1])[-1])


def _multiply_hessian(subject: Subject, batch: Any, vector: Tensor) -> Tensor:
    """√P·H·√P·vector, which is symmetric and has the eigenvalues of P·H."""
    variables = subject.network.trainable_weights
    roots = [get_preconditioner(subject.optimizer, variable) ** 0.5 for variable in variables]
    ends = np.cumsum([math.prod(variable.shape) for variable in variables]).tolist()
    direction = [
        root * ops.reshape(vector[start:end], variable.shape)
        for root, variable, start, end in zip(roots, variables, [0, *ends], ends, strict=False)
    ]

    def compute_directional_derivative(weights: list[Tensor]) -> tuple[Tensor, None]:
        gradients = backend.value_and_grad(lambda at: (subject.loss(at, batch), None), weights)[2]
        return sum(ops.sum(g * d) for g, d in zip(gradients, direction, strict=True)), None

    weights = list(map(backend.read_variable, variables))
    images = backend.value_and_grad(compute_directional_derivative, weights)[2]
    return ops.concatenate([ops.ravel(r * image) for r, image in zip(roots, images, strict=True)])
