"""Optimistic Adam."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.compat.optimizers import get_adam_slots


@keras.saving.register_keras_serializable("gapctl")
class OptimisticAdam(keras.optimizers.Adam):
    """θ ← θ - 2η·r_t + η·r_(t-1), where r is Adam's normalised step.

    Anticipating the opponent's next move damps the rotation that makes plain steps spiral
    outwards, for one more slot and no extra gradient. It takes Adam's arguments.
    """

    def build(self, var_list: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(var_list)
            self.previous_steps = self.add_optimizer_variables(var_list, "previous_step")

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        index, momentum, velocity, peak = get_adam_slots(self, variable)
        previous = self.previous_steps[index]
        self.assign_add(momentum, (gradient - momentum) * (1 - self.beta_1))
        self.assign_add(velocity, (ops.square(gradient) - velocity) * (1 - self.beta_2))
        if self.amsgrad:
            self.assign(peak, ops.maximum(peak, velocity))
            velocity = peak
        count = ops.cast(self.iterations + 1, variable.dtype)
        size = ops.sqrt(velocity / (1 - ops.power(self.beta_2, count))) + self.epsilon
        step = momentum / (1 - ops.power(self.beta_1, count)) / size
        self.assign_sub(variable, ops.cast(learning_rate, variable.dtype) * (2 * step - previous))
        self.assign(previous, step)
