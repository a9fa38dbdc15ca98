"""Models whose generator has a supervised loss beside the adversarial one.

Each has a custom TensorFlow `train_step` on `(inputs, targets)`, and does not use this package.
"""

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_gapctl.experiments.custom_steps import update_weights
from keras_gapctl.experiments.quality.architectures import build_patch_discriminator

Shape = Sequence[int]


def compute_l1(targets: Any, outputs: Any) -> Any:
    return tf.reduce_mean(tf.abs(targets - outputs))


def compute_log_spectrogram(waveforms: Any) -> Any:
    """Returns 33 log-magnitudes for every 16 samples."""
    padded = tf.pad(waveforms[..., 0], [[0, 0], [24, 24]])
    return tf.math.log(tf.abs(tf.signal.stft(padded, 64, 16)) + 0.05)


def _compute_logistic_loss(real_logits: Any, fake_logits: Any) -> Any:
    return tf.reduce_mean(tf.nn.softplus(-real_logits) + tf.nn.softplus(fake_logits))


class PerceptualLoss:
    """L1 in pixels, plus L1 in the features of a frozen random convolutional net."""

    def __init__(self) -> None:
        self._kernels = [
            keras.initializers.HeNormal(seed)(shape)
            for seed, shape in enumerate([(4, 4, 3, 16), (4, 4, 16, 16)])
        ]

    def __call__(self, targets: Any, outputs: Any) -> Any:
        loss = compute_l1(targets, outputs)
        for kernel in self._kernels:
            targets, outputs = (
                tf.nn.relu(tf.nn.conv2d(x, kernel, 2, "SAME")) for x in (targets, outputs)
            )
            loss += compute_l1(targets, outputs)
        return loss


class CompositeGan(keras.Model):
    """By default, a step updates the discriminator and then the generator, with logistic losses.

    Attributes:
        supervised_loss: Maps `(targets, outputs)` to the task's own error.
    """

    learning_rate, beta_1, adversarial_weight = 2e-4, 0.5, 1.0

    def __init__(self, generator: keras.Model, discriminator: Any, supervised_loss: Any) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.supervised_loss = supervised_loss
        self.step_counter = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.compile()
        self.g_optimizer = keras.optimizers.Adam(self.learning_rate, self.beta_1)
        self.d_optimizer = keras.optimizers.Adam(self.learning_rate, self.beta_1)

    def get_adversarial_factor(self) -> Any:
        """Returns the factor on both adversarial losses at this step."""
        return 1.0

    def train_step(self, data: Any) -> dict[str, Any]:
        inputs, targets = data
        factor, outputs = self.get_adversarial_factor(), self.generator(inputs, training=True)
        with tf.GradientTape() as tape:
            logits = [self.discriminator(x, training=True) for x in (targets, outputs)]
            d_loss = factor * _compute_logistic_loss(*logits)
        update_weights(tape, d_loss, self.discriminator, self.d_optimizer)
        with tf.GradientTape() as tape:
            outputs = self.generator(inputs, training=True)
            error = self.supervised_loss(targets, outputs)
            adversarial = tf.reduce_mean(
                tf.nn.softplus(-self.discriminator(outputs, training=True))
            )
            g_loss = error + factor * self.adversarial_weight * adversarial
        update_weights(tape, g_loss, self.generator, self.g_optimizer)
        self.step_counter.assign_add(1)
        return {"d_loss": d_loss, "g_loss": g_loss, "error": error}


