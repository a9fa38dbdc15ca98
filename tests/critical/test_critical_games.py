"""`CriticalRateController` on the players of an `AdversarialModel`."""

import keras
import numpy as np
import pytest
from critical_support import Listener
from support import DATA, fit, gan, state

import keras_gapctl as gapctl
from keras_gapctl import CriticalRateController, SaddleGapController, backend
from keras_gapctl.laws import TravelBudget


@pytest.fixture(scope="module")
def reckless(tmp_path_factory):
    """Returns one compiled game with ruinous rates, in its first state."""
    model = gan(optimizer=lambda: keras.optimizers.Adam(5.0, 0.5))
    model.save_weights(path := tmp_path_factory.mktemp("game") / "first.weights.h5")

    def reset():
        model.load_weights(path)
        return model

    return reset


def test_following_changes_nothing():
    plain, model = (gan(compile={"jit_compile": False}, probe=None) for _ in range(2))
    fit(plain)
    controller = CriticalRateController(law="follow", observable="ritz")
    fit(model, DATA, controller)
    np.testing.assert_allclose(state(model), state(plain), atol=1e-6)
    assert len(controller.readings) == 2


def test_one_player_is_limited_and_a_bad_batch_rolls_both_back():
    model, data = gan(compile={"jit_compile": False}, probe=None), np.tile(DATA, (3, 1))
    data[42] = np.nan
    controller = CriticalRateController(5.0, player="discriminator")
    history = fit(model, data, controller)
    assert 1e-3 < history["discriminator_applied_learning_rate"][-1] < 1
    assert sum(name.endswith("applied_learning_rate") for name in history) == 1
    assert history["generator_learning_rate"] == history["discriminator_learning_rate"]
    assert history["discriminator_rollbacks"] == [1] and np.isfinite(history["generator_loss"])
    assert np.abs(np.concatenate([np.ravel(w) for w in model.weights if w.trainable])).max() < 5


def test_the_saddle_gap_controller_proposes_in_either_order(reckless):
    states = []
    for order in (1, -1):
        law = TravelBudget(opening_rate=np.inf)
        controllers = [SaddleGapController(law, keep_momentum=True), CriticalRateController()]
        history = fit(model := reckless(), DATA, *controllers[::order], epochs=3)
        asked, applied = (history[f"generator_{x}_learning_rate"] for x in ("asked", "applied"))
        assert applied[-1] <= asked[-1] < 0.5 and history["generator_clamp_events"][0] >= 5
        states.append(state(model))
    np.testing.assert_array_equal(*states)


def test_a_backup_from_inside_a_block_resumes_exactly(reckless, tmp_path):
    def crash(batch, logs):
        if batch == 47:
            raise KeyboardInterrupt

    def run(*others):
        backup = keras.callbacks.BackupAndRestore(tmp_path, save_freq=45)
        options = {"steps_per_epoch": 60, "epochs": 2}
        history = fit(
            model := reckless(), DATA, CriticalRateController(), backup, *others, **options
        )
        return [*state(model), *history["generator_clamp_events"]]

    unbroken = run()
    with pytest.raises(KeyboardInterrupt):
        run(keras.callbacks.LambdaCallback(on_train_batch_begin=crash))
    np.testing.assert_allclose(run(), unbroken, atol=1e-6)


def test_rollouts_and_a_second_controller_are_refused(reckless):
    with pytest.raises(ValueError, match="Remove `calibration`"):
        fit(reckless(), DATA, CriticalRateController(calibration=gapctl.Rollouts()))
    with pytest.raises(ValueError, match="Keep one"):
        fit(reckless(), DATA, CriticalRateController(), CriticalRateController())


def test_steps_run_in_blocks_and_give_what_single_steps_give(reckless, monkeypatch):
    runs, reads, fetch = [], [], backend.fetch
    monkeypatch.setattr(backend, "fetch", lambda x: reads.append(1) or fetch(x))
    for others in [keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: None)], []:
        fit(model := reckless(), DATA, CriticalRateController(), *others, steps_per_epoch=80)
        reads.clear()
        fit(model, DATA, CriticalRateController(), log := Listener(), *others, steps_per_epoch=40)
        assert {100, 120} <= {report.step for report in log.heard}
        runs.append((log.heard, state(model).tolist(), len(reads)))
    assert runs[0][:2] == runs[1][:2]
    # The probe's intervals have five steps, and the law adds no read to theirs.
    assert (runs[0][2], runs[1][2]) == (40, 8)
