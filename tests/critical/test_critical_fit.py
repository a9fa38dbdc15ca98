"""`CriticalRateController` through a real `fit` of a stock model."""

import keras
import numpy as np
import pytest
from critical_support import Listener, Spy, X, Y, regressor, reused, train, weights
from keras import layers, optimizers
from keras.optimizers import schedules

import keras_gapctl as gapctl
from keras_gapctl import CriticalRateController
from keras_gapctl.laws import FollowSchedule
from keras_gapctl.optimizers.sketch import Sketch


@pytest.mark.parametrize(
    "options", [{"momentum": 0.5, "clipnorm": 0.1}, {"gradient_accumulation_steps": 3}]
)
def test_following_a_schedule_equals_stock_keras(options):
    schedule = schedules.CosineDecayRestarts(0.1, 7)
    stock = regressor(optimizers.SGD(schedule, **options))
    model = regressor(optimizers.SGD(**options), steps_per_execution=3)
    expected = train(stock, epochs=2)
    history = train(model, CriticalRateController(schedule, law="follow"), epochs=2)
    np.testing.assert_allclose(weights(model), weights(stock), atol=1e-5)
    np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optimizers.SGD(100.0, momentum=0.9, gradient_accumulation_steps=2),
        lambda: optimizers.LossScaleOptimizer(optimizers.AdamW(100.0, global_clipnorm=1.0)),
    ],
)
def test_a_ruinous_rate_trains_well(optimizer):
    history = train(regressor(optimizer()), CriticalRateController(), epochs=8)
    assert history["loss"][-1] < 0.15 * Y.var()
    assert history["asked_learning_rate"][-1] == 100 > 100 * history["applied_learning_rate"][-1]
    assert (history["clamp_events"][-1], history["rollbacks"][-1]) == (160, 0)


def test_readings_match_a_hand_calculation():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.1)), "mse")
    start, spy = weights(model)[:, None], Spy(FollowSchedule())
    train(model, CriticalRateController(law=spy), x=X[:16], y=Y[:16])
    first = X[:8].T @ (X[:8] @ start - Y[:8]) / 4
    errors = X[8:16] @ (start - 0.1 * first) - Y[8:16]
    second = X[8:16].T @ errors / 4
    reading, along = spy.readings[1], np.sum(first * second)
    assert reading.loss == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert reading.gain == pytest.approx(0.1 * np.sum(second**2), rel=1e-4)
    assert reading.undone == pytest.approx(-0.1 * along, rel=1e-4)
    assert reading.projection == pytest.approx(along / np.sum(first**2), rel=1e-4)


def test_a_sample_estimates_the_norm_of_large_tensors():
    random = np.random.default_rng(0)
    values = [random.normal(0, 0.1, (400, 500)), random.normal(0, 3, 500)]
    sketch = Sketch([keras.Variable(value.astype("float32")) for value in values], True)
    sample = np.asarray(sketch.sample_weights())
    assert len(sample) < 4500
    assert sketch.estimate_sums(sample**2).sum() ** 0.5 == pytest.approx(
        np.hypot(*map(np.linalg.norm, values)), rel=0.1
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("schedule", [None, 40.0])
def test_reduce_on_plateau_lowers_a_limited_rate_at_once(schedule, order):
    model, spy = reused(rate=40.0 if schedule is None else 1.0), Spy()
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=99)
    history = train(model, *[CriticalRateController(schedule, law=spy), plateau][::order], epochs=3)
    assert history["asked_learning_rate"] == pytest.approx([40, 40, 4])
    assert spy.rates[40] == pytest.approx(spy.rates[39] / 10, rel=0.2)


def test_a_schedule_may_branch_in_python_and_end_with_the_run():
    class Listed(schedules.LearningRateSchedule):
        def __call__(self, step):
            return ([2e-4] * 12 + [1e-4] * 8)[int(step)]

    model, spy = reused(), Spy()
    train(model, CriticalRateController(Listed(), law=spy))
    assert spy.rates[11:13] == pytest.approx([2e-4, 1e-4])
    with pytest.raises(IndexError):
        train(model, CriticalRateController(Listed()))


