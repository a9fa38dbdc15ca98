"""Short runs, shifted losses and runs with no rate given, through a real `fit`."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from sklearn.datasets import load_digits
from support import predict

from keras_gapctl import CriticalRateController

IMAGES, LABELS = load_digits(return_X_y=True)
IMAGES = np.float32(IMAGES / 16)
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def build_classifier(optimizer, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10)])
    model.compile(optimizer, CROSS_ENTROPY, **options)
    return model


def fit_rows(model, rows, batch_size, *callbacks, **options):
    options |= {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    return model.fit(IMAGES[rows], LABELS[rows], batch_size, **options).history


def draw_rows(count):
    return np.random.default_rng(0).integers(len(IMAGES), size=count)


def compute_accuracy(model):
    return np.mean(np.argmax(predict(model, IMAGES), -1) == LABELS)


def assert_unchanged_by_control(build_optimizer, rows, batch_size, **options):
    plain, controlled = (build_classifier(build_optimizer()) for _ in range(2))
    fit_rows(plain, rows, batch_size, **options)
    history = fit_rows(controlled, rows, batch_size, CriticalRateController(), **options)
    assert (history["clamp_events"][-1], history["rollbacks"][-1]) == (0, 0)
    np.testing.assert_allclose(predict(controlled, IMAGES), predict(plain, IMAGES), atol=1e-3)
    assert compute_accuracy(controlled) > 0.75


@pytest.mark.portable
def test_fifteen_full_batch_updates_are_unchanged():
    assert_unchanged_by_control(lambda: optimizers.Adam(1e-2), slice(None), len(IMAGES), epochs=15)


def test_twenty_five_accumulated_updates_are_unchanged():
    def build_optimizer():
        return optimizers.Adam(1e-2, gradient_accumulation_steps=32)

    assert_unchanged_by_control(build_optimizer, draw_rows(800 * 32), 32)


def test_twenty_five_updates_of_large_batches_are_unchanged():
    assert_unchanged_by_control(lambda: optimizers.Adam(1e-2), draw_rows(25 * 1024), 1024)


def test_balanced_class_weights_are_unchanged(caplog):
    probabilities = 0.65**LABELS
    rows = np.random.default_rng(0).choice(len(LABELS), 9600, p=probabilities / probabilities.sum())
    weights = dict(enumerate(len(rows) / 10 / np.bincount(LABELS[rows])))
    assert_unchanged_by_control(lambda: optimizers.SGD(0.01, 0.9), rows, 32, class_weight=weights)
    assert not caplog.text


def test_an_offset_in_a_contrastive_loss_changes_no_decision():
    def compute_loss(offsets, embeddings):
        logits = ops.matmul(embeddings[:, 0], ops.transpose(embeddings[:, 1])) / 0.1
        return ops.logsumexp(logits, -1) - ops.diagonal(logits) + offsets

    keras.utils.set_random_seed(0)
    stack = [layers.Dense(32, "tanh"), layers.Dense(8), layers.UnitNormalization()]
    model = keras.Sequential([keras.Input((2, 64)), *stack])
    model.compile("adam", compute_loss)
    model.optimizer.build(model.trainable_weights)
    initial_values = [(v, v.numpy()) for v in [*model.variables, *model.optimizer.variables]]
    views = np.random.default_rng(0).normal(IMAGES[:1280, None], 0.1, (1280, 2, 64))

    def fit_with_offset(rate, offset):
        for variable, value in initial_values:
            variable.assign(value)
        callbacks = [CriticalRateController(rate)]
        options = {"shuffle": False, "verbose": 0, "callbacks": callbacks}
        history = model.fit(views, np.full(len(views), offset), 32, **options).history
        return history["clamp_events"][0], history["applied_learning_rate"][0]

    assert fit_with_offset(0.01, 0.0) == fit_with_offset(0.01, -1.0) == (0, pytest.approx(0.01))
    limited = [fit_with_offset(10.0, offset) for offset in (0.0, -1.0, 10.0)]
    assert limited[0][1] < 0.1
    np.testing.assert_allclose(limited[1:], [limited[0]] * 2, rtol=0.01)


@pytest.mark.portable
def test_a_first_update_that_is_too_long_is_discarded_without_a_rollback(caplog):
    model = build_classifier(optimizers.Adam(10.0))
    initial_outputs = predict(model, IMAGES)
    fit_rows(model, slice(64), 64, CriticalRateController())
    np.testing.assert_array_equal(predict(model, IMAGES), initial_outputs)
    history = fit_rows(model, draw_rows(60 * 64), 64, CriticalRateController())
    assert history["rollbacks"] == [0] and not caplog.text and compute_accuracy(model) > 0.85


def test_repeated_restarts_end_on_tiny_targets():
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(32, "relu"), layers.Dense(1, kernel_initializer="zeros")]
    model = keras.Sequential([keras.Input((64,)), *stack])
    model.compile(optimizers.Adam(), "mse")
    rows = draw_rows(200 * 32)
    targets = 1e-3 * (LABELS[rows, None] - 4.5)
    model.fit(IMAGES[rows], targets, 32, callbacks=[CriticalRateController("auto")], verbose=0)
    assert np.mean((model(IMAGES[rows]) - targets) ** 2) < 0.6 * targets.var()


def test_without_recovery_the_first_update_is_a_probe():
    model = build_classifier(optimizers.Adam(10.0))
    history = fit_rows(model, slice(64), 64, CriticalRateController(recover=False))
    assert history["applied_learning_rate"] == pytest.approx([1e-7], rel=0.1)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_auto_trains_with_no_rate_given_and_decays_in_every_fit(optimizer, caplog):
    model = build_classifier(optimizer)
    for _ in range(2):
        history = fit_rows(model, draw_rows(40 * 32), 32, CriticalRateController("auto"), epochs=4)
        first, *_, last = history["applied_learning_rate"]
        assert last < first / 100 and first > 1e-3
    assert compute_accuracy(model) > 0.95 and "held the learning rate" not in caplog.text


def test_auto_needs_the_default_law_and_the_length_of_an_epoch():
    with pytest.raises(ValueError, match="needs the default law"):
        CriticalRateController("auto", law="follow")
    batches = ((IMAGES[:8], LABELS[:8]) for _ in range(9))
    with pytest.raises(ValueError, match="Pass `steps_per_epoch`"):
        build_classifier("sgd").fit(batches, callbacks=[CriticalRateController("auto")], verbose=0)
