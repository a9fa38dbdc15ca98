"""Bounded games whose exact gap is known, for testing probes, laws and optimizers."""

from typing import Any

import keras
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.games.base import Game
from keras_gapctl.games.batch import Batch
from keras_gapctl.games.view import NetView

_register = keras.saving.register_keras_serializable("gapctl")


@_register
class Point(keras.Model):
    """A player that returns one trainable scalar, `position`, whose initial value is `start`."""

    def __init__(self, start: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.position = self.add_weight((), keras.initializers.Constant(start), name="position")
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        return ops.copy(self.position)


@_register
class QuadraticSaddle(Game):
    """f = c·x²/2 + xy - c·y²/2 on [-1, 1]², where c is `curvature`.

    For c ≥ 1 the gap is (c + 1/c)(x² + y²)/2.
    """

    value = 0.0
    generator_bounds = discriminator_bounds = (-1.0, 1.0)

    def __init__(self, curvature: float = 1.0) -> None:
        self.curvature = curvature

    def payoff(self, generator: NetView, discriminator: NetView, batch: Batch) -> Tensor:
        x, y = generator(batch.x), discriminator(batch.x)
        return self.curvature * (x * x - y * y) / 2 + x * y


@_register
class Bilinear(QuadraticSaddle):
    """f = xy on [-1, 1]². The gap is |x| + |y|."""

    def __init__(self) -> None:
        super().__init__(curvature=0.0)
