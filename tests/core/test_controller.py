import logging
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
import pytest
from support import DATA, OnBlock, fit, gan, state

import keras_gapctl as gapctl
from keras_gapctl import backend
from keras_gapctl.control.runner import StepRunner
from keras_gapctl.laws import Decision
from keras_gapctl.laws.saddle import budget
from keras_gapctl.optimizers import get_rate

pytestmark = pytest.mark.portable


class CountState(NamedTuple):
    interval_count: int = 0


@dataclass
class ScriptedLaw:
    """Multiplies the rates, and counts intervals."""

    factor: float = 1.0
    horizon: float = 0.0

    def initial_state(self):
        return CountState()

    def update(self, state, reading):
        rates = reading.generator_rate * self.factor, reading.discriminator_rate * self.factor
        decision = Decision(
            *rates, f"test: interval {state.interval_count}", average_horizon=self.horizon
        )
        return CountState(state.interval_count + 1), decision


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    model, start = gan(), tmp_path_factory.mktemp("start") / "start.weights.h5"
    model.save_weights(start)
    return model, start


@pytest.fixture
def model(compiled):
    """A model at step 0 that needs no compiling."""
    compiled[0].load_weights(compiled[1])
    return compiled[0]


def test_state_belongs_to_the_model(model, compiled):
    used = gapctl.SaddleGapController(ScriptedLaw())
    fit(model, DATA, used)
    fit(model, DATA, fresh := gapctl.SaddleGapController(ScriptedLaw()))
    assert fresh.decision.reason == "test: interval 3"
    model.load_weights(compiled[1])
    fit(model, DATA, used)
    assert used.decision.reason == "test: interval 1"


def test_decisions_reach_both_optimizers_within_the_limits(model):
    history = fit(model, DATA, gapctl.SaddleGapController(ScriptedLaw(2), max_rate=0.01), epochs=2)
    assert history["generator_learning_rate"] == pytest.approx([4e-3, 0.01])
    assert history["discriminator_learning_rate"] == pytest.approx([4e-3, 0.01])


def test_the_generator_ends_with_the_average_and_trains_on_from_the_live_weights(model, compiled):
    live = []
    recorder = OnBlock(lambda model, _: live.append(model.generator.get_weights()[0]))
    halving = gapctl.SaddleGapController(ScriptedLaw(horizon=5 / np.log(2)))
    fit(model, DATA, halving, recorder)
    np.testing.assert_allclose(model.generator.get_weights()[0], np.mean(live, axis=0), atol=1e-6)
    fit(model, DATA, halving, recorder)
    model.load_weights(compiled[1])
    fit(model, DATA, gapctl.SaddleGapController(ScriptedLaw()), epochs=2)
    np.testing.assert_array_equal(model.generator.get_weights()[0], live[-1])


def test_weights_set_between_fits_are_kept(model):
    controller = gapctl.SaddleGapController(ScriptedLaw(horizon=50))
    fit(model, DATA, controller)
    model.generator.set_weights([np.full((3, 2), 7.0), np.zeros(2)])
    fit(model, DATA, controller)
    np.testing.assert_allclose(model.generator.get_weights()[0], 7.0, atol=0.02)
    assert not controller.tally["rollback"]


def test_a_new_run_starts_at_the_initial_rate_for_any_higher_user_rate(model, compiled):
    results = []
    for rate in 2e-5, 5e-3:
        model.load_weights(compiled[1])
        model.generator_optimizer.learning_rate = model.discriminator_optimizer.learning_rate = rate
        fit(
            model, DATA, controller := gapctl.SaddleGapController(), recorder := OnBlock(), epochs=7
        )
        results.append(np.concatenate(model.get_weights(), None))
    np.testing.assert_array_equal(*results)
    rates = [reading.discriminator_rate for reading in recorder.readings]
    assert rates[:4] == pytest.approx([2e-5, 6e-5, 1.8e-4, 5.4e-4])
    last = controller.decision.discriminator_rate
    history = fit(model, DATA, gapctl.SaddleGapController(), steps_per_epoch=1)
    assert history["discriminator_learning_rate"] == pytest.approx([last]) and last > 1e-3


