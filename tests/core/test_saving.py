import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from support import DATA, OnBlock, fit, gan, state, stateful_players

import keras_gapctl as gapctl
from keras_gapctl.measurement.shift import ShiftState

STEPS = {"steps_per_epoch": 13}  # every epoch ends inside an interval, and inside a pass


def build_model(seed=0):
    return gan(stateful_players(seed), seed=seed)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """A run of three epochs, and the checkpoints that it wrote."""
    directory, model = tmp_path_factory.mktemp("uninterrupted"), build_model()
    copy = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: (
            epoch == 1 and shutil.copytree(directory / "b", directory / "kept")
        )
    )
    callbacks = [
        gapctl.SaddleGapController(),
        keras.callbacks.ModelCheckpoint(directory / "{epoch}.keras"),
        keras.callbacks.ModelCheckpoint(directory / "{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.BackupAndRestore(directory / "b", save_freq=8),
        copy,
    ]
    history = fit(model, DATA, *callbacks, epochs=3, **STEPS)
    return model, directory, history


def assert_same_run(model, other):
    np.testing.assert_allclose(state(model), state(other), atol=1e-5)
    np.testing.assert_allclose(model.generate(4), other.generate(4), atol=1e-5)
    assert model.run_state.step == other.run_state.step


def test_a_checkpoint_resumes_exactly(uninterrupted):
    model, directory, history = uninterrupted
    loaded = keras.models.load_model(directory / "1.keras")
    resumed = fit(loaded, DATA, gapctl.SaddleGapController(), initial_epoch=1, epochs=3, **STEPS)
    assert_same_run(model, loaded)
    for name, values in resumed.items():
        assert values == pytest.approx(history[name][1:], abs=1e-5)


def test_weights_and_a_backup_from_inside_an_epoch_resume_exactly(uninterrupted):
    model, directory, _ = uninterrupted
    other, controller = build_model(seed=7), gapctl.SaddleGapController()
    other.load_weights(directory / "2.weights.h5")
    fit(other, DATA, controller, initial_epoch=2, epochs=3, **STEPS)
    assert_same_run(model, other)

    fit(other, DATA, controller, steps_per_epoch=4)
    fit(
        other,
        DATA,
        controller,
        keras.callbacks.BackupAndRestore(directory / "kept"),
        epochs=3,
        **STEPS,
    )
    assert_same_run(model, other)


@pytest.mark.portable
def test_a_model_saved_between_fits_resumes_a_stream_exactly(tmp_path):
    model, stream = gan(), gapctl.streams.ring(batch_size=8)
    model.save_weights(tmp_path / "start.weights.h5")
    fit(model, stream, gapctl.SaddleGapController(), steps_per_epoch=23)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(state(model), state(loaded))
    fit(loaded, stream, gapctl.SaddleGapController(), steps_per_epoch=19)

    model.load_weights(tmp_path / "start.weights.h5")
    fit(model, stream, gapctl.SaddleGapController(), steps_per_epoch=42)
    assert_same_run(model, loaded)


def test_a_newer_format_is_rejected_with_its_version(uninterrupted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("keras_gapctl.control.migrations.FORMAT_VERSION", 99)
        uninterrupted[0].save(tmp_path / "new.keras")
        uninterrupted[0].save_weights(tmp_path / "new.weights.h5")
    with pytest.raises((ValueError, TypeError), match="format version 99"):
        keras.models.load_model(tmp_path / "new.keras")
    with pytest.raises(ValueError, match="format version 99"):
        build_model().load_weights(tmp_path / "new.weights.h5")


def test_a_saved_record_that_does_not_match_its_class_is_an_error(uninterrupted):
    model = keras.models.load_model(uninterrupted[1] / "1.keras")
    fields = model.run_state.controllers["law"]["fields"]
    fields["renamed"] = fields.pop("regret")
    with pytest.raises(ValueError, match=r"saved 'law' state.*'renamed'"):
        fit(model, DATA, gapctl.SaddleGapController())


def test_any_model_keeps_a_run_state_and_named_arrays_in_its_files(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.save_weights(tmp_path / "plain.weights.h5")
    storage = model.critical_rate_memory
    storage.state.step, storage.state.controllers["law"] = 7, {"type": "Any", "fields": {"a": (1,)}}
    storage.arrays.update({"average/0": np.arange(6.0).reshape(2, 3), "count": np.array(3)})
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.critical_rate_memory.state == storage.state
    np.testing.assert_equal(loaded.critical_rate_memory.arrays, storage.arrays)

    model.load_weights(tmp_path / "plain.weights.h5")
    assert (storage.state.step, storage.state.controllers, storage.arrays) == (0, {}, {})


def load_saved_model(version):
    directory = Path(__file__).parent / "saved"
    model = keras.models.load_model(directory / f"format-{version}.keras")
    expected = json.loads((directory / f"format-{version}.json").read_text())
    np.testing.assert_allclose(state(model), expected["state"])
    return model, expected


@pytest.mark.portable
@pytest.mark.parametrize(("version", "step"), [(1, 23), (2, 48)])
def test_a_file_of_an_earlier_format_loads_completely_and_resumes(version, step):
    model, expected = load_saved_model(version)
    meter = model.meter.state
    assert (model.run_state.step, len(meter.losses)) == (step, 3)
    assert list(vars(meter.data).values()) == list(
        expected.get("data", vars(ShiftState())).values()
    )
    law = model.run_state.get_record("law", gapctl.laws.TravelBudget().initial_state())
    assert (law.interval_count, law.advantage) == (
        expected["law"]["blocks"],
        expected["law"]["lead"],
    )

    # The law keeps its gap, and restarts at the initial rate to measure the update ratios again.
    model.meter.compiler.jit = "auto"  # the file has XLA off
    fit(model, DATA, gapctl.SaddleGapController(), recorder := OnBlock(), steps_per_epoch=82)
    first, last = recorder.readings[0], recorder.readings[-1]
    assert first.discriminator_rate == pytest.approx(2e-5)
    assert last.discriminator_rate > 1e-4 and last.steady_steps == step + 82


def test_a_game_of_format_3_loads_completely():
    model, expected = load_saved_model(3)
    law = model.run_state.get_record("law", gapctl.laws.TravelBudget().initial_state())
    assert json.loads(json.dumps(law[:8])) == list(expected["law"].values())
    assert (model.run_state.step, *vars(model.meter.state.data).values()) == (
        48,
        *expected["data"].values(),
    )
    np.testing.assert_allclose(model.generate(2, seed=0), expected["samples"], atol=1e-6)
