"""The nets that only the speed benchmark uses."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_gapctl.experiments import nets
from keras_gapctl.nets import Players, build_batch_norm


def build_normalised_dcgan(shape: Sequence[int]) -> Players:
    """The discriminator has spectral normalisation, layer normalisation and dropout."""
    x = sample = keras.Input(tuple(shape))
    for count in (32, 64):
        x = layers.SpectralNormalization(layers.Conv2D(count, 4, 2, "same"))(x)
        x = layers.Dropout(0.1)(layers.LeakyReLU(0.2)(layers.LayerNormalization()(x)))
    return nets.dcgan(shape)[0], keras.Model(sample, layers.Dense(1)(layers.Flatten()(x)))


def build_full_sngan(shape: Sequence[int], filters: int = 128) -> Players:
    """The CIFAR-10 ResNets of Miyato et al.: 256 filters in the generator, 128 in the other."""
    noise = keras.Input((128,))
    x = layers.Reshape((4, 4, 2 * filters))(layers.Dense(32 * filters)(noise))
    for _ in range(3):
        y = layers.Conv2D(2 * filters, 3, 1, "same")(layers.UpSampling2D()(_normalise_relu(x)))
        y = layers.Conv2D(2 * filters, 3, 1, "same")(_normalise_relu(y))
        x = y + layers.UpSampling2D()(layers.Conv2D(2 * filters, 1)(x))
    image = layers.Conv2D(shape[2], 3, 1, "same", activation="tanh")(_normalise_relu(x))

    def build_convolution(size: int) -> Callable[[Any], Any]:
        return layers.SpectralNormalization(layers.Conv2D(filters, size, 1, "same"))

    x = sample = keras.Input(tuple(shape))
    for block in range(4):
        y = build_convolution(3)(layers.ReLU()(x) if block else x)
        y = build_convolution(3)(layers.ReLU()(y))
        x = layers.AveragePooling2D(2)(y + build_convolution(1)(x)) if block < 2 else x + y
    logit = layers.SpectralNormalization(layers.Dense(1))(ops.sum(layers.ReLU()(x), (1, 2)))
    return keras.Model(noise, image), keras.Model(sample, logit)


def build_classifier(shape: Sequence[int], filters: int = 64) -> keras.Model:
    """Returns a compiled ten-class ResNet with nine convolutions."""
    x = image = keras.Input(tuple(shape))
    for level in range(3):
        count = filters * 2**level
        x = y = _normalise_relu(layers.Conv2D(count, 3, 2 if level else 1, "same")(x))
        for _ in range(2):
            y = _normalise_relu(layers.Conv2D(count, 3, 1, "same")(y))
        x += y
    model = keras.Model(image, layers.Dense(10, dtype="float32")(layers.GlobalAvgPool2D()(x)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05, 0.9), loss)
    return model


def _normalise_relu(x: Any) -> Any:
    return layers.ReLU()(build_batch_norm()(x))
