"""The nets of the held-out tasks. No tuning task has their architectures or activations."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_gapctl.experiments.quality.architectures import Shape, build_sequential_players
from keras_gapctl.nets import LATENT_DIM, Players, build_batch_norm


def build_mixer_gan(shape: Shape, width: int = 48, patch_size: int = 7) -> Players:
    """An MLP-Mixer block with GELU and layer normalisation in each net."""
    grid = shape[0] // patch_size, shape[1] // patch_size
    token_count = math.prod(grid)

    def apply_mlp(x: Any) -> Any:
        return layers.Dense(x.shape[-1])(layers.Dense(2 * x.shape[-1], "gelu")(x))

    def mix_tokens(x: Any) -> Any:
        transposed = layers.Permute((2, 1))(layers.LayerNormalization()(x))
        x += layers.Permute((2, 1))(apply_mlp(transposed))
        return x + apply_mlp(layers.LayerNormalization()(x))

    noise, sample = keras.Input((LATENT_DIM,)), keras.Input(tuple(shape))
    x = layers.Reshape((token_count, width))(layers.Dense(token_count * width)(noise))
    x = layers.Reshape((*grid, width))(mix_tokens(x))
    x = layers.Conv2DTranspose(shape[2], patch_size, patch_size, activation="tanh")(x)
    y = layers.Reshape((token_count, width))(layers.Conv2D(width, patch_size, patch_size)(sample))
    logit = layers.Dense(1)(layers.Flatten()(mix_tokens(y)))
    return keras.Model(noise, x), keras.Model(sample, logit)


def build_elu_gan(shape: Shape, filters: int = 16) -> Players:
    """After BEGAN's decoder and encoder: 3x3 convolutions, ELU, and no normalisation."""
    base_shape = shape[0] // 8, shape[1] // 8, 2 * filters
    up, down = [layers.Dense(math.prod(base_shape)), layers.Reshape(base_shape)], []
    for count in (2 * filters, 2 * filters, filters):
        up += [layers.Conv2D(count, 3, 1, "same", activation="elu"), layers.UpSampling2D()]
    up.append(layers.Conv2D(shape[2], 3, 1, "same", activation="tanh"))
    for count in (filters // 2, filters, 2 * filters):
        down += [layers.Conv2D(count, 3, 1, "same", activation="elu"), layers.AveragePooling2D(2)]
    return build_sequential_players(shape, up, [*down, layers.Flatten(), layers.Dense(1)])


def build_gated_gan(shape: Shape, filters: int = 16) -> Players:
    """After FastGAN's gated linear units, against a discriminator with group normalisation."""
    base_shape = shape[0] // 8, shape[1] // 8, 4 * filters
    up, down = [layers.Dense(math.prod(base_shape)), layers.Reshape(base_shape)], []
    for count in (4 * filters, 2 * filters):
        up += [build_batch_norm(), layers.Activation("glu"), layers.UpSampling2D()]
        up.append(layers.Conv2D(count, 3, 1, "same", use_bias=False))
    up += [build_batch_norm(), layers.Activation("glu")]
    up.append(layers.Conv2DTranspose(shape[2], 4, 2, "same", activation="tanh"))
    for count in (filters, 2 * filters, 4 * filters):
        down += [layers.Conv2D(count, 4, 2, "same"), layers.GroupNormalization(4)]
        down.append(layers.PReLU("zeros", shared_axes=(1, 2)))
    return build_sequential_players(shape, up, [*down, layers.Flatten(), layers.Dense(1)])


def build_coordinate_gan(shape: Shape, width: int = 32) -> Players:
    """After CIPS: one sine MLP for every pixel, against a dense discriminator with softplus."""
    coordinates = np.stack(
        np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[:2]), indexing="ij"), -1
    )
    frequencies = np.random.default_rng(0).normal(0, 4, (2, width))
    noise, sample = keras.Input((LATENT_DIM,)), keras.Input(tuple(shape))
    style, x = layers.Dense(128, "softplus")(noise), (coordinates @ frequencies).astype("float32")
    for units in (width, width):
        phase = layers.Reshape((1, 1, width))(layers.Dense(width)(style))
        x = layers.Dense(units)(ops.sin(phase + x))
    x = layers.Dense(shape[2], "tanh")(ops.sin(x))
    y = layers.Dense(128, "softplus")(layers.Dense(128, "softplus")(layers.Flatten()(sample)))
    return keras.Model(noise, x), keras.Model(sample, layers.Dense(1)(y))


def build_film_gan(shape: Shape, width: int = 128, classes: int = 10) -> Players:
    """Residual MLPs with Mish and RMS normalisation, conditioned on the class by FiLM."""

    def build_net(first_input: Any, output_size: int, activation: str | None) -> tuple[Any, Any]:
        label = keras.Input((), dtype="int32")
        x = layers.Dense(width)(layers.Flatten()(first_input))
        for _ in range(2):
            scale, shift = (layers.Embedding(classes, width)(label) for _ in range(2))
            x += layers.Dense(width, "mish")(layers.RMSNormalization()(x) * (1 + scale) + shift)
        return [first_input, label], layers.Dense(output_size, activation)(x)

    inputs, x = build_net(keras.Input((LATENT_DIM,)), math.prod(shape), "tanh")
    generator = keras.Model(inputs, layers.Reshape(tuple(shape))(x))
    return generator, keras.Model(*build_net(keras.Input(tuple(shape)), 1, None))


def build_wavegan(shape: Shape, filters: int = 16) -> Players:
    """After WaveGAN: long 1-D kernels of stride 4, here with SELU."""
    base_shape = shape[0] // 64, 4 * filters
    up = [layers.Dense(math.prod(base_shape), "selu"), layers.Reshape(base_shape)]
    for count, activation in (2 * filters, "selu"), (filters, "selu"), (shape[1], "tanh"):
        up.append(layers.Conv1DTranspose(count, 16, 4, "same", activation=activation))
    down = [layers.Conv1D(n * filters, 16, 4, "same", activation="selu") for n in (1, 2, 4)]
    return build_sequential_players(shape, up, [*down, layers.Flatten(), layers.Dense(1)])
