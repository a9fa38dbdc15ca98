"""What a step costs, counted in the multiply-adds of dense and convolutional layers."""

import math

import keras
import numpy as np

from keras_gapctl import Probe


def count_multiply_adds(net: keras.Model) -> int:
    """Multiply-adds of one sample's forward pass."""
    total = 0
    for layer in net.layers:
        if hasattr(layer, "kernel"):
            transposed = isinstance(layer, keras.layers.Conv2DTranspose)
            positions = (layer.input if transposed else layer.output).shape[1:-1]
            total += math.prod(layer.kernel.shape) * math.prod(positions)
    return total


def compute_relative_cost(
    generator: keras.Model,
    discriminator: keras.Model,
    update: str,
    probe: Probe | None,
    steps: int = 1,
) -> float:
    """The cost of a step, where an alternating step with no probe costs 1.

    A backward pass costs one forward pass for the inputs' gradients and one for the weights'.
    """
    g, d = count_multiply_adds(generator), count_multiply_adds(discriminator)
    plain = 3 * g + 8 * d
    # Simultaneous gradients share the discriminator's forward pass on generated samples.
    cost: float = 2 * (3 * g + 7 * d) if update == "extragradient" else plain
    if probe:
        payoffs = 2 * (g + 2 * d)
        # Each best response ends with a pass to check its last step and a pass to score it.
        responses = probe.steps * (6 * d + 3 * g + 2 * d) + 2 * (2 * d + g + d)
        shared = g + 3 * d  # both responses start from the forward pass of the payoff
        # The interval multiplier rises by 1 after every 20 base intervals.
        multipliers = np.minimum(1 + np.arange(steps) // (20 * probe.every), probe.stretch)
        cost += (payoffs + responses - shared) * float(np.mean(1 / multipliers)) / probe.every
    return cost / plain
