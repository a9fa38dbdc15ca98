"""Trains under a distribution strategy, in a subprocess, and prints the results."""

import json
import sys

import tensorflow as tf

if sys.argv[1] == "mirrored":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

import keras
import numpy as np
from keras import ops
from support import DATA, fit, gan, players, stateful_players

import keras_gapctl as gapctl
from keras_gapctl.games import Point


class MeanGame(gapctl.Game):
    """One SGD step at rate 1 moves the players by the mean of the data and of the noise."""

    def payoff(self, generator, discriminator, batch):
        noise = batch.normal((1,))
        return -generator(noise) * ops.mean(batch.x) + discriminator(noise) * ops.mean(noise)


def train_one_step(data):
    model = gan(
        (Point(0.0), Point(0.0)), lambda: keras.optimizers.SGD(1.0), game=MeanGame(), probe=None
    )
    model.train_on_batch(data)
    return [float(player.position.numpy()) for player in (model.generator, model.discriminator)]


def compute_synchronized_loss(last):
    generator, critic = players(last=last)
    norm = keras.layers.BatchNormalization(synchronized=True)
    critic = keras.Sequential([keras.Input((2,)), critic.layers[0], norm, critic.layers[1]])
    return gan((generator, critic), probe=None).train_on_batch(DATA[:8])[1]


single_replica = train_one_step(DATA[:4])  # the first replica's shard
with strategy.scope():
    all_replicas = train_one_step(DATA[:8])
    losses_by_activation = [
        compute_synchronized_loss(last) for last in (None, "sigmoid") if sys.argv[1] == "mirrored"
    ]
    model = gan(stateful_players(), compile={"steps_per_execution": 4})
callbacks = gapctl.SaddleGapController(), gapctl.Dashboard(sys.argv[2])
history = fit(model, DATA[:75], *callbacks, epochs=3)
copies = [weight.value.values for weight in model.weights]
result = {
    "single_replica": single_replica,
    "all_replicas": all_replicas,
    "losses_by_activation": losses_by_activation,
    "history": history,
    "steps": int(model.generator_optimizer.iterations.numpy()),
    "weights": [np.ravel(weight.numpy()).tolist() for weight in model.generator.weights],
    "copies": len(copies[0]),
    "copies_agree": all(np.array_equal(copy[0], copy[-1]) for copy in copies),
}
print(json.dumps(result))
