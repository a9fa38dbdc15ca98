"""A GAN with a custom `train_step`. Only the last line uses gapctl.

python examples/own_train_step.py [EPOCHS]
"""

import sys

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_gapctl as gapctl


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        dense = keras.layers.Dense
        self.generator = keras.Sequential([dense(128, "leaky_relu"), dense(64, "sigmoid")])
        self.critic = keras.Sequential([dense(128, "leaky_relu"), dense(1, "sigmoid")])
        self.adams = [keras.optimizers.Adam(2e-4, 0.5) for _ in range(2)]

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            on_fake = self.critic(self.generator(tf.random.normal((tf.shape(real)[0], 16))))
            g_loss = compute_loss(1, on_fake)
            d_loss = compute_loss(1, self.critic(real)) + compute_loss(0, on_fake)
        updates = zip((self.generator, self.critic), (g_loss, d_loss), self.adams, strict=True)
        for net, loss, adam in updates:
            adam.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return {"g_loss": g_loss, "d_loss": d_loss}


def compute_loss(label, scores):
    return keras.losses.BinaryCrossentropy()(label * tf.ones_like(scores), scores)


digits = load_digits().data.astype("float32") / 16
epochs = int(sys.argv[1]) if sys.argv[1:] else 100
gan = Gan()
gan.compile()
gan.fit(digits, batch_size=64, epochs=epochs, verbose=2, callbacks=[gapctl.SaddleGapController()])
