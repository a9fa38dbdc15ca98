"""The programs whose files are in core/saved. A release writes its own with `write_files`."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from support import DATA, fit, gan, players, stateful_players

import keras_gapctl as gapctl

LABELS = (DATA[:, 0] > 0.3).astype("int32")


class CustomGan(keras.Model):
    def __init__(self, seed=0):
        super().__init__()
        self.generator, self.discriminator = players(seed)
        self.g_optimizer, self.d_optimizer = (keras.optimizers.Adam(1e-3, 0.5) for _ in range(2))
        self.seed_generator = keras.random.SeedGenerator(1)
        self.compile(None, jit_compile=False)
        self.built = True

    def train_step(self, real):
        noise = keras.random.normal((8, 3), seed=self.seed_generator)
        with tf.GradientTape() as tape:
            on_real, on_fake = map(self.discriminator, (real, self.generator(noise)))
            d_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(d_loss, weights), weights)
        with tf.GradientTape() as tape:
            g_loss = tf.reduce_mean(tf.nn.softplus(-self.discriminator(self.generator(noise))))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


def build_classifier():
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((2,)), layers.Dense(8, "relu"), layers.Dropout(0.1), layers.Dense(2)]
    )
    model.compile(keras.optimizers.Adam(3.0), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def train_game(model, epoch):
    controller = gapctl.SaddleGapController()
    return fit(model, DATA, controller, initial_epoch=epoch, epochs=epoch + 1, steps_per_epoch=23)


def train_custom_gan(model, epoch):
    controller = gapctl.SaddleGapController(probe=gapctl.Probe(every=4))
    return fit(model, DATA, controller, initial_epoch=epoch, epochs=epoch + 1, shuffle=False)


def train_classifier(model, epoch):
    options = {"initial_epoch": 3 * epoch, "epochs": 3 * epoch + 3, "shuffle": False}
    return fit(model, DATA, gapctl.CriticalRateController(), y=LABELS, **options)


def train_loop(model, backup):
    with gapctl.ControlledLoop(
        model.train_step, backup=backup, verbose=False, probe=gapctl.Probe(every=4)
    ) as step:
        for batch in np.split(DATA, 10):
            step(batch)
    return step.steps


def flatten_weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()]).tolist()


def write_files(directory, version):
    """Each file, with the weights when it was saved and after one more `fit`."""
    expected = {}
    for name, model, train in (
        ("game.keras", gan(stateful_players()), train_game),
        ("custom.weights.h5", CustomGan(), train_custom_gan),
        ("classifier.keras", build_classifier(), train_classifier),
    ):
        train(model, 0)
        save = model.save if name.endswith(".keras") else model.save_weights
        save(directory / f"format-{version}-{name}")
        saved = flatten_weights(model)
        history = train(model, 1)
        expected[name] = {"saved": saved, "resumed": flatten_weights(model), "history": history}

    backup = directory / f"format-{version}-loop.weights.h5"
    train_loop(CustomGan(), backup)
    content = backup.read_bytes()
    train_loop(model := CustomGan(seed=7), backup)
    backup.write_bytes(content)
    expected["loop.weights.h5"] = {"resumed": flatten_weights(model)}
    (directory / f"format-{version}.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_files(Path(__file__).parent / "core" / "saved", sys.argv[1])
