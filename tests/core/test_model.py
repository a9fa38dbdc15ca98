import csv

import keras
import numpy as np
import pytest
from keras import layers, ops
from support import DATA, OnBlock, fit, gan, players, predict, state

import keras_gapctl as gapctl
from keras_gapctl.games import Bilinear, Point
from keras_gapctl.model.data_adapters import create_data_adapter, prefetch

LOGS = {
    "generator_loss",
    "discriminator_loss",
    "gap",
    "discounted_gap",
    "generator_learning_rate",
    "discriminator_learning_rate",
}


def get_iterations(model):
    optimizers = model.generator_optimizer, model.discriminator_optimizer
    return [int(optimizer.iterations.numpy()) for optimizer in optimizers]


@pytest.fixture(scope="module")
def shared_model():
    """One compiled model, for tests that do not depend on its state."""
    return gan()


def test_steps_per_execution_changes_nothing():
    results = []
    for execution in ("auto", 1, 7):
        model = gan(compile={"steps_per_execution": execution})
        fit(model, DATA, gapctl.SaddleGapController(), epochs=3, steps_per_epoch=11)
        assert get_iterations(model) == [33, 33]
        results.append(state(model))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6)


def test_an_eager_run_equals_a_traced_one():
    # TensorFlow draws other noise from a seed under XLA.
    traced = {"jit_compile": keras.backend.backend() == "jax"}
    compiled, eager = gan(compile=traced), gan(compile={"run_eagerly": True})
    logs = [fit(model, steps_per_epoch=5) for model in (compiled, eager)]
    np.testing.assert_allclose(state(compiled), state(eager), atol=1e-5)
    assert logs[0]["gap"] == pytest.approx(logs[1]["gap"], abs=1e-5)


def test_logs_are_complete_in_an_epoch_shorter_than_an_interval(tmp_path, capsys):
    model, path = gan(), tmp_path / "log.csv"
    callbacks = [gapctl.SaddleGapController(), keras.callbacks.CSVLogger(path)]
    history = model.fit(DATA, batch_size=8, epochs=4, steps_per_epoch=2, callbacks=callbacks)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert set(history.history) == LOGS <= set(rows[0])
    assert all(np.isfinite(float(value)) for row in rows for value in map(row.get, LOGS))
    output = capsys.readouterr().out
    assert all(name in output for name in LOGS)


@pytest.mark.portable
def test_batch_hooks_see_every_batch_and_the_short_last_one(shared_model):
    recorded, before = [], get_iterations(shared_model)[0]
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda at, logs: recorded.append(at))
    fit(shared_model, DATA[:33], hook, epochs=2)
    assert recorded == [0, 1, 2, 3, 4] * 2
    assert get_iterations(shared_model)[0] == before + 10


class BatchDataset(keras.utils.PyDataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return DATA[8 * index : 8 * index + 8], np.zeros(8)


def create_tf_dataset():
    import tensorflow as tf

    # The filter hides the length, as real pipelines often do.
    return tf.data.Dataset.from_tensor_slices(DATA).filter(lambda x: True).batch(8)


@pytest.mark.parametrize("source", [lambda: DATA, BatchDataset, create_tf_dataset])
def test_every_data_source_gives_the_same_batches(shared_model, source):
    recorded = []
    record = lambda at, logs: recorded.append(shared_model.meter.batch[0])  # noqa: E731
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=record)
    fit(shared_model, source(), hook, epochs=2, shuffle=False)
    fit(shared_model, source(), hook, epochs=2, steps_per_epoch=10, shuffle=False)
    np.testing.assert_array_equal(np.concatenate(recorded), np.tile(DATA, (4, 1)))


def test_prefetch_keeps_the_order():
    assert list(prefetch(iter(range(7)), 3)) == list(range(7))


def test_an_exhausted_generator_stops_training(shared_model):
    before = get_iterations(shared_model)[0]
    with pytest.warns(UserWarning, match="ran out"):
        fit(shared_model, ((DATA[:8],) for _ in range(7)), epochs=3, steps_per_epoch=5)
    assert get_iterations(shared_model)[0] == before + 7


