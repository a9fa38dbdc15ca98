"""Healthy runs that the controller must leave healthy."""

import keras
import numpy as np
import pytest
from critical_support import Spy, X, Y, linear, reused, train
from keras import layers
from sklearn.datasets import load_diabetes

from keras_gapctl import CriticalRateController


def compare_with_uncontrolled(model, x, y, epochs, batch_size):
    """The loss that each run ends with, and the controlled run's history."""
    model.optimizer.build(model.trainable_weights)
    variables = [*model.variables, *model.optimizer.variables]
    first, losses = [variable.numpy() for variable in variables], []
    passes = {"x": np.tile(x, (epochs, 1)), "y": np.tile(y, (epochs, 1)), "batch_size": batch_size}
    for law in "follow", "margin":  # another test shows that the first is a stock fit
        for variable, value in zip(variables, first, strict=True):
            variable.assign(value)
        history = train(model, CriticalRateController(law=law, recover=law == "margin"), **passes)
        losses.append(np.mean((model(x) - y) ** 2))
    return *losses, history


def test_linear_regression_on_large_targets_ends_as_without_control():
    x, y = load_diabetes(return_X_y=True)
    model = linear(keras.optimizers.SGD(), 10, steps_per_execution=20)
    uncontrolled, controlled, _ = compare_with_uncontrolled(
        model, np.float32(x / x.std(0)), y[:, None], 20, 32
    )
    assert uncontrolled == pytest.approx(2882, rel=0.02) and controlled == pytest.approx(
        uncontrolled, rel=0.002
    )

    model.set_weights([np.zeros((10, 1)), np.zeros(1)])
    x, noise = np.split(np.random.default_rng(0).normal(size=(1024, 11)), [10], 1)
    y = 2e5 + 1e4 * x[:, :1] + noise
    uncontrolled, controlled, _ = compare_with_uncontrolled(model, np.float32(x), y, 20, 32)
    assert controlled < 1.2 * uncontrolled < 10


def test_rare_large_targets_are_hard_batches_and_no_failures():
    random = np.random.default_rng(0)
    x = random.normal(size=(2560, 4)).astype("float32")
    y = (random.random((2560, 1)) < 0.004) * random.normal(1000, 50, (2560, 1))
    for sizes in (3, 32), (1, 8):
        uncontrolled, controlled, history = compare_with_uncontrolled(
            reused("adam", 1e-3, 20), x, y, *sizes
        )
        assert controlled == pytest.approx(uncontrolled, rel=1e-3) and history["rollbacks"] == [0]
        assert history["applied_learning_rate"] == pytest.approx([1e-3])


def test_a_net_whose_kernels_all_start_at_zero_learns_as_much():
    inputs, zeros = keras.Input((4,)), {"kernel_initializer": "zeros"}
    model = keras.Model(inputs, sum(layers.Dense(1, **zeros)(inputs) for _ in range(2)))
    model.compile(keras.optimizers.SGD(0.01), "mse", steps_per_execution=20)
    uncontrolled, controlled, _ = compare_with_uncontrolled(model, X, Y, 2, 1)
    assert Y.var() - controlled > 0.98 * (Y.var() - uncontrolled)


def test_dead_units_are_counted():
    stack = [layers.Dense(8, "relu"), layers.Dense(1)]
    (model := keras.Sequential([keras.Input((4,)), *stack])).compile("sgd", "mse")
    stack[0].bias.assign(np.where(np.arange(8) < 6, -50.0, 50.0))
    train(model, CriticalRateController(1e-6, law=(spy := Spy())))
    assert {reading.active for reading in spy.readings} == {0.25}


def test_the_rates_follow_the_scale_of_the_targets_and_of_the_weights():
    """With 16 times the weights, two ReLU layers give the same run on 256 times the targets."""
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(8, "relu", use_bias=False), layers.Dense(1, use_bias=False)]
    model, runs = keras.Sequential([keras.Input((4,)), *stack]), []
    model.compile("sgd", "mse")
    first = model.get_weights()
    for scale in 1, 16, 1 / 16:
        model.set_weights([scale * weight for weight in first])
        model.optimizer.iterations.assign(0)
        train(
            model,
            CriticalRateController(50 / scale**2, law=(spy := Spy())),
            y=Y * scale**2,
            epochs=6,
        )
        runs.append(spy.rates * scale**2)
    assert 0.01 < runs[0][-1] < 1
    np.testing.assert_allclose(runs[1:], [runs[0]] * 2, rtol=1e-4)


def test_a_long_hold_warns_once_and_a_followed_schedule_not_at_all(caplog):
    long = {"x": np.tile(X, (12, 1)), "y": np.tile(Y, (12, 1))}
    train(reused(execution=20), CriticalRateController(), **long)
    assert not caplog.text
    train(reused(rate=50.0, execution=20), CriticalRateController(), **long)
    (record,) = caplog.records
    assert "held the learning rate back for 100 steps" in record.message
    assert "where 50 is asked" in record.message


def test_a_new_fit_that_corrects_a_divergent_rate_gets_the_rate_that_it_asks_for():
    train(model := reused(rate=50.0), CriticalRateController(), epochs=2)
    model.optimizer.learning_rate = 0.01
    history = train(model, CriticalRateController())
    assert history["applied_learning_rate"] == pytest.approx([0.01])


def test_a_shift_in_the_data_is_not_rolled_back():
    x, y = np.tile(X, (10, 1)), np.concatenate([np.tile(Y, (5, 1)), np.tile(-Y, (5, 1))])
    history = train(model := reused(), CriticalRateController(), x=x, y=y)
    assert history["rollbacks"] == [0] and np.mean((model(X) + Y) ** 2) < 0.2 * Y.var()