class DenseAutoencoder(CompositeGan):
    """Both adversarial losses are multiplied by 0 until `start_step`."""

    learning_rate, beta_1, adversarial_weight, start_step = 1e-3, 0.9, 0.01, 600

    def __init__(self, shape: Shape) -> None:
        def build_mlp(*outputs: keras.Layer) -> keras.Model:
            hidden = [layers.Flatten(), layers.Dense(128, "leaky_relu")]
            return keras.Sequential([keras.Input(shape), *hidden, *outputs])

        decoder = layers.Dense(128, "leaky_relu"), layers.Dense(math.prod(shape), "tanh")
        generator = build_mlp(layers.Dense(16), *decoder, layers.Reshape(shape))
        super().__init__(generator, build_mlp(layers.Dense(1)), compute_l1)

    def get_adversarial_factor(self) -> Any:
        return tf.cast(self.step_counter >= self.start_step, tf.float32)


class VectorQuantizer(keras.Layer):
    """Replaces each vector by its nearest code, with a straight-through gradient."""

    def build(self, shape: Shape) -> None:
        self.codebook = self.add_weight((256, shape[-1]), keras.initializers.RandomNormal(0, 0.3))

    def call(self, x: Any) -> Any:
        scores = 2 * tf.matmul(x, self.codebook, transpose_b=True)
        indices = tf.argmax(scores - tf.reduce_sum(tf.square(self.codebook), 1), -1)
        codes = tf.gather(self.codebook, indices)
        self.add_loss(tf.reduce_mean(tf.square(codes - tf.stop_gradient(x))))
        self.add_loss(0.25 * tf.reduce_mean(tf.square(tf.stop_gradient(codes) - x)))
        return x + tf.stop_gradient(codes - x)


class VqGan(CompositeGan):
    """A hinge patch discriminator is updated, under `tf.cond`, from `start_step` on."""

    learning_rate, adversarial_weight, start_step = 1e-3, 0.1, 500

    def __init__(self, shape: Shape) -> None:
        encoder = [layers.Conv2D(n, 4, 2, "same", activation="silu") for n in (16, 32)]
        bottleneck = [layers.Conv2D(4, 1), VectorQuantizer()]
        decoder = [
            layers.Conv2D(32, 3, 1, "same", activation="silu"),
            layers.Conv2DTranspose(16, 4, 2, "same", activation="silu"),
            layers.Conv2DTranspose(shape[2], 4, 2, "same"),
        ]
        generator = keras.Sequential([keras.Input(shape), *encoder, *bottleneck, *decoder])
        super().__init__(generator, build_patch_discriminator(shape), PerceptualLoss())
        self.d_optimizer.build(self.discriminator.trainable_weights)  # not possible in a branch

    def train_step(self, data: Any) -> dict[str, Any]:
        inputs, targets = data
        has_started = self.step_counter >= self.start_step
        with tf.GradientTape() as tape:
            outputs = self.generator(inputs, training=True)
            error = self.supervised_loss(targets, outputs)
            adversarial = -tf.reduce_mean(self.discriminator(outputs, training=True))
            weight = self.adversarial_weight * tf.cast(has_started, tf.float32)
            g_loss = error + sum(self.generator.losses) + weight * adversarial
        update_weights(tape, g_loss, self.generator, self.g_optimizer)

        def update_discriminator() -> Any:
            with tf.GradientTape() as tape:
                real, fake = (self.discriminator(x, training=True) for x in (targets, outputs))
                loss = tf.reduce_mean(tf.nn.relu(1 - real) + tf.nn.relu(1 + fake)) / 2
            update_weights(tape, loss, self.discriminator, self.d_optimizer)
            return loss

        d_loss = tf.cond(has_started, update_discriminator, lambda: 0.0)
        self.step_counter.assign_add(1)
        return {"d_loss": d_loss, "g_loss": g_loss, "error": error}


