"""Tiny nets and data. Models are compiled as users get them, with XLA, unless a test says not."""

import os
import subprocess
import sys

import keras
import numpy as np
from keras import layers

import keras_gapctl as gapctl
from keras_gapctl.utils.arrays import to_array

DATA = np.random.default_rng(0).normal([0.3, -0.2], 0.2, (80, 2)).astype("float32")


def players(seed=0, last=None):
    keras.utils.set_random_seed(seed)
    generator = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    discriminator = keras.Sequential(
        [keras.Input((2,)), layers.Dense(8, "tanh"), layers.Dense(1, last)]
    )
    return generator, discriminator


def stateful_players(seed=0):
    """With batch norm, dropout and spectral norm."""
    keras.utils.set_random_seed(seed)
    generator = keras.Sequential(
        [keras.Input((3,)), layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.1)]
    )
    discriminator = keras.Sequential(
        [
            keras.Input((2,)),
            layers.SpectralNormalization(layers.Dense(8, "tanh")),
            layers.Dropout(0.2),
            layers.Dense(1),
        ]
    )
    return generator, discriminator


def gan(nets=None, optimizer=lambda: keras.optimizers.Adam(1e-3, 0.5), compile=None, **options):
    options = {"probe": gapctl.Probe(every=5), "seed": 1} | options
    model = gapctl.AdversarialModel(*(nets or players()), **options)
    model.compile(optimizer(), optimizer(), **compile or {})
    return model


def fit(model, data=DATA, *callbacks, **options):
    size = {"batch_size": 8} if isinstance(data, np.ndarray | dict) else {}
    return model.fit(data, callbacks=list(callbacks), verbose=0, **size | options).history


def state(model):
    """Every number of both players and both optimizers."""
    parts = model.generator.weights + model.discriminator.weights
    parts += model.generator_optimizer.variables + model.discriminator_optimizer.variables
    return np.concatenate([np.ravel(part.numpy()) for part in parts])


def python(code, *arguments, **environment):
    """Run `code` in a new process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class OnBlock(keras.callbacks.Callback):
    """Keeps the readings, and calls `action(model, reading)` after each."""

    def __init__(self, action=None):
        super().__init__()
        self.readings, self.action = [], action

    def on_block_end(self, reading):
        self.readings.append(reading)
        if self.action:
            self.action(self.model, reading)


def reading_of(step, generator_rate, discriminator_rate, gap, **fields):
    """A `Reading` from flat fields, such as `generator_losses`."""
    players = {}
    for role, rate in {"generator": generator_rate, "discriminator": discriminator_rate}.items():
        own = [name for name in fields if name.startswith(role)]
        figures = {name.removeprefix(f"{role}_"): fields.pop(name) for name in own}
        players[role] = gapctl.laws.PlayerReading(rate, **figures)
    return gapctl.laws.Reading(step, players, gap, **fields)


def rates_of(decision):
    return tuple(decision.rates.values())


class RecordingLaw:
    """Keeps the readings and decisions that pass through another law."""

    def __init__(self, law):
        self.law, self.readings, self.decisions = law, [], []

    def __getattr__(self, name):
        return getattr(self.law, name)

    def update(self, state, reading):
        state, decision = self.law.update(state, reading)
        self.readings.append(reading)
        self.decisions.append(decision)
        return state, decision


def predict(net, inputs):
    return to_array(net(inputs))
