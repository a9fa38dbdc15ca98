"""The nets of the critical-rate benchmarks, each a function from an input to an output."""

import math
from typing import Any

import keras
from keras import layers, ops

from keras_gapctl.experiments.critical.data import CHARACTERS, WORDS


def linear(x: Any, outputs: int = 1, **options: Any) -> Any:
    return layers.Dense(outputs, **options)(layers.Flatten()(x))


def mlp(x: Any, widths: tuple[int, ...] = (64, 64), outputs: int = 1, **last: Any) -> Any:
    x = layers.Flatten()(x)
    for width in widths:
        x = layers.Dense(width, "relu")(x)
    return layers.Dense(outputs, **last)(x)


def smooth_mlp(x: Any) -> Any:
    """No unit of it can die."""
    return layers.Dense(1)(layers.Dense(64, "tanh")(layers.Dense(64, "silu")(x)))


def dropout_mlp(images: Any) -> Any:
    return mlp(layers.Dropout(0.2)(layers.Dense(96, "relu")(layers.Flatten()(images))), (48,), 10)


def lstm(images: Any) -> Any:
    return layers.Dense(10)(layers.LSTM(32)(_group_row_pairs(images)))


def frozen_base(images: Any) -> Any:
    """Fixed random features under a head that starts at zero, as a probe of a large net does."""
    features = layers.Dense(256, "relu", trainable=False)(layers.Flatten()(images))
    return layers.Dense(10, kernel_initializer="zeros")(features)


def zero_started_residual(images: Any, width: int = 48) -> Any:
    """Each branch and the head start at zero, as in Fixup."""
    x = layers.Dense(width)(layers.Flatten()(images))
    for _ in range(2):
        x += layers.Dense(width, kernel_initializer="zeros")(layers.Dense(width, "gelu")(x))
    return layers.Dense(10, kernel_initializer="zeros")(x)


def convnet(images: Any, filters: int = 8) -> Any:
    features = layers.Conv2D(filters, 3, 2, "same", activation="relu")(images)
    return linear(layers.Conv2D(2 * filters, 3, 2, "same", activation="relu")(features), 10)


def normalised_convnet(images: Any) -> Any:
    for filters in (16, 32, 64):
        images = layers.Conv2D(filters, 3, 2, "same", use_bias=False)(images)
        images = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(images))
    return linear(images, 10)


def transformer(images: Any) -> Any:
    tokens = _build_attention_block(
        _Positions()(layers.Dense(24)(_group_row_pairs(images))), causal=False
    )
    return layers.Dense(10)(layers.GlobalAveragePooling1D()(tokens))


def language_model(characters: Any) -> Any:
    tokens = _Positions()(layers.Embedding(CHARACTERS, 32)(characters))
    return layers.Dense(CHARACTERS)(_build_attention_block(tokens, causal=True))


def bag_of_words(words: Any) -> Any:
    vectors = layers.Embedding(WORDS, 16, mask_zero=True)(words)
    total = ops.sum(vectors * ops.cast(words > 0, "float32")[..., None], 1)
    return mlp(total, (16,), 2)


def autoencoder(images: Any) -> Any:
    return _build_decoder(mlp(images, (64,), 16), images)


def variational_autoencoder(images: Any) -> Any:
    return _build_decoder(_Sampling()(mlp(images, (64,), 16)), images)


def _build_decoder(code: Any, images: Any) -> Any:
    return mlp(code, (64,), math.prod(images.shape[1:]), activation="sigmoid")


def _group_row_pairs(images: Any) -> Any:
    return layers.Reshape((images.shape[1] // 2, -1))(images)


def _build_attention_block(tokens: Any, causal: bool) -> Any:
    width, normed = tokens.shape[-1], layers.LayerNormalization()(tokens)
    tokens += layers.MultiHeadAttention(2, width // 2)(normed, normed, use_causal_mask=causal)
    hidden = layers.Dense(2 * width, "relu")(layers.LayerNormalization()(tokens))
    return layers.LayerNormalization()(tokens + layers.Dense(width)(hidden))


class _Positions(layers.Layer):
    def build(self, shape: Any) -> None:
        self.code = self.add_weight(shape[1:], keras.initializers.RandomUniform(-0.5, 0.5))

    def call(self, tokens: Any) -> Any:
        return tokens + self.code


class _Sampling(layers.Layer):
    """Draws a code from means and log variances, and adds its divergence from the prior."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, moments: Any) -> Any:
        mean, log_variance = ops.split(moments, 2, -1)
        divergence = (ops.exp(log_variance) + ops.square(mean) - log_variance - 1) / 2
        self.add_loss(ops.mean(ops.sum(divergence, -1)))
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise
