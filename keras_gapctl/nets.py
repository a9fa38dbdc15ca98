"""The MLP and DCGAN builders of `gapctl train` and of the benchmarks."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

Players = tuple[keras.Model, keras.Model]
LATENT_DIM = 64


def build_mlp_gan(
    shape: Sequence[int],
    classes: int = 0,
    activation: str | None = "tanh",
    *,
    widths: Sequence[int] = (),
    latent_dim: int = LATENT_DIM,
    hidden_activation: str | None = None,
) -> Players:
    """Builds a dense generator and a discriminator that mirrors it.

    Args:
        shape: The shape of one sample.
        classes: If not 0, both nets take an integer label as their second input.
        activation: The generator's output activation.
        widths: The generator's hidden layer sizes. By default there are two, sized by `shape`.
        latent_dim: The size of the noise input.
        hidden_activation: Replaces leaky ReLU in both nets.

    Returns:
        `(generator, discriminator)`. The discriminator returns a logit.
    """
    widths = widths or ((256, 512) if math.prod(shape) > 256 else (128, 256))
    inputs, x = _build_generator_inputs(latent_dim, classes)
    for units in widths:
        x = _activate(layers.Dense(units)(x), hidden_activation)
    x = layers.Reshape(tuple(shape))(layers.Dense(math.prod(shape), activation)(x))
    generator = keras.Model(inputs, x, name="generator")

    sample = keras.Input(tuple(shape), name="sample")
    x = layers.Flatten()(sample)
    for units in reversed(widths):
        x = _activate(layers.Dense(units)(x), hidden_activation)
    return generator, _build_discriminator(sample, x, classes)


def build_dcgan(
    shape: Sequence[int],
    classes: int = 0,
    *,
    filters: int = 32,
    depth: int | None = None,
    batch_norm: tuple[bool, bool] = (True, True),
    stddev: float | None = 0.02,
    logit_stddev: float | None = None,
    hidden_activation: str | None = None,
) -> Players:
    """Builds the nets of the DCGAN paper, from 4x4 convolutions of stride 2.

    Args:
        shape: `(height, width, channels)` of one image.
        classes: If not 0, both nets take an integer label as their second input.
        filters: The filter count at the highest resolution. It doubles at most three times.
        depth: Convolutions in each net. The default downsamples to 4 to 7 pixels a side.
        batch_norm: Whether the generator and the discriminator have batch normalisation.
        stddev: Of the kernels' normal initializer; None for Keras' default initializer.
        logit_stddev: The same for the discriminator's output layer.
        hidden_activation: Replaces the generator's ReLU and the discriminator's leaky ReLU.

    Returns:
        `(generator, discriminator)`. Images are in [-1, 1], and the discriminator returns a logit.
    """
    height, width, channels = shape
    depth = depth or max(int(math.log2(max(height, width) / 4)), 1)
    widths = [filters * 2 ** min(level, 3) for level in range(depth)]
    base_shape = math.ceil(height / 2**depth), math.ceil(width / 2**depth), widths[-1]

    inputs, x = _build_generator_inputs(LATENT_DIM, classes)
    x = layers.Dense(math.prod(base_shape), kernel_initializer=_build_initializer(stddev))(x)
    x = layers.Reshape(base_shape)(x)
    for count in [*widths[-2::-1], channels]:
        x = build_batch_norm()(x) if batch_norm[0] else x
        x = layers.Activation(hidden_activation)(x) if hidden_activation else layers.ReLU()(x)
        initializer = _build_initializer(stddev)
        x = layers.Conv2DTranspose(count, 4, 2, "same", kernel_initializer=initializer)(x)
    if x.shape[1:3] != (height, width):
        x = layers.Cropping2D(((0, x.shape[1] - height), (0, x.shape[2] - width)))(x)
    generator = keras.Model(inputs, layers.Activation("tanh")(x), name="generator")

    x = sample = keras.Input(tuple(shape), name="sample")
    for level, count in enumerate(widths):
        x = layers.Conv2D(count, 4, 2, "same", kernel_initializer=_build_initializer(stddev))(x)
        x = _activate(build_batch_norm()(x) if level and batch_norm[1] else x, hidden_activation)
    return generator, _build_discriminator(sample, layers.Flatten()(x), classes, logit_stddev)


def mask_constant_features(generator: keras.Model, varies: np.ndarray) -> keras.Model:
    """Sets constant features to exactly 0, so that the discriminator cannot separate by them.

    Args:
        generator: A functional model.
        varies: A boolean mask that broadcasts against one sample; False for a constant feature.

    Returns:
        A model with the same inputs and weights.
    """
    outputs = layers.Rescaling(varies.astype(float).tolist())(generator.output)
    return keras.Model(generator.input, outputs, name=generator.name)


def build_batch_norm() -> keras.Layer:
    """Returns batch normalisation with momentum 0.9. Keras' 0.99 lags training by 100 steps."""
    return layers.BatchNormalization(momentum=0.9)


def _build_generator_inputs(latent_dim: int, classes: int) -> tuple[Any, Any]:
    """Returns the generator's inputs, and their concatenation."""
    noise = keras.Input((latent_dim,), name="noise")
    if not classes:
        return noise, noise
    label, embedding = _embed_label(classes, latent_dim // 4, stddev=1.0)  # the noise's scale
    return [noise, label], layers.Concatenate()([noise, embedding])


def _build_discriminator(
    sample: Any, features: Any, classes: int, stddev: float | None = None
) -> keras.Model:
    """With `classes`, it is the projection discriminator of Miyato and Koyama."""
    logit = layers.Dense(1, kernel_initializer=_build_initializer(stddev))(features)
    if not classes:
        return keras.Model(sample, logit, name="discriminator")
    label, embedding = _embed_label(classes, features.shape[1], features.shape[1] ** -0.5)
    logit += ops.sum(features * embedding, axis=1, keepdims=True)
    return keras.Model([sample, label], logit, name="discriminator")


def _embed_label(classes: int, size: int, stddev: float) -> tuple[Any, Any]:
    label, initializer = keras.Input((), dtype="int32", name="label"), _build_initializer(stddev)
    return label, layers.Embedding(classes, size, embeddings_initializer=initializer)(label)


def _build_initializer(stddev: float | None) -> Any:
    return "glorot_uniform" if stddev is None else keras.initializers.RandomNormal(stddev=stddev)


def _activate(x: Any, activation: str | None) -> Any:
    return (layers.Activation(activation) if activation else layers.LeakyReLU(0.2))(x)