def test_another_optimizer_class_resets_the_law():
    model = gan()
    fit(model, DATA, gapctl.SaddleGapController(), epochs=3)
    model.compile(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1))
    history = fit(model, DATA, gapctl.SaddleGapController(min_rate=1e-4), steps_per_epoch=1)
    assert history["generator_learning_rate"] == pytest.approx([1e-4])
    assert model.run_state.controllers["law"]["fields"]["interval_count"] == 0


def run_at_step(step, action):
    return OnBlock(lambda model, reading: reading.step == step and action(model))


def explode_kernel(model):
    kernel = model.discriminator.layers[0].kernel
    kernel.assign(kernel.numpy() * 1000)


def spike_rate(model):
    model.generator_optimizer.learning_rate = 1000 * get_rate(model.generator_optimizer)


@pytest.mark.parametrize("fault", [explode_kernel, spike_rate])
def test_a_fault_is_rolled_back_at_half_the_rates(model, fault, caplog):
    weights_by_step, controller = {}, gapctl.SaddleGapController(ScriptedLaw())
    recorder = OnBlock(
        lambda model, r: weights_by_step.update({r.step: model.generator.get_weights()[0]})
    )
    with caplog.at_level(logging.WARNING):
        history = fit(model, DATA, controller, recorder, run_at_step(120, fault), epochs=14)
    assert controller.tally["rollback"] == 1
    assert model.run_state.controllers["rollbacks"]["fields"] == {"total": 1}
    assert "back to the weights of step 100" in caplog.text
    np.testing.assert_array_equal(weights_by_step[125], weights_by_step[100])
    assert history["generator_learning_rate"][-1] == pytest.approx(5e-4)
    assert int(model.generator_optimizer.iterations.numpy()) == 140


@pytest.mark.parametrize("bad_value", [np.nan, np.inf])
def test_a_non_finite_last_batch_never_reaches_a_checkpoint(model, bad_value, caplog):
    data, states = DATA[:64].copy(), []
    data[-1] = bad_value
    first = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: states.append(state(model)))
    history = fit(model, data, first, gapctl.SaddleGapController(), shuffle=False)
    assert np.isfinite(states).all()
    assert np.isfinite(list(history.values())).all()
    assert "the batch of step 7 holds NaN or Inf" in caplog.text
    assert model.run_state.controllers["rollbacks"]["fields"] == {"total": 0}


def test_repeated_failure_stops_with_healthy_weights(model):
    start = model.generator.get_weights()[0]
    with pytest.raises(gapctl.TrainingFailed, match=r"failed 5 times.*holds NaN"):
        fit(model, DATA * np.nan, gapctl.SaddleGapController(), epochs=9)
    assert np.isfinite(state(model)).all()
    np.testing.assert_array_equal(start, model.generator.get_weights()[0])


def saturate_discriminator(model):
    """Sets weights of about the usual norm, at which it is saturated and has no gradient."""
    model.generator.set_weights([np.zeros((3, 2)), np.array([-1.2, 0.0])])
    kernel = np.zeros((2, 8))
    kernel[0] = 1
    model.discriminator.set_weights([kernel, np.full(8, 0.5), np.full((8, 1), 3.0), np.zeros(1)])


@pytest.mark.parametrize(("shift", "rollbacks"), [(0, 1), (3, 0)])
@pytest.mark.xla
def test_collapse_is_rolled_back_but_a_shift_is_not(model, shift, rollbacks, monkeypatch, caplog):
    monkeypatch.setattr("keras_gapctl.laws.saddle.health._JUMP", np.inf)

    def sample(random, step, count):
        return random.normal([0.5 + shift * (step >= 500), 0], 0.1, (count, 2)), None

    controller = gapctl.SaddleGapController(ScriptedLaw())
    saturator = OnBlock(lambda m, r: 500 <= r.step < 900 and saturate_discriminator(m))
    stream = gapctl.streams.Stream(sample, batch_size=8)
    fit(model, stream, controller, saturator, steps_per_epoch=950)
    assert controller.tally["rollback"] == rollbacks
    assert ("collapse" in caplog.text) == bool(rollbacks)


@pytest.fixture(scope="module")
def growing_intervals(tmp_path_factory):
    """Its intervals are 2 steps long up to step 40, 4 up to step 80, and then 6."""
    model = gan(probe=gapctl.Probe(every=2, stretch=3))
    model.save_weights(start := tmp_path_factory.mktemp("start") / "start.weights.h5")
    return model, start


