"""GANs as users write them: `keras.Model` subclasses with a custom `train_step`.

They follow keras.io's examples, and do not use this package. TensorFlow only.
"""

from typing import Any

import keras
import tensorflow as tf

_bce = keras.losses.BinaryCrossentropy()
_bce_of_logits = keras.losses.BinaryCrossentropy(from_logits=True)


def update_weights(tape: Any, loss: Any, net: keras.Model, optimizer: Any) -> None:
    gradients = tape.gradient(loss, net.trainable_weights)
    optimizer.apply_gradients(zip(gradients, net.trainable_weights, strict=True))


def build_adam() -> keras.optimizers.Optimizer:
    return keras.optimizers.Adam(2e-4, 0.5)


class CustomGan(keras.Model):
    """Two nets, two optimizers and two running means."""

    def __init__(self, generator: keras.Model, discriminator: keras.Model) -> None:
        super().__init__()
        self.generator, self.discriminator = generator, discriminator
        self.seeds = keras.random.SeedGenerator(1337)
        self.d_mean, self.g_mean = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")
        self.compile()
        self.d_optimizer, self.g_optimizer = build_adam(), build_adam()

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [self.d_mean, self.g_mean]

    def sample_noise(self, batch: Any) -> Any:
        shape = tf.shape(batch)[0], self.generator.inputs[0].shape[1]
        return keras.random.normal(shape, seed=self.seeds)

    def update_metrics(self, d_loss: Any, g_loss: Any) -> dict[str, Any]:
        self.d_mean.update_state(d_loss)
        self.g_mean.update_state(g_loss)
        return {metric.name: metric.result() for metric in self.metrics}


class Dcgan(CustomGan):
    """Real samples are labelled 0, labels are noisy, and real and fake samples share a batch."""

    def train_step(self, data: Any) -> dict[str, Any]:
        real = keras.utils.unpack_x_y_sample_weight(data)[0]
        ones = tf.ones((tf.shape(real)[0], 1))
        combined = tf.concat([self.generator(self.sample_noise(real)), real], 0)
        labels = tf.concat([ones, 0 * ones], 0)
        labels += 0.05 * tf.random.uniform(tf.shape(labels))
        with tf.GradientTape() as tape:
            d_loss = _bce(labels, self.discriminator(combined))
        update_weights(tape, d_loss, self.discriminator, self.d_optimizer)
        with tf.GradientTape() as tape:
            g_loss = _bce(0 * ones, self.discriminator(self.generator(self.sample_noise(real))))
        update_weights(tape, g_loss, self.generator, self.g_optimizer)
        return self.update_metrics(d_loss, g_loss)


class ConditionalGan(CustomGan):
    def train_step(self, data: Any) -> dict[str, Any]:
        real, classes = data
        ones = tf.ones((tf.shape(real)[0], 1))
        combined = tf.concat([self.generator([self.sample_noise(real), classes]), real], 0)
        with tf.GradientTape() as tape:
            scores = self.discriminator([combined, tf.concat([classes, classes], 0)])
            d_loss = _bce_of_logits(tf.concat([ones, 0 * ones], 0), scores)
        update_weights(tape, d_loss, self.discriminator, self.d_optimizer)
        with tf.GradientTape() as tape:
            fake = self.generator([self.sample_noise(real), classes])
            g_loss = _bce_of_logits(0 * ones, self.discriminator([fake, classes]))
        update_weights(tape, g_loss, self.generator, self.g_optimizer)
        return self.update_metrics(d_loss, g_loss)


class WganGp(CustomGan):
    critic_steps = 5

    def sample_noise(self, batch: Any) -> Any:
        return tf.random.normal((tf.shape(batch)[0], self.generator.inputs[0].shape[1]))

    def compute_penalty(self, real: Any, fake: Any) -> Any:
        alpha = tf.random.uniform((tf.shape(real)[0], *(1 for _ in real.shape[1:])))
        mix = real + alpha * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(mix)
            scores = self.discriminator(mix, training=True)
        gradients = tf.reshape(tape.gradient(scores, [mix])[0], (tf.shape(real)[0], -1))
        return tf.reduce_mean((tf.norm(gradients, axis=1) - 1) ** 2)

    def train_step(self, data: Any) -> dict[str, Any]:
        real = keras.utils.unpack_x_y_sample_weight(data)[0]
        for _ in range(self.critic_steps):
            with tf.GradientTape() as tape:
                fake = self.generator(self.sample_noise(real), training=True)
                scores = [self.discriminator(x, training=True) for x in (fake, real)]
                d_loss = tf.reduce_mean(scores[0] - scores[1]) + 10 * self.compute_penalty(
                    real, fake
                )
            update_weights(tape, d_loss, self.discriminator, self.d_optimizer)
        with tf.GradientTape() as tape:
            fake = self.generator(self.sample_noise(real), training=True)
            g_loss = -tf.reduce_mean(self.discriminator(fake, training=True))
        update_weights(tape, g_loss, self.generator, self.g_optimizer)
        return self.update_metrics(d_loss, g_loss)


class CycleGan(keras.Model):
    """Four nets, four optimizers and one persistent tape. Generator n outputs domain 1 - n."""

    def __init__(self, generators: list[keras.Model], critics: list[keras.Model]) -> None:
        super().__init__()
        self.generators, self.critics = generators, critics
        self.compile()
        self.net_optimizers = [build_adam() for _ in range(4)]

    def train_step(self, reals: Any) -> dict[str, Any]:
        losses = {}
        with tf.GradientTape(persistent=True) as tape:
            fakes = [self.generators[n](reals[n], training=True) for n in (0, 1)]
            for n, fake in enumerate(fakes):
                generator, critic = self.generators[n], self.critics[n]
                on_real, on_fake = (critic(x, training=True) for x in (reals[1 - n], fake))
                cycle = tf.abs(generator(fakes[1 - n], training=True) - reals[1 - n])
                identity = tf.abs(generator(reals[1 - n], training=True) - reals[1 - n])
                consistency = 10 * tf.reduce_mean(cycle) + 5 * tf.reduce_mean(identity)
                losses[f"g{n}_loss"] = tf.reduce_mean((on_fake - 1) ** 2) + consistency
                losses[f"d{n}_loss"] = tf.reduce_mean((on_real - 1) ** 2 + on_fake**2) / 2
        names, nets = ("g0", "g1", "d0", "d1"), (*self.generators, *self.critics)
        for name, net, optimizer in zip(names, nets, self.net_optimizers, strict=True):
            update_weights(tape, losses[f"{name}_loss"], net, optimizer)
        return losses
