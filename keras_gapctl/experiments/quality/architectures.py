"""Published architectures, narrowed for one CPU core."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_gapctl.nets import LATENT_DIM, Players, build_batch_norm

Shape = Sequence[int]


def build_sngan(shape: Shape, filters: int = 16) -> Players:
    """SNGAN's residual nets, with spectral normalisation in the discriminator."""
    noise = keras.Input((LATENT_DIM,))
    base_shape = shape[0] // 8, shape[1] // 8, 2 * filters
    x = layers.Reshape(base_shape)(layers.Dense(math.prod(base_shape))(noise))
    for count in (2 * filters, filters, filters // 2):
        y = layers.Conv2D(count, 3, padding="same")(layers.ReLU()(build_batch_norm()(x)))
        y = layers.ReLU()(build_batch_norm()(y))
        y = layers.Conv2D(count, 3, padding="same")(layers.UpSampling2D()(y))
        x = y + layers.UpSampling2D()(layers.Conv2D(count, 1)(x))
    x = layers.ReLU()(build_batch_norm()(x))
    generator = keras.Model(noise, layers.Conv2D(shape[2], 3, 1, "same", activation="tanh")(x))

    def convolve(x: Any, count: int, size: int, stride: int = 1) -> Any:
        return layers.SpectralNormalization(layers.Conv2D(count, size, stride, "same"))(x)

    x = sample = keras.Input(tuple(shape))
    for count in (filters, 2 * filters, 2 * filters):
        y = convolve(x if x is sample else layers.ReLU()(x), count, 4, 2)
        x = convolve(layers.ReLU()(y), count, 3) + convolve(x, count, 2, 2)
    x = ops.sum(layers.ReLU()(x), (1, 2))
    return generator, keras.Model(sample, layers.SpectralNormalization(layers.Dense(1))(x))


class Equalised(keras.Layer):
    """StyleGAN's dense layer: weights of stddev 1 / `lr_multiplier`, scaled in `call`."""

    def __init__(self, units: int, lr_multiplier: float = 1.0) -> None:
        super().__init__()
        self.units, self.lr_multiplier = units, lr_multiplier

    def build(self, shape: Shape) -> None:
        initializer = keras.initializers.RandomNormal(stddev=1 / self.lr_multiplier)
        self.kernel = self.add_weight((shape[-1], self.units), initializer)
        self.bias = self.add_weight((self.units,), "zeros")

    def call(self, x: Any) -> Any:
        gain = math.sqrt(2 / x.shape[-1])
        return self.lr_multiplier * (gain * ops.matmul(x, self.kernel) + self.bias)


def build_equalised_gan(shape: Shape, width: int = 128) -> Players:
    """Equalised layers, behind a mapping net that learns a hundred times more slowly."""
    mapping = _stack_layers(lambda: Equalised(LATENT_DIM, 0.01), _build_leaky_relu, 2)
    up = [
        *mapping,
        *_stack_layers(lambda: Equalised(width), _build_leaky_relu, 2),
        Equalised(math.prod(shape)),
    ]
    up += [layers.Activation("tanh"), layers.Reshape(tuple(shape))]
    down = [
        layers.Flatten(),
        *_stack_layers(lambda: Equalised(width), _build_leaky_relu, 2),
        Equalised(1),
    ]
    return build_sequential_players(shape, up, down)


def build_projection_gan(shape: Shape, filters: int = 16, classes: int = 10) -> Players:
    """A convolutional GAN whose discriminator projects its features onto the class's embedding."""
    noise, sample = keras.Input((LATENT_DIM,)), keras.Input(tuple(shape))
    condition, label = (keras.Input((), dtype="int32") for _ in range(2))
    base_shape = shape[0] // 4, shape[1] // 4, 2 * filters
    x = layers.Concatenate()([noise, layers.CategoryEncoding(classes, "one_hot")(condition)])
    x = layers.Reshape(base_shape)(_build_leaky_relu()(layers.Dense(math.prod(base_shape))(x)))
    x = _build_leaky_relu()(layers.Conv2DTranspose(filters, 4, 2, "same")(x))
    x = layers.Conv2DTranspose(shape[2], 4, 2, "same", activation="tanh")(x)
    y = sample
    for count in (filters, 2 * filters):
        y = _build_leaky_relu()(layers.Conv2D(count, 4, 2, "same")(y))
    y = _build_leaky_relu()(layers.Dense(64)(layers.Flatten()(y)))
    projection = ops.sum(y * layers.Embedding(classes, 64)(label), 1, keepdims=True)
    return keras.Model([noise, condition], x), keras.Model(
        [sample, label], layers.Dense(1)(y) + projection
    )


def build_pix2pix(shape: Shape, filters: int = 16) -> Players:
    """A U-Net from edges to a photograph, against a patch discriminator."""
    edges, photo = keras.Input((*shape[:2], 1), name="edges"), keras.Input(shape, name="photo")

    def downsample(x: Any, count: int, norm: bool = True) -> Any:
        x = layers.Conv2D(count, 4, 2, "same")(x)
        return _build_leaky_relu()(build_batch_norm()(x) if norm else x)

    x = downsample(edges, filters, norm=False)
    skips = [x, downsample(x, 2 * filters)]
    x = downsample(skips[1], 2 * filters)
    for skip in reversed(skips):
        x = build_batch_norm()(layers.Conv2DTranspose(skip.shape[3], 4, 2, "same")(x))
        x = layers.Concatenate()([layers.ReLU()(x), skip])
    x = layers.Conv2DTranspose(shape[2], 4, 2, "same", activation="tanh")(x)
    y = downsample(
        downsample(layers.Concatenate()([edges, photo]), filters, norm=False), 2 * filters
    )
    return keras.Model(edges, x), keras.Model([edges, photo], layers.Conv2D(1, 3)(y))


def build_thin_gan(shape: Shape, filters: int = 8) -> Players:
    """The shape of keras.io's DCGAN: deep, without normalisation, and ending in sigmoids."""
    base_shape = shape[0] // 4, shape[1] // 4, filters
    up = [layers.Dense(math.prod(base_shape)), layers.Reshape(base_shape)]
    up += _stack_layers(lambda: layers.Conv2DTranspose(filters, 4, 2, "same"), _build_leaky_relu, 2)
    up.append(layers.Conv2D(shape[2], 3, padding="same", activation="sigmoid"))
    down = []
    for count in (filters, 2 * filters, 2 * filters):
        down += [layers.Conv2D(count, 4, 2, "same"), _build_leaky_relu()]
    down += [layers.Flatten(), layers.Dropout(0.2), layers.Dense(1, "sigmoid")]
    return build_sequential_players(shape, up, down)


def build_batch_norm_mlp(shape: Shape, width: int = 128) -> Players:
    """Three dense layers with batch normalisation, against two without."""
    up: list[keras.Layer] = []
    for units in (width // 2, width, 2 * width):
        up += [layers.Dense(units), _build_leaky_relu(), build_batch_norm()]
    up += [layers.Dense(math.prod(shape), "tanh"), layers.Reshape(tuple(shape))]
    down = [
        layers.Flatten(),
        *_stack_layers(lambda: layers.Dense(width), _build_leaky_relu, 2),
        layers.Dense(1),
    ]
    return build_sequential_players(shape, up, down)


def build_dropout_mlp(shape: Shape, width: int = 96) -> Players:
    """After the first GAN: a generator of ReLUs, and dropout in the discriminator."""
    up = _stack_layers(lambda: layers.Dense(width), layers.ReLU, 2)
    up += [layers.Dense(math.prod(shape), "tanh"), layers.Reshape(tuple(shape))]
    down = _stack_layers(lambda: layers.Dense(width, "leaky_relu"), lambda: layers.Dropout(0.3), 2)
    return build_sequential_players(shape, up, [layers.Flatten(), *down, layers.Dense(1)])


def build_ctgan(shape: Shape, groups: Sequence[int], width: int = 64) -> Players:
    """After CTGAN: concatenating skip connections, and a softmax for each of the last `groups`."""
    x = noise = keras.Input((LATENT_DIM,))
    for _ in range(2):
        x = layers.Concatenate()([x, layers.ReLU()(build_batch_norm()(layers.Dense(width)(x)))])
    columns = [layers.Dense(shape[0] - sum(groups))(x)]
    columns += [layers.Dense(size, "softmax")(x) for size in groups]
    down = _stack_layers(
        lambda: layers.Dense(2 * width, "leaky_relu"), lambda: layers.Dropout(0.5), 2
    )
    critic = keras.Sequential([keras.Input(tuple(shape)), *down, layers.Dense(1)])
    return keras.Model(noise, layers.Concatenate()(columns)), critic


def build_patch_discriminator(shape: Shape, filters: int = 16) -> keras.Model:
    """Returns a discriminator with one logit for each 4x4 patch."""
    hidden = [layers.Conv2D(n * filters, 4, 2, "same", activation="leaky_relu") for n in (1, 2)]
    return keras.Sequential([keras.Input(tuple(shape)), *hidden, layers.Conv2D(1, 1)])


def build_sequential_players(shape: Shape, up: list, down: list) -> Players:
    return (
        keras.Sequential([keras.Input((LATENT_DIM,)), *up]),
        keras.Sequential([keras.Input(tuple(shape)), *down]),
    )


def _stack_layers(first: Callable, second: Callable, depth: int) -> list[keras.Layer]:
    return [build() for _ in range(depth) for build in (first, second)]


def _build_leaky_relu() -> keras.Layer:
    return layers.LeakyReLU(0.2)