@pytest.mark.portable
def test_evaluate_predict_validation_and_early_stopping(shared_model):
    before = state(shared_model)
    losses = shared_model.evaluate(DATA, batch_size=8, verbose=0)
    assert losses == shared_model.evaluate(DATA, batch_size=8, verbose=0)
    noise = np.ones((5, 3), "float32")
    np.testing.assert_allclose(
        shared_model.predict(noise, verbose=0), predict(shared_model.generator, noise), 1e-5
    )
    np.testing.assert_array_equal(before, state(shared_model))

    stop = keras.callbacks.EarlyStopping("val_generator_loss", 1e9, 1, restore_best_weights=True)
    history = fit(shared_model, DATA, stop, epochs=9, initial_epoch=3, validation_data=DATA)
    assert shared_model.history.epoch == [3, 4]
    best = shared_model.evaluate(DATA, batch_size=8, verbose=0, return_dict=True)["generator_loss"]
    assert best == pytest.approx(history["val_generator_loss"][0])
    assert "val_discriminator_loss" in fit(shared_model, validation_split=0.2)
    assert (
        len(shared_model.train_on_batch(DATA[:8])) == len(shared_model.test_on_batch(DATA[:8])) == 2
    )


def test_terminate_on_nan_works():
    model = gan(probe=None)
    fit(
        model,
        np.where(np.arange(80)[:, None] == 50, np.nan, DATA),
        keras.callbacks.TerminateOnNaN(),
        epochs=5,
    )
    assert model.history.epoch == [0]


class SigmoidWrapper(keras.Model):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, inputs):
        return ops.sigmoid(self.inner(inputs))


@pytest.mark.parametrize(
    "add_sigmoid",
    [
        lambda _: players(last="sigmoid")[1],
        lambda net: keras.Sequential([net, layers.Activation("sigmoid"), layers.Flatten()]),
        SigmoidWrapper,
    ],
)
def test_a_sigmoid_discriminator_trains_like_one_with_logits(add_sigmoid):
    eager = {"compile": {"run_eagerly": True}, "probe": None}
    generator, discriminator = players()
    plain, with_sigmoid = gan(**eager), gan((generator, add_sigmoid(discriminator)), **eager)
    for model in (plain, with_sigmoid):
        fit(model, steps_per_epoch=3)
    np.testing.assert_allclose(state(plain), state(with_sigmoid), atol=1e-5)
    assert 0 < float(ops.min(with_sigmoid.discriminator(DATA * 99))) < 1


def test_frozen_layers_regularisers_and_extra_discriminator_steps():
    generator, discriminator = players()
    discriminator.layers[0].trainable = False
    generator.layers[0].kernel.regularizer = keras.regularizers.L2(100.0)
    frozen, kernel = discriminator.get_weights()[0], generator.get_weights()[0]
    model = gan(
        (generator, discriminator), lambda: keras.optimizers.SGD(1e-3), discriminator_steps=3
    )
    fit(model, steps_per_epoch=4)
    np.testing.assert_array_equal(frozen, discriminator.get_weights()[0])
    np.testing.assert_allclose(generator.get_weights()[0], kernel * 0.8**4, atol=5e-3)
    assert get_iterations(model) == [4, 12]


@pytest.mark.portable
def test_spectral_norm_takes_the_step_of_a_live_call():
    class MeanGame(gapctl.Game):
        def payoff(self, generator, discriminator, batch):
            return ops.mean(discriminator(batch.x)) + 0 * generator(batch.x)

    critic = keras.Sequential([keras.Input((2,)), layers.SpectralNormalization(layers.Dense(1))])
    kernel = critic.layers[0].kernel
    kernel.assign([[3.0], [4.0]])
    model = gan(
        (Point(0.0), critic), lambda: keras.optimizers.SGD(0.1), game=MeanGame(), probe=None
    )
    model.train_on_batch(np.array([[1.0, 0.0]]))
    np.testing.assert_allclose(kernel.numpy(), [[0.7], [0.8]], atol=1e-5)


@pytest.mark.portable
def test_each_step_draws_new_dropout_masks():
    class DropoutGame(gapctl.Game):
        def payoff(self, generator, discriminator, batch):
            return ops.mean(generator(batch.x)) + 0 * discriminator(batch.x)

    net = keras.Sequential([keras.Input((2,)), layers.Dense(50), layers.Dropout(0.5)])
    model = gan(
        (net, Point(0.0)), lambda: keras.optimizers.SGD(0.0), game=DropoutGame(), probe=None
    )
    assert len({model.train_on_batch(DATA)[0] for _ in range(4)}) == 4