class SuperResolution(CompositeGan):
    """Doubles the resolution, with Real-ESRGAN's learning rate and adversarial weight."""

    learning_rate, beta_1, adversarial_weight = 1e-4, 0.9, 0.1

    def __init__(self, shape: Shape) -> None:
        inputs = keras.Input((shape[0] // 2, shape[1] // 2, shape[2]))
        x = layers.Conv2D(16, 3, 1, "same", activation="leaky_relu")(inputs)
        x += layers.Conv2D(16, 3, 1, "same", activation="leaky_relu")(x)
        outputs = layers.Conv2DTranspose(shape[2], 4, 2, "same")(x) + layers.UpSampling2D()(inputs)
        generator = keras.Model(inputs, outputs)
        super().__init__(generator, build_patch_discriminator(shape), PerceptualLoss())


class Inpainting(CompositeGan):
    """One encoder is part of both players, and both optimizers update it."""

    adversarial_weight = 0.1

    def __init__(self, shape: Shape) -> None:
        hidden = [layers.Conv2D(n, 4, 2, "same", activation="leaky_relu") for n in (8, 16)]
        features = [layers.Flatten(), layers.Dense(64, "leaky_relu")]
        encoder = keras.Sequential([keras.Input(shape), *hidden, *features])
        base_shape = shape[0] // 4, shape[1] // 4, 16
        decoder = [
            layers.Dense(math.prod(base_shape), "leaky_relu"),
            layers.Reshape(base_shape),
            layers.Conv2DTranspose(8, 4, 2, "same", activation="leaky_relu"),
            layers.Conv2DTranspose(shape[2], 4, 2, "same", activation="tanh"),
        ]
        head = [layers.Dense(64, "leaky_relu"), layers.Dense(1)]
        generator = keras.Sequential([keras.Input(shape), encoder, *decoder])
        discriminator = keras.Sequential([keras.Input(shape), encoder, *head])
        super().__init__(generator, discriminator, compute_l1)


class Vocoder(CompositeGan):
    """Spectrogram to waveform, with HiFi-GAN's losses and three discriminators at three scales."""

    beta_1 = 0.8

    def __init__(self, shape: Shape) -> None:
        hidden = [layers.Conv1D(32, 5, 1, "same", activation="leaky_relu")]
        hidden += [
            layers.Conv1DTranspose(16, 8, 4, "same", activation="leaky_relu") for _ in range(2)
        ]
        output = layers.Conv1D(1, 7, 1, "same", activation="tanh")
        generator = keras.Sequential([keras.Input((shape[0] // 16, 33)), *hidden, output])

        def build_discriminator(scale: int) -> keras.Model:
            waveform = keras.Input(shape)
            pooled = layers.AveragePooling1D(scale)(waveform)
            first = layers.Conv1D(8, 15, 2, "same", activation="leaky_relu")(pooled)
            second = layers.Conv1D(16, 9, 4, "same", activation="leaky_relu")(first)
            return keras.Model(waveform, [first, second, layers.Conv1D(1, 3, 1, "same")(second)])

        def compute_spectral_loss(*waveforms: Any) -> Any:
            return compute_l1(*map(compute_log_spectrogram, waveforms))

        super().__init__(
            generator, list(map(build_discriminator, (1, 2, 4))), compute_spectral_loss
        )

    def train_step(self, data: Any) -> dict[str, Any]:
        inputs, targets = data
        outputs, d_loss = self.generator(inputs, training=True), 0.0
        with tf.GradientTape() as tape:
            for net in self.discriminator:
                real, fake = (net(x, training=True)[-1] for x in (targets, outputs))
                d_loss += tf.reduce_mean(tf.square(real - 1) + tf.square(fake))
        weights = [weight for net in self.discriminator for weight in net.trainable_weights]
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            outputs = self.generator(inputs, training=True)
            error = self.supervised_loss(targets, outputs)
            g_loss = 45 * error
            for net in self.discriminator:
                real, fake = (net(x, training=True) for x in (targets, outputs))
                g_loss += tf.reduce_mean(tf.square(fake[-1] - 1))
                g_loss += 2 * sum(map(compute_l1, real[:-1], fake[:-1]))
        update_weights(tape, g_loss, self.generator, self.g_optimizer)
        return {"d_loss": d_loss, "g_loss": g_loss, "error": error}
