"""There is one blocking read per interval, and reading earlier changes nothing."""

import keras
import numpy as np
import pytest
from critical_support import Spy, X, Y, reused, train, weights
from keras.callbacks import LambdaCallback

from keras_gapctl import CriticalRateController, backend

LONG = {"x": np.tile(X, (10, 1)), "y": np.tile(Y, (10, 1))}  # 200 steps
CORRUPTED = LONG | {"x": np.where(np.arange(1600)[:, None] == 900, np.nan, LONG["x"])}


@pytest.mark.portable
@pytest.mark.parametrize("execution", [1, 20])
def test_an_interval_of_twenty_steps_has_one_blocking_read(execution, monkeypatch):
    model, reads = reused(execution=execution), []
    train(model, CriticalRateController(), **LONG)  # the first intervals of a run are shorter
    for name in "fetch", "read_to_host":
        original = getattr(backend, name)
        monkeypatch.setattr(backend, name, lambda x, n=name, f=original: reads.append(n) or f(x))
    train(model, CriticalRateController(), **LONG)
    # Without a loop, TensorFlow's `fit` itself waits for the logs of every step, and the others'
    # for none. There the first steps are read early, until it is known that no callback has hooks.
    if keras.backend.backend() == "tensorflow":
        assert reads.count("fetch") == (10 if execution == 20 else 200)
    else:
        assert 10 <= reads.count("fetch") < 20
    snapshots, initial_reads = 1 + 200 // 60 + 1, 4
    assert reads.count("read_to_host") <= snapshots * len(model.weights) + initial_reads


@pytest.mark.portable
def test_a_run_does_not_depend_on_steps_per_execution_or_batch_hooks():
    def run(model, *others):
        spy, schedule = Spy(), lambda step: 9.0 if step < 150 else 0.9
        history = train(model, *others, CriticalRateController(schedule, law=spy), **CORRUPTED)
        assert history["rollbacks"] == [1] and np.isfinite(history["loss"])
        return np.concatenate([weights(model), spy.rates])

    model, recorded = reused(), []
    recorder = LambdaCallback(
        on_train_batch_end=lambda *_, **__: recorded.append(weights(recorder.model))
    )
    with_hook = run(model, recorder)
    assert np.isfinite(recorded).all()  # so no checkpoint can contain non-finite weights
    np.testing.assert_array_equal(run(reused()), with_hook)
    np.testing.assert_allclose(run(reused(execution=20)), with_hook, atol=1e-4)


@pytest.mark.portable
@pytest.mark.parametrize("execution", [1, 20])
def test_data_of_unknown_length_ends_each_epoch_with_finite_weights(execution):
    def batches():
        for row in range(0, 920, 8):
            yield CORRUPTED["x"][row : row + 8], CORRUPTED["y"][row : row + 8]

    model, recorded = reused(execution=execution), []
    first = LambdaCallback(
        on_epoch_end=lambda _, logs: recorded.append([logs["loss"], *weights(model)])
    )
    history = train(model, first, CriticalRateController(), x=batches(), y=None, batch_size=None)
    assert history["rollbacks"] == [1] and np.isfinite(recorded).all()
    assert int(model.optimizer.iterations) == 115


def test_a_rate_that_a_callback_sets_per_batch_is_applied_within_an_interval():
    rates = np.concatenate([np.full(100, 0.01), np.linspace(0.01, 0.0101, 50), np.full(50, 1e-3)])
    model, spy = reused(), Spy()
    setter = LambdaCallback(
        on_train_batch_begin=lambda n, logs: model.optimizer.learning_rate.assign(rates[n])
    )
    train(model, setter, CriticalRateController(law=spy), **LONG)
    np.testing.assert_allclose(spy.rates[5:], rates[5:], rtol=1e-5)