@pytest.mark.parametrize(
    ("update", "growth"), [("extragradient", 1 - 0.1**2 + 0.1**4), ("alternating", 1.0)]
)
@pytest.mark.portable
def test_the_radius_on_the_bilinear_game(update, growth):
    model = gan(
        (Point(0.5), Point(0.0)), lambda: keras.optimizers.SGD(0.1), game=Bilinear(), update=update
    )
    fit(model, steps_per_epoch=63)  # one period
    x, y = (float(net.position.numpy()) for net in (model.generator, model.discriminator))
    assert x * x + y * y == pytest.approx(0.25 * growth**63, rel=2e-3)
    assert get_iterations(model) == [63, 63]


def test_optimistic_adam_converges_on_the_bilinear_game_where_adam_does_not():
    gaps = {}
    for optimizer_class in (keras.optimizers.Adam, gapctl.optimizers.OptimisticAdam):
        model = gan(
            (Point(0.5), Point(0.5)), lambda k=optimizer_class: k(0.05, 0.0), game=Bilinear()
        )
        gaps[optimizer_class] = fit(model, steps_per_epoch=600)["gap"][0]
    assert gaps[gapctl.optimizers.OptimisticAdam] < 0.02 < 0.2 < gaps[keras.optimizers.Adam]


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_takes_the_steps_of_float32(policy):
    def measure_update():
        model = gan(optimizer=lambda: keras.optimizers.SGD(0.01))
        start, recorder = model.generator.get_weights()[0], OnBlock()
        fit(model, DATA, recorder, steps_per_epoch=5)
        return model.generator.get_weights()[0] - start, recorder.readings[0].payoff

    expected = measure_update()
    keras.config.set_dtype_policy(policy)
    try:
        measured = measure_update()
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_allclose(measured[0], expected[0], atol=0.05 * np.abs(expected[0]).max())
    assert measured[1] == pytest.approx(expected[1], abs=0.02)


@pytest.mark.tensorflow
def test_nets_that_xla_rejects_train_without_it():
    import tensorflow as tf

    def through_python(x):
        return x + tf.stop_gradient(tf.numpy_function(lambda: np.float32(0), [], tf.float32))

    generator, discriminator = players()
    discriminator.add(layers.Lambda(lambda x: tf.reshape(through_python(x), (-1, 1)), (1,)))
    model = gan((generator, discriminator))
    fit(model, steps_per_epoch=5)
    assert get_iterations(model) == [5, 5]


def test_nothing_is_traced_again_after_warm_up():
    class CountingGame(gapctl.games.NonSaturating):
        calls = 0

        def payoff(self, *arguments):
            self.calls += 1
            return super().payoff(*arguments)

    model, calls = gan(game=CountingGame()), []
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: calls.append(model.game.calls))
    fit(model, DATA[:52], gapctl.SaddleGapController(), count, epochs=12)
    assert calls[0] == calls[-1]


@pytest.mark.portable
def test_byte_order_and_non_numeric_labels_do_not_change_a_run():
    def train_on(samples, labels=None):
        model = gan(compile={}, probe=None)
        fit(model, samples, y=labels)
        return state(model)

    names = np.array(["cat", "horse"] * 40)
    cases = (DATA.astype(">f8"), names), (DATA.astype(">f4"), names.astype(object))
    expected = train_on(DATA)
    for case in cases:
        np.testing.assert_array_equal(train_on(*case), expected)


def test_a_dataset_with_text_fields_is_read_repeatedly():
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices({"image": DATA, "file": ["a.png"] * len(DATA)})
    batches = create_data_adapter(rows.batch(40), None, None, False, 0).iterate_batches(0, 0, False)
    fields = [next(batches)[0] for _ in range(4)]
    assert all(list(one) == ["image"] for one in fields)
    np.testing.assert_array_equal(
        np.vstack([one["image"] for one in fields]), np.tile(DATA, (2, 1))
    )


@pytest.mark.tensorflow
def test_a_direct_train_step_uses_the_optimizers_of_the_latest_compile():
    model, batch = gan(), (keras.ops.convert_to_tensor(DATA),)
    model.train_step(batch)
    assert int(model.generator_optimizer.iterations) == 1
    model.compile(keras.optimizers.SGD(0.0), keras.optimizers.SGD(0.1))
    before = model.generator.get_weights()[0]
    model.train_step(batch)
    np.testing.assert_array_equal(model.generator.get_weights()[0], before)
    assert int(model.discriminator_optimizer.iterations) == 1
