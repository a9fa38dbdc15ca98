"""A GAN whose training step changes from one iteration to the next, as real programs' do."""

from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from keras import layers


@dataclass(frozen=True)
class Features:
    """`start_step` delays the discriminator's updates, and `loss_start_step` both losses."""

    start_step: int = 0
    loss_start_step: int = 0
    generator_interval: int = 1
    discriminator_repeats: int = 1
    penalty_interval: int = 0
    has_separate_penalty: bool = True
    has_schedule: bool = False
    has_shared_layer: bool = False
    accumulation_steps: int | None = None


def run_if(condition, if_true, if_false=lambda: tf.zeros(())):
    if tf.is_tensor(condition):
        return tf.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


class ChangingGan(keras.Model):
    def __init__(self, features=Features(), seed=0, **compile_options):
        super().__init__()
        keras.utils.set_random_seed(seed)
        self.features, encoder = features, layers.Dense(8, "tanh")
        other = encoder if features.has_shared_layer else layers.Dense(8, "tanh")
        self.generator = keras.Sequential([keras.Input((2,)), encoder, layers.Dense(2)])
        self.discriminator = keras.Sequential([keras.Input((2,)), other, layers.Dense(1)])
        self.seed_generator = keras.random.SeedGenerator(1)
        self.counter = self.add_weight((), "zeros", "int32", trainable=False)
        rate = keras.optimizers.schedules.CosineDecay(2e-3, 99) if features.has_schedule else 2e-3
        self.g_optimizer, self.d_optimizer = (
            keras.optimizers.Adam(rate, gradient_accumulation_steps=features.accumulation_steps)
            for _ in range(2)
        )
        self.g_optimizer.build(self.generator.trainable_weights)
        self.d_optimizer.build(self.discriminator.trainable_weights)
        self.compile(None, **compile_options)

    def train_step(self, real):
        loss = self.run_step(real, tf.identity(self.counter.value))
        self.counter.assign_add(1)
        return {"loss": loss}

    def run_step(self, real, index):
        features, noise = self.features, keras.random.normal((8, 2), seed=self.seed_generator)
        weight = tf.cast(index >= features.loss_start_step, tf.float32)
        is_penalized = features.penalty_interval and index % features.penalty_interval == 0

        def compute_penalty():
            with tf.GradientTape() as tape:
                tape.watch(samples := tf.convert_to_tensor(real))
                scores = self.discriminator(samples)
            return 1000 * tf.reduce_mean(tape.gradient(scores, samples) ** 2)

        def compute_discriminator_loss():
            on_real, on_fake = map(self.discriminator, (real, self.generator(noise)))
            loss = weight * tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
            return (
                loss
                if features.has_separate_penalty
                else loss + run_if(is_penalized, compute_penalty)
            )

        def compute_generator_loss():
            fake = self.generator(noise)
            adversarial = tf.reduce_mean(tf.nn.softplus(-self.discriminator(fake)))
            return weight * adversarial + 1e-3 * tf.reduce_mean(fake**2)

        def update_discriminator(compute_loss=compute_discriminator_loss):
            return minimize(compute_loss, self.discriminator, self.d_optimizer)

        for _ in range(features.discriminator_repeats):
            loss = run_if(
                features.start_step == 0 or index >= features.start_step, update_discriminator
            )
        if features.has_separate_penalty:
            run_if(is_penalized, lambda: update_discriminator(lambda: 1e-6 * compute_penalty()))
        is_due = features.generator_interval == 1 or (index + 1) % features.generator_interval == 0
        run_if(is_due, lambda: minimize(compute_generator_loss, self.generator, self.g_optimizer))
        return loss

    def flatten_state(self):
        parts = [*self.weights, *self.g_optimizer.variables, *self.d_optimizer.variables]
        return np.concatenate([np.ravel(part.numpy()) for part in parts])


def minimize(compute_loss, net, optimizer):
    with tf.GradientTape() as tape:
        loss = compute_loss()
    optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
    return loss
