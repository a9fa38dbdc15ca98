"""Every built-in callback and optimizer gives its documented result, or an early error."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
from critical_support import X, Y, linear, regressor, reused, train, weights
from keras import callbacks, layers, optimizers

from keras_gapctl import CriticalRateController

pytestmark = pytest.mark.tensorflow


def list_subclasses(module, base):
    classes = {name: cls for name, cls in vars(module).items() if isinstance(cls, type)}
    classes.pop("CallbackList", None)
    return sorted(n for n, cls in classes.items() if issubclass(cls, base) and cls is not base)


CALLBACKS = {
    "BackupAndRestore": lambda directory: {"backup_dir": directory, "save_freq": 30},
    "CSVLogger": lambda directory: {"filename": directory / "log.csv"},
    "EarlyStopping": lambda _: {"min_delta": 9, "restore_best_weights": True},
    "LearningRateScheduler": lambda _: {"schedule": lambda epoch, rate: 0.01 * (1 + epoch % 2)},
    "ModelCheckpoint": lambda directory: {"filepath": directory / "m.keras", "save_freq": 50},
    "OrbaxCheckpoint": lambda directory: {"directory": directory},
    "ReduceLROnPlateau": lambda _: {"min_delta": 9, "patience": 1},
    "SwapEMAWeights": lambda _: {"swap_on_epoch": True},
    "TensorBoard": lambda directory: {"log_dir": directory, "write_graph": False, "update_freq": 7},
}


@pytest.fixture(scope="module")
def reset_ema_model():
    """A function that returns one compiled model with `use_ema`, in its initial state."""
    model = regressor(optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9))
    model.optimizer.build(model.trainable_weights)
    initial_values = [(one, one.numpy()) for one in [*model.variables, *model.optimizer.variables]]

    def reset():
        for variable, value in initial_values:
            variable.assign(value)
        return model

    return reset


@pytest.mark.parametrize("name", list_subclasses(callbacks, callbacks.Callback))
def test_a_callback_does_what_it_does_without_the_controller(
    name, reset_ema_model, tmp_path, monkeypatch
):
    posts, results = [], []
    mock = SimpleNamespace(post=lambda *arguments, **_: posts.append(arguments))
    monkeypatch.setattr("keras.src.callbacks.remote_monitor.requests", mock)
    for others in [], [CriticalRateController(law="follow")]:
        (directory := tmp_path / str(len(others))).mkdir()
        try:
            callback = getattr(callbacks, name)(**CALLBACKS.get(name, lambda _: {})(directory))
        except ImportError:
            pytest.skip(f"{name} needs a package that is not installed")
        model, options = reset_ema_model(), {"epochs": 3, "validation_data": (X[:8], Y[:8])}
        history = train(model, callback, *others, **options)
        files = sum(path.is_file() for path in directory.rglob("*"))
        results.append([*weights(model), *history["loss"], *history["val_loss"], files, len(posts)])
        posts.clear()
    np.testing.assert_allclose(*results, atol=1e-5)


def test_swapped_averages_never_reach_the_snapshot(reset_ema_model):
    x, results = np.where(np.arange(160)[:, None] == 150, np.nan, X), []
    for order in 1, -1:
        both = [callbacks.SwapEMAWeights(swap_on_epoch=True), CriticalRateController()][::order]
        history = train(model := reset_ema_model(), *both, x=x, epochs=3)
        assert history["rollbacks"] == [1, 2, 3]
        results.append(weights(model))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", list_subclasses(optimizers, optimizers.Optimizer))
def test_an_optimizer_survives_a_divergent_rate_or_is_rejected_before_training(name):
    if name == "LossScaleOptimizer":
        optimizer = optimizers.LossScaleOptimizer(optimizers.SGD(100.0))
    elif name == "MultiOptimizer":
        optimizer = optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(100.0)))
    else:
        optimizer = getattr(optimizers, name)(1e4 if name == "Adadelta" else 100.0)
    model, target = linear(optimizer), X @ np.float32([1, -2, 0.5, 1])
    if name in ("Ftrl", "MultiOptimizer"):
        before = weights(model)
        with pytest.raises(ValueError, match=r"is Ftrl|several rates"):
            train(model, CriticalRateController())
        np.testing.assert_array_equal(weights(model), before)
    else:
        history = train(
            model, CriticalRateController(), x=np.tile(X, (6, 1)), y=np.tile(target + Y[::-1, 0], 6)
        )
        assert history["rollbacks"] == [0]
        # Schedule-free weights are an average, which understates the updates behind it.
        max_error = 0.5 if name == "ScheduleFreeAdamW" else 0.4
        assert np.mean((model(X)[:, 0] - target) ** 2) < max_error * target.var()


def test_a_wrapper_that_keeps_its_optimizer_under_any_name_is_controlled():
    class Wrapper(optimizers.Optimizer):
        def __init__(self, optimizer):
            super().__init__(learning_rate=0.0)
            self._optimizer = optimizer

        learning_rate = property(lambda self: self._optimizer.learning_rate)

        def apply(self, gradients, variables=None):
            self._optimizer.apply(gradients, variables)

    history = train(regressor(Wrapper(optimizers.Adam(9.0))), CriticalRateController(), epochs=5)
    assert history["loss"][-1] < 0.15 * Y.var() and history["asked_learning_rate"][-1] == 9


def test_float64_trains():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        model = regressor(optimizers.SGD(50.0), steps_per_execution=5)
        history = train(model, CriticalRateController(), epochs=4)
    finally:
        keras.config.set_floatx("float32")
        keras.config.set_dtype_policy("float32")
    assert model.weights[0].dtype == "float64" and history["loss"][-1] < 0.15 * Y.var()


def test_loading_weights_does_not_set_a_new_optimizers_rate(tmp_path):
    train(model := reused("adam", 1e-2, 20), CriticalRateController())
    model.save_weights(tmp_path / "m.weights.h5")
    other = regressor(optimizers.AdamW(1e-5))
    with pytest.warns(UserWarning, match="Skipping variable loading"):  # as with any other file
        other.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_array_equal(weights(other), weights(model))
    assert float(other.optimizer.learning_rate) == pytest.approx(1e-5)


class Gan(keras.Model):
    """Has the structure of the DCGAN on keras.io."""

    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential(
            [keras.Input((3,)), layers.Dense(8, "tanh"), layers.Dense(4)]
        )
        self.critic = keras.Sequential(
            [keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(1)]
        )
        self.seeds = keras.random.SeedGenerator(0)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def train_step(self, real):
        import tensorflow as tf

        def update(optimizer, net, loss):
            with tf.GradientTape() as tape:
                value = loss(self.generator(keras.random.normal((8, 3), seed=self.seeds)))
            variables = net.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))
            return value

        def compute_loss(samples, sign):
            return tf.reduce_mean(tf.nn.softplus(sign * self.critic(samples)))

        return {
            "d_loss": update(
                self.d_optimizer, self.critic, lambda x: compute_loss(x, 1) + compute_loss(real, -1)
            ),
            "g_loss": update(self.g_optimizer, self.generator, lambda x: compute_loss(x, -1)),
        }


def test_a_train_step_with_two_optimizers_is_limited_and_rolled_back():
    keras.utils.set_random_seed(0)
    (model := Gan()).compile(optimizers.Adam(5.0, 0.5), optimizers.Adam(1e-3, 0.5))
    x = np.where(np.arange(960)[:, None] == 500, np.nan, np.tile(X, (6, 1)))
    history = train(model, CriticalRateController(), x=x, y=None, epochs=1)
    assert 1e-3 < history["d_optimizer_applied_learning_rate"][0] < 0.5
    assert history["g_optimizer_applied_learning_rate"][0] > 5e-4
    assert history["d_optimizer_rollbacks"] == [1] and np.abs(weights(model)).max() < 10
    assert float(model.d_optimizer.learning_rate) == 5

    for options, message in [
        ({"player": "critic"}, r"one of \['d_optimizer', 'g_optimizer'\]"),
        ({"observable": "ritz"}, "takes no `observable`"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(model, CriticalRateController(**options), y=None)
