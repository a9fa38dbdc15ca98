"""Measures the part of a generator's gradient that does not come through a discriminator."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.games.evaluator import LossEvaluator, create_fixed_batch
from keras_gapctl.measurement.custom_step.game import StepGame

_MIN_SHARE = 0.1  # of the whole gradient's norm; a smaller term is a regularizer of a plain GAN

Gradient = list[np.ndarray]


def compute_supervised_gradients(
    evaluator: LossEvaluator, game: StepGame, batches: Sequence[Any]
) -> tuple[float, list[Gradient]]:
    """Returns that part's mean loss, and its gradient on each of two batches."""
    loss = game.compute_constant_score_loss
    results = [_compute_gradient(evaluator, x, loss, n) for n, x in enumerate(batches)]
    return statistics.fmean(loss for loss, _ in results), [gradient for _, gradient in results]


def has_supervised_loss(
    evaluator: LossEvaluator, game: StepGame, first_batch: Any, gradients: Sequence[Gradient]
) -> bool:
    """Whether that part is large, and depends on the data as a weight penalty does not."""
    first, second = gradients
    change = np.linalg.norm(np.concatenate(first) - np.concatenate(second))
    size = np.linalg.norm(np.concatenate(first))
    if not change > 1e-4 * size:
        return False
    whole = _compute_gradient(evaluator, first_batch, game.generator_loss, 0)[1]
    return bool(size > _MIN_SHARE * np.linalg.norm(np.concatenate(whole)))


def measure_agreement(evaluator: LossEvaluator, gradients: Sequence[Gradient]) -> float:
    """Returns the cosine between that part on two batches, as the median over the kernels.

    It is near 1 while the generator has much to learn, and near 0 once only noise is left.
    """
    first, second = gradients
    is_kernel = [len(variable.shape) > 1 for variable in evaluator.generator.variables]
    cosines = [
        a @ b / norm
        for a, b, counts in zip(first, second, is_kernel, strict=True)
        if (counts or not any(is_kernel))
        and 0 < (norm := np.linalg.norm(a) * np.linalg.norm(b)) < np.inf
    ]
    return float(np.median(cosines or [0.0]))


def _compute_gradient(
    evaluator: LossEvaluator, data: Any, loss: Any, index: int
) -> tuple[float, Gradient]:
    """Runs eagerly: it is needed too seldom to repay a trace."""
    batch, net = create_fixed_batch(data, f"supervised {index}"), evaluator.generator

    def compute(weights: list[Tensor]) -> tuple[Tensor, None]:
        return evaluator.call_game(loss, batch, {net: weights}), None

    value, gradients = backend.fetch(backend.value_and_grad(compute, net.read_weights())[::2])
    return float(value), [np.ravel(x).astype(float) for x in gradients]
