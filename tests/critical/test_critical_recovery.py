"""Exact resumption, and recovery from faults."""

import json
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from critical_support import X, Y, regressor, reused, train, weights
from keras import layers, optimizers

from keras_gapctl import CriticalRateController, TrainingFailed, backend
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.control.recovery import Recovery
from keras_gapctl.experiments.critical.faults import FAULTS, FaultInjector
from keras_gapctl.optimizers.players import Player

# The epoch's fifth batch has a NaN, so a resumed run must roll back as an uninterrupted one does.
CORRUPTED = {"x": np.tile(X, (4, 1))[:600], "y": np.tile(Y, (4, 1))[:600]}
CORRUPTED["x"][35] = np.nan


def build_stateful_model():
    adam = optimizers.Adam(gradient_accumulation_steps=2)
    return regressor(adam, [layers.BatchNormalization(), layers.Dropout(0.2, seed=1)])


def create_controller():
    return CriticalRateController(lambda step: 30 * 0.99**step)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("run"), build_stateful_model()
    savers = [
        keras.callbacks.ModelCheckpoint(directory / "{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(directory / "{epoch}.weights.h5", save_weights_only=True),
    ]
    history = train(model, *savers, create_controller(), epochs=2, **CORRUPTED)
    assert history["rollbacks"] == [1, 2]
    return directory, weights(model), history["clamp_events"][-1]


@pytest.mark.parametrize("is_full_model", [True, False])
def test_a_loaded_model_resumes_exactly(uninterrupted, is_full_model):
    directory, expected, clamp_events = uninterrupted
    if is_full_model:
        model = keras.models.load_model(directory / "1.keras")
    else:
        (model := build_stateful_model()).optimizer.build(model.trainable_weights)
        model.load_weights(directory / "1.weights.h5")
    history = train(model, create_controller(), epochs=2, initial_epoch=1, **CORRUPTED)
    np.testing.assert_allclose(weights(model), expected, atol=1e-5)
    assert history["clamp_events"] == [clamp_events]


def test_a_state_tree_resumes_exactly(uninterrupted):
    """That tree is what `OrbaxCheckpoint` saves."""
    directory, expected, _ = uninterrupted
    model = keras.models.load_model(directory / "1.keras")
    tree = model.get_state_tree("numpy_array")
    model.load_weights(directory / "2.weights.h5")
    model.set_state_tree(tree)
    train(model, create_controller(), epochs=2, initial_epoch=1, **CORRUPTED)
    np.testing.assert_allclose(weights(model), expected, atol=1e-5)
    assert regressor().get_state_tree()["non_trainable_variables"] == {}


@pytest.mark.portable
def test_backup_and_restore_resumes_exactly(uninterrupted, tmp_path):
    def crash(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def run(model, *others):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        train(model, create_controller(), backup, *others, epochs=2, **CORRUPTED)

    with pytest.raises(KeyboardInterrupt):
        run(build_stateful_model(), keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    run(model := build_stateful_model())
    np.testing.assert_allclose(weights(model), uninterrupted[1], atol=1e-5)


def test_a_newer_format_is_rejected_with_its_version(uninterrupted, tmp_path):
    path = tmp_path / "new.weights.h5"
    path.write_bytes((uninterrupted[0] / "1.weights.h5").read_bytes())
    with h5py.File(path, "a") as file:
        group = file["critical_rate_memory/vars"]
        saved = json.loads(group.pop("state")[()].tobytes()) | {"format_version": 99}
        group["state"] = np.frombuffer(json.dumps(saved).encode(), np.uint8)
    with pytest.raises(ValueError, match="format version 99"):
        build_stateful_model().load_weights(path)


def test_an_uncontrolled_models_file_has_no_state_and_clears_it(uninterrupted, tmp_path):
    path, model = (
        tmp_path / "plain.weights.h5",
        keras.models.load_model(uninterrupted[0] / "1.keras"),
    )
    (plain := build_stateful_model()).optimizer.build(plain.trainable_weights)
    plain.save_weights(path)
    with h5py.File(path) as file:
        assert "critical_rate_memory" not in file
    model.load_weights(path)
    assert not model.critical_rate_memory.state.limiters


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_survived_and_explained(fault, caplog):
    model, injector = reused("adam", 0.02), FaultInjector(fault, 70, layer=1)
    batches = ((X[row : row + 8], Y[row : row + 8]) for _ in range(8) for row in range(0, 160, 8))
    callbacks = CriticalRateController(), injector, keras.callbacks.TerminateOnNaN()
    options = {"y": None, "batch_size": None, "epochs": 8, "steps_per_epoch": 20}
    history = train(model, *callbacks, x=injector.corrupt(batches), **options)
    assert len(history["loss"]) == 8 and np.isfinite(history["loss"]).all()
    assert history["loss"][-1] < 0.15 * Y.var()
    assert history["rollbacks"][-1] == (fault != "rate spike")  # a spike never reaches the weights
    assert ("Step 70: rollback" in caplog.text) == (fault != "rate spike")
    assert ("may hold NaN or Inf" in caplog.text) == fault.endswith("batch")


def test_weights_corrupted_after_an_epochs_last_step_never_reach_the_snapshot():
    def explode(epoch, logs):
        if not epoch:
            model.set_weights([1000 * weight for weight in model.get_weights()])

    model, injector = reused(), keras.callbacks.LambdaCallback(on_epoch_end=explode)
    assert train(model, injector, CriticalRateController(), epochs=2)["rollbacks"] == [0, 1]
    assert np.abs(weights(model)).max() < 5


def test_a_rate_that_diverges_is_rolled_back_before_it_overflows(caplog):
    history = train(reused(rate=1.0), CriticalRateController(law="follow"), epochs=5)
    assert "blow-up: a long update" in caplog.text and "not finite" not in caplog.text
    assert history["loss"][-1] < Y.var()


@pytest.mark.portable
def test_repeated_failures_stop_with_healthy_weights_and_a_usable_model():
    model = reused()
    train(model, CriticalRateController())
    healthy = weights(model)
    with pytest.raises(TrainingFailed, match=r"failed 3 times.*may hold NaN or Inf"):
        train(model, CriticalRateController(max_failures=3), x=X * np.nan)
    np.testing.assert_array_equal(weights(model), healthy)
    assert train(model, CriticalRateController())["loss"][0] < Y.var()


def test_a_snapshot_is_at_most_two_copies_of_the_weights():
    model = regressor(optimizers.AdamW(gradient_accumulation_steps=2))
    model.optimizer.build(model.trainable_weights)
    snapshot = Recovery(
        [Player("", [model], model.optimizer, model.weights)], Compiler([model]), 5, 0
    ).snapshot
    assert sum(value.nbytes for value in snapshot.values()) == 2 * weights(model).nbytes


@pytest.mark.tensorflow
def test_files_of_earlier_formats_load_completely_and_resume():
    directory = Path(__file__).parents[1] / "core" / "saved"
    for version in 2, 3:
        model = keras.models.load_model(directory / f"format-{version}-critical.keras")
        limiter = model.critical_rate_memory.state.limiters[""]
        assert limiter.clamp_events == int(model.optimizer.iterations) == 20
        assert limiter.base_rate == pytest.approx(float(model.optimizer.learning_rate))
    expected = json.loads((directory / "format-3-critical.json").read_text())
    np.testing.assert_array_equal(weights(model), np.float32(expected["weights"]))
    history = train(model, CriticalRateController(9.0), epochs=4, initial_epoch=1)
    assert history["clamp_events"] == [39, 59, 79] and history["loss"][-1] < 0.15 * Y.var()

    game = keras.models.load_model(directory / "format-2-critical-game.keras")
    assert {n: limiter.clamp_events for n, limiter in game.run_state.limiters.items()} == {
        "generator": 10,
        "discriminator": 10,
    }


@pytest.mark.portable
def test_a_snapshot_on_an_accelerator_survives_repeated_rollbacks(monkeypatch):
    monkeypatch.setattr(backend, "has_accelerator", lambda: True)
    train(model := regressor(), CriticalRateController())
    healthy, read_to_host = weights(model), backend.read_to_host
    monkeypatch.setattr(
        backend, "read_to_host", lambda x: pytest.fail() if x.ndim else read_to_host(x)
    )
    with pytest.raises(TrainingFailed):
        train(model, CriticalRateController(max_failures=3), x=X * np.nan)
    np.testing.assert_array_equal(weights(model), healthy)
