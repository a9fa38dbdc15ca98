"""Net presets for the docs, tests and benchmarks. Each returns `(generator, discriminator)`."""

from collections.abc import Sequence

import keras
from keras import layers

from keras_gapctl.nets import Players, build_dcgan, build_mlp_gan


def mlp(
    shape: Sequence[int], width: float = 1.0, classes: int = 0, activation: str | None = "tanh"
) -> Players:
    """Hidden layers of 256 and 512 units times `width`."""
    widths = round(256 * width), round(512 * width)
    return build_mlp_gan(shape, classes, activation, widths=widths)


def toy(width: int = 128, depth: int = 2, latent: int = 8) -> Players:
    """An MLP for two-dimensional data."""
    return build_mlp_gan((2,), activation=None, widths=[width] * depth, latent_dim=latent)


def dcgan(shape: Sequence[int], filters: int = 32, depth: int | None = None) -> Players:
    """A DCGAN with Keras' default initializer, and batch normalisation in the generator only."""
    return build_dcgan(shape, filters=filters, depth=depth, batch_norm=(True, False), stddev=None)


def recurrent(shape: Sequence[int], units: int = 32) -> Players:
    """A GRU in each net, for series of shape `(steps, features)`. There is noise for each step."""
    noise, sample = keras.Input((shape[0], 8)), keras.Input(tuple(shape))
    fake = layers.Dense(shape[1], "tanh")(layers.GRU(units, return_sequences=True)(noise))
    return keras.Model(noise, fake), keras.Model(sample, layers.Dense(1)(layers.GRU(units)(sample)))
