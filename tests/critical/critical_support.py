"""A tiny regression problem, and a way to see every step of a controlled fit."""

from functools import cache

import keras
import numpy as np
from keras import layers

import keras_gapctl as gapctl
from keras_gapctl import reports

X = np.random.default_rng(0).normal(size=(160, 4)).astype("float32")
Y = np.tanh(X @ np.array([[1.0], [-2.0], [0.5], [1.0]], "float32"))


def regressor(optimizer=None, extra=(), **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), *extra, layers.Dense(1)])
    model.compile(optimizer or keras.optimizers.SGD(0.05), "mse", **options)
    return model


def reused(name="sgd", rate=0.05, execution=1):
    """As `regressor`, in its first state, but traced only once for all the tests."""
    model, first = _kept(name, execution)
    for variable, value in zip([*model.variables, *model.optimizer.variables], first, strict=True):
        variable.assign(value)
    model.optimizer.learning_rate = rate
    model.critical_rate_memory.state.limiters.clear()
    return model


@cache
def _kept(name, execution):
    model = regressor(keras.optimizers.get(name), steps_per_execution=execution)
    model.optimizer.build(model.trainable_weights)
    return model, [one.numpy() for one in [*model.variables, *model.optimizer.variables]]


def linear(optimizer, inputs=4, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((inputs,)), layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def train(model, *callbacks, x=X, y=Y, **options):
    options = {"batch_size": 8, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, callbacks=list(callbacks), **options).history


def weights(model):
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


class Listener(keras.callbacks.Callback):
    """Keeps what a dashboard would be told."""

    def on_train_begin(self, logs=None):
        self.heard = []
        reports.get_listeners(self.model).append(self.heard.append)


class Spy:
    """A law that notes what passes through another."""

    def __init__(self, law=None):
        self.law, self.readings = law or gapctl.laws.MeasuredMargin(), []
        self.initial_state, self.decide = self.law.initial_state, self.law.decide

    @property
    def rates(self):
        return np.array([reading.rate for reading in self.readings])

    def observe(self, state, reading):
        self.readings.append(reading)
        return self.law.observe(state, reading)