def test_the_model_is_left_as_it_was_even_after_an_interrupt():
    def interrupt(batch, logs):
        if batch == 3:
            raise KeyboardInterrupt

    model, twin = reused(), reused(execution=20)
    stop = keras.callbacks.LambdaCallback(on_train_batch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(model, CriticalRateController(7.0), stop)
    twin.set_weights(model.get_weights())
    assert list(train(model)) == list(train(twin)) == ["loss"]
    np.testing.assert_allclose(weights(model), weights(twin), atol=1e-6)


def test_an_interrupt_inside_an_eager_step_leaves_the_rate_and_the_optimizer_alone():
    def interrupted(*_):
        raise KeyboardInterrupt

    model = regressor(optimizers.SGD(0.1), run_eagerly=True)
    model.optimizer.update_step = interrupted
    with pytest.raises(KeyboardInterrupt):
        train(model, CriticalRateController())
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.1)
    assert "apply" not in vars(model.optimizer)


def test_a_used_controller_starts_afresh_on_a_new_model_or_optimizer():
    controller, model = CriticalRateController(5.0), regressor()
    first = train(model, controller)
    assert train(reused(), controller) == first
    model.compile(optimizers.SGD(), "mse")
    assert train(model, controller)["clamp_events"] == [20]


def test_an_unbuilt_model_with_sparse_gradients_a_frozen_layer_and_validation():
    keras.utils.set_random_seed(0)
    stack = [layers.Embedding(10, 4), layers.Flatten(), layers.Dense(4, trainable=False)]
    model = keras.Sequential([*stack, layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    tokens = np.arange(157)[:, None] % 10
    data = {"x": tokens, "y": tokens / 10, "validation_data": (tokens, tokens / 10)}
    history = train(model, CriticalRateController(9.0), epochs=6, **data)
    assert history["val_mae"][-1] < 0.1


@pytest.mark.tensorflow
def test_a_custom_train_step_still_runs():
    import tensorflow as tf

    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = regressor()

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.inner(data[0]) + data[1]) ** 2)
            variables = self.trainable_weights
            self.optimizer.apply(tape.gradient(loss, variables), variables)
            return {"loss": loss}

    model = Custom()
    model.compile(optimizers.SGD(100.0))
    train(model, CriticalRateController(), epochs=5)
    assert np.mean((model.inner(X) + Y) ** 2) < 0.15 * Y.var()


def test_reports_carry_the_dashboards_panels():
    history = train(reused(), CriticalRateController(9.0), listener := Listener())
    heard = listener.heard
    last = [report for report in heard if report.scalars][-1]
    assert last.step == 20
    assert last.scalars == {f"critical/{k}": v[0] for k, v in history.items() if k != "loss"}
    assert any(report.text.startswith("clamp:") for report in heard)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": -1.0}, "`schedule` must be"),
        ({"schedule": "cosine"}, "`schedule` must be"),
        ({"law": "budget"}, "`law` must be one of"),
        ({"law": gapctl.laws.PlainRule()}, "`law` must be one of"),
        ({"observable": "hessian"}, "`observable` must be one of"),
        ({"calibration": True}, "Rollouts"),
        ({"max_failures": 0}, "at least 1"),
        ({"player": "generator"}, "is for a model with several optimizers"),
        ({"observable": "state_norm"}, "needs a recurrent layer"),
        ({"schedule": lambda step: float("nan")}, "gives the rate nan at step 0"),
    ],
)
def test_mistakes_are_named_before_any_step(options, message):
    model = reused()
    with pytest.raises((ValueError, TypeError), match=message):
        train(model, CriticalRateController(**options))
    assert int(model.optimizer.iterations) == 0


def test_mistakes_in_the_model_are_named():
    with pytest.raises(ValueError, match="Keep one"):
        train(reused(), CriticalRateController(), CriticalRateController())
    frozen = regressor()
    frozen.trainable = False
    with pytest.raises(ValueError, match="no trainable weights"):
        train(frozen, CriticalRateController())
