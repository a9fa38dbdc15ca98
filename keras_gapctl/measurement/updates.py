"""Turns an optimizer's recorded updates into the readings of the critical-rate laws."""

import math
from typing import Any

import numpy as np

from keras_gapctl.laws.critical.records import StepReading
from keras_gapctl.optimizers.interceptor import UpdateInterceptor, UpdateRecord
from keras_gapctl.optimizers.sketch import compute_update_ratio
from keras_gapctl.optimizers.stability import get_momentum, is_adaptive


class UpdateMeter:
    """Reads the records of one `UpdateInterceptor`.

    Args:
        momentum_limit: The most momentum that the updates are run with, if there is a limit.
    """

    def __init__(self, interceptor: UpdateInterceptor, momentum_limit: float | None = None) -> None:
        self._sketch, self._minimises = interceptor.sketch, interceptor.records_gradient
        self._is_adaptive = is_adaptive(interceptor.player.optimizer)
        limit = math.inf if momentum_limit is None else momentum_limit
        self._momentum = min(get_momentum(interceptor.player.optimizer), limit)
        self._kernels = kernels = self._sketch.kernel_indices
        # The last layer holds no features to erase, and under SGD the loss shows its instability.
        if self._minimises and (len(kernels) > 1 or not self._is_adaptive):
            self._kernels = kernels[:-1]
        counts = np.array(self._sketch.counts)
        shares = np.isin(np.arange(len(counts)), self._kernels) / max(len(self._kernels), 1)
        self._activity_weights = np.repeat(shares / np.maximum(counts, 1), counts).astype("float32")

    def create_reading(
        self, record: UpdateRecord, loss: float, previous: Any, gradient: Any
    ) -> StepReading:
        """Reads one step's `record`.

        `previous` is the sketch of the update before, or 0 if there was none. `gradient` is the
        mean of those that the update has accumulated.
        """
        weights, update = record.weights, record.update
        if not self._minimises:  # known only up to the rate, and to Adam's preconditioner
            gradient = self._momentum * previous - update
        pairs = (weights, weights), (update, update), (previous, previous), (update, previous)
        products = np.empty((6, len(update)), update.dtype)
        for row, factors in enumerate([*pairs, (gradient, update), (gradient, previous)]):
            np.multiply(*factors, out=products[row])
        dots = self._sketch.estimate_sums(products)
        weight_dot, update_dot, previous_dot, overlap, loss_change, undone = dots.sum(1).tolist()
        weight_dots, update_dots = dots[:2, self._kernels]
        return StepReading(
            rate=float(record.applied_rate),
            loss=loss,
            update_norm=math.sqrt(update_dot),
            weight_norm=math.sqrt(weight_dot),
            projection=overlap / previous_dot if previous_dot else 0.0,
            gain=-loss_change,
            undone=undone,
            momentum=self._momentum,
            minimises=self._minimises,
            # Including the update in the norm bounds the ratio of weights that start at zero.
            stride=compute_update_ratio(
                np.sqrt(update_dots), np.sqrt(weight_dots + update_dots), True
            ),
            adaptive=self._is_adaptive,
            active=float((record.gradient != 0) @ self._activity_weights)
            if self._minimises
            else 1.0,
        )
