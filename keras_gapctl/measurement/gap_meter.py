"""`GapMeter`: the probe for a training loop that has no controller."""

from typing import Any

import numpy as np

from keras_gapctl import backend
from keras_gapctl.games.data import as_batch
from keras_gapctl.laws.saddle.records import Reading
from keras_gapctl.measurement.meter import IntervalMeter
from keras_gapctl.optimizers.sketch import Sketch


class GapMeter(IntervalMeter):
    """Measures the saddle gap in any training loop.

        meter = gapctl.GapMeter(generator, discriminator)
        for batch in data:
            generator_loss, discriminator_loss = my_step(batch)
            if meter.record(batch, generator_loss, discriminator_loss):
                reading = meter.read(generator_rate, discriminator_rate)

    Args:
        generator, discriminator, game, probe: As for `AdversarialModel`.
    """

    _previous_weights: list[np.ndarray] | None = None

    def record(self, batch: Any, generator_loss: float, discriminator_loss: float) -> bool:
        """Notes one training step.

        Args:
            batch: The step's data: `x` or `(x, y)`.
            generator_loss, discriminator_loss: The step's losses.

        Returns:
            Whether a measurement interval is complete, so that `read` is due.
        """
        if self.batch is None:
            self.prepare(as_batch(batch))
            self._sketches = [Sketch(net.variables) for net in self.evaluator.nets]
        self.add_batch(batch)
        self.add_losses(
            self.state.step - 1, batch, [float(generator_loss), float(discriminator_loss)]
        )
        if self.steps_to_reading == 1:
            self._previous_weights = self._sample_weights()
        return self.steps_to_reading == 0

    def read(self, generator_rate: float, discriminator_rate: float) -> Reading:
        """Probes on the last two batches, and starts a new measurement interval.

        Args:
            generator_rate, discriminator_rate: The learning rates of the last step.

        Returns:
            The interval's `Reading`, which a law takes.
        """
        pending, weights = self.end_interval(), self._sample_weights()
        norms: list[list[Any]] = [[], []]
        for index, previous in enumerate(self._previous_weights or ()):
            variables = self.evaluator.nets[index].variables
            norms[index].append(
                self._sketches[index].estimate_kernel_norms(weights[index] - previous, variables)
            )
        self._previous_weights = weights if self.steps_to_reading == 1 else None
        pending = pending._replace(results=backend.fetch(pending.results))
        return self.complete_reading(pending, (generator_rate, discriminator_rate), norms)

    def _sample_weights(self) -> list[np.ndarray]:
        sample = lambda: [sketch.sample_weights() for sketch in self._sketches]  # noqa: E731
        return backend.fetch(self.compiler.call("sketch", sample))
