"""A custom `GradientTape` loop under the controller, without `fit`.

python examples/own_loop.py [STEPS]
"""

import itertools
import sys

import keras
import tensorflow as tf

import keras_gapctl as gapctl
from keras_gapctl.experiments import nets

generator, discriminator = players = nets.toy()
optimizers = [keras.optimizers.Adam(2e-4, beta_1=0.5) for _ in players]


@tf.function
def train_step(real):
    with tf.GradientTape(persistent=True) as tape:
        on_fake = discriminator(generator(tf.random.normal((len(real), 8))))
        generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
        discriminator_loss = tf.reduce_mean(
            tf.nn.softplus(-discriminator(real)) + tf.nn.softplus(on_fake)
        )
    losses = generator_loss, discriminator_loss
    for player, optimizer, loss in zip(players, optimizers, losses, strict=True):
        optimizer.apply(tape.gradient(loss, player.trainable_weights), player.trainable_weights)
    return losses


steps = int(sys.argv[1]) if sys.argv[1:] else 3000
with gapctl.ControlledLoop(train_step, log_dir="logs/own_loop") as step:
    for batch in itertools.islice(gapctl.streams.ring(), steps):
        step(batch)