CONSTANT_STREAM = gapctl.streams.Stream(lambda *_: (DATA[:8], None))


def create_controller_without_decay():
    """Discriminator weight decay would keep the intervals short."""
    return gapctl.SaddleGapController(gapctl.laws.TravelBudget(soften=False))


@pytest.mark.xla
def test_delayed_readings_do_not_depend_on_batch_hooks_or_resumes(growing_intervals, tmp_path):
    (model, start), results = growing_intervals, []
    every_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    for lengths, others in ([110], []), ([110], [every_step]), ([85, 1, 1, 2, 21], []):
        model.load_weights(start)
        recorder = OnBlock()
        for steps in lengths:
            fit(
                model,
                CONSTANT_STREAM,
                create_controller_without_decay(),
                recorder,
                *others,
                steps_per_epoch=steps,
            )
            model.save_weights(tmp_path / "cut.weights.h5")
            model.load_weights(tmp_path / "cut.weights.h5")
        results.append([*state(model), *(reading.gap for reading in recorder.readings)])
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-6)
    steps = [*range(2, 41, 2), *range(44, 81, 4), *range(86, 111, 6)]
    assert [reading.step for reading in recorder.readings] == steps


def test_a_nan_in_pending_steps_is_rolled_back_before_anything_is_saved(growing_intervals, caplog):
    model, start = growing_intervals
    model.load_weights(start)
    corrupted = gapctl.streams.Stream(
        lambda _, at, n: (DATA[:8] * (np.nan if at == 250 else 1), None)
    )
    states = []
    save = OnBlock(lambda model, _: states.append(np.concatenate(model.get_weights(), None)))
    fit(
        model, corrupted, controller := create_controller_without_decay(), save, steps_per_epoch=270
    )
    assert controller.tally["rollback"] == 1 and np.isfinite(states).all()
    assert "the batch of step 250 holds NaN or Inf); back to the weights of step 2" in caplog.text


def test_a_long_interval_has_one_read_per_synchronization_point(growing_intervals, monkeypatch):
    (model, start), events = growing_intervals, []
    model.load_weights(start)
    controller = create_controller_without_decay()
    fit(model, CONSTANT_STREAM, controller, steps_per_epoch=80)
    for owner, name in [
        (StepRunner, "launch"),
        *((backend, n) for n in ("fetch", "read_to_host", "write_variable")),
    ]:
        original = getattr(owner, name)

        def spy(*arguments, name=name, original=original):
            if 92 <= model.run_state.step < 104:
                events.append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, spy)
    fit(model, CONSTANT_STREAM, controller, steps_per_epoch=30)
    # In each of two intervals: one read per synchronization point, and both rates written.
    launch_count = 2 * 3 if backend.HAS_XLA else 12
    assert Counter(events) == {"launch": launch_count, "fetch": 2 * 3, "write_variable": 2 * 2}
    assert "fetch fetch" not in " ".join(events)


@pytest.mark.tensorflow
def test_augmentation_that_the_law_starts_is_saved_and_leaves_the_users_game_alone(
    tmp_path, monkeypatch
):
    def build_model(**options):
        keras.utils.set_random_seed(0)
        generator = keras.Sequential(
            [keras.Input((3,)), keras.layers.Dense(16), keras.layers.Reshape((4, 4, 1))]
        )
        discriminator = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Conv2D(1, 4)])
        game = gapctl.games.NonSaturating(**options)
        return gan((generator, discriminator), game=game, compile={"jit_compile": False})

    monkeypatch.setattr(budget, "_needs_augmentation", lambda _, reading: reading.step >= 30)
    images, model, path = np.full((80, 4, 4, 1), 3, np.float32), build_model(), tmp_path / "a.keras"
    assert "augmentation" not in fit(model, images, gapctl.SaddleGapController(), epochs=2)
    fit(model, images, gapctl.SaddleGapController(), epochs=2)
    model.save(path)
    runs = model, keras.models.load_model(path)
    logs = [fit(x, images, gapctl.SaddleGapController(), epochs=2)["augmentation"] for x in runs]
    assert logs[0] == logs[1] and logs[0][-1] > 0 and model.game.augment is None
    np.testing.assert_allclose(*map(state, runs), atol=1e-6)
    declined = build_model(augment=0)
    assert "augmentation" not in fit(declined, images, gapctl.SaddleGapController(), epochs=4)
