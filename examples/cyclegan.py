"""Translate between bright and faint digits without pairs: four nets, and named loss terms.

python examples/cyclegan.py [STEPS]
"""

import sys

import keras
import numpy as np
from keras import layers, ops

import keras_gapctl as gapctl


class Cycle(gapctl.Game):
    """Generator n maps domain n to the other one, and critic n scores the result."""

    value, ceiling = -0.5, 0.0

    def payoff(self, generators, critics, batch):
        reals = batch.x, batch.y
        on_real = sum(ops.mean((critics[n](reals[1 - n]) - 1) ** 2) for n in (0, 1))
        on_fake = sum(ops.mean(critics[n](generators[n](reals[n])) ** 2) for n in (0, 1))
        return -(on_real + on_fake) / 2

    def generator_loss(self, generators, critics, batch):
        scores = (critics[n](generators[n](real)) for n, real in enumerate((batch.x, batch.y)))
        adversarial = sum(ops.mean((score - 1) ** 2) for score in scores)
        return {"fooling": adversarial, "cycle": self.supervised_loss(generators, critics, batch)}

    def supervised_loss(self, generators, critics, batch):
        return sum(
            10 * ops.mean(ops.abs(generators[1 - n](generators[n](real)) - real))
            for n, real in enumerate((batch.x, batch.y))
        )


def build_net(outputs):
    return keras.Sequential([keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(outputs)])


bright = gapctl.streams.load("digits").take(np.arange(1796))[0].reshape(-1, 64)
bright, faint = bright[:898], 0.3 * bright[898:]

model = gapctl.AdversarialModel(
    [build_net(64), build_net(64)], [build_net(1), build_net(1)], Cycle()
)
model.compile()
steps = int(sys.argv[1]) if sys.argv[1:] else 3000
model.fit(bright, faint, steps_per_epoch=steps, callbacks=[gapctl.SaddleGapController()])
translated, _ = model.predict([bright, faint], verbose=0)
print(f"Standard deviation: {translated.std():.2f} when translated, {faint.std():.2f} when faint")
