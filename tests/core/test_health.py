"""Collapsed generators, and the verdict on a run."""

import re

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, OnBlock, fit, gan, reading_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keras_gapctl as gapctl
from keras_gapctl.laws.saddle.health import HealthState, assess
from keras_gapctl.laws.saddle.verdict import format_verdict
from keras_gapctl.measurement.diversity import compute_spacing

pytestmark = pytest.mark.portable


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    model = gan(probe=gapctl.Probe())
    model.save_weights(start := tmp_path_factory.mktemp("start") / "start.weights.h5")
    return model, start


@pytest.fixture
def model(compiled):
    compiled[0].load_weights(compiled[1])
    return compiled[0]


def collapse_at(steps):
    """Returns a callback that makes the generator output the data's mean for all noise."""

    def collapse(model, reading):
        if reading.step in steps:
            model.generator.set_weights([np.zeros((3, 2)), DATA.mean(0)])

    return OnBlock(collapse)


def create_slow_controller():
    """Its rates are too low to reverse `collapse_at`."""
    return gapctl.SaddleGapController(max_rate=1e-6)


def measure_sample_std(model):
    return model.generate(200).std(0).min()


def test_spacing_is_the_mean_distance_to_a_nearest_neighbour():
    points = np.float32([0, 1, 3, 7, 15, 31, 63, 127])[:, None] * np.float32([0.6, 0.8])
    assert float(compute_spacing(points)) == pytest.approx(np.mean([1, 1, 2, 4, 8, 16, 32, 64]))
    two_outputs = np.tile(np.float32([[5.0], [-5.0]]), (16, 1))
    assert float(compute_spacing(two_outputs)) == 0


@given(st.lists(st.floats(0, 3), min_size=1, max_size=40))
def test_an_interval_with_collapsed_samples_is_never_snapshotted(diversities):
    state = HealthState()
    for diversity in diversities:
        reading = reading_of(0, 1, 1, 0, discriminator_losses=(1.0,) * 20, diversity=diversity)
        state, finding = assess(state, reading, False)
        assert not (finding.alive and (diversity < 0.1 or state.is_dead))


def test_a_generator_with_slowly_rising_diversity_is_not_collapsed():
    state = HealthState()
    for diversity in np.geomspace(1e-4, 0.09, 300):
        reading = reading_of(0, 1, 1, 0, discriminator_losses=(1.0,) * 20, diversity=diversity)
        state, finding = assess(state, reading, False)
        assert not finding.failure
    assert format_verdict(state, 6000, 0).startswith(
        "Untrained: after 6,000 steps, the samples are 9%"
    )


@pytest.mark.xla
def test_a_collapse_is_rolled_back_to_an_earlier_snapshot(model, caplog):
    controller = create_slow_controller()
    fit(model, DATA, controller, collapse_at([240]), steps_per_epoch=1000)
    assert "nearly all alike for 400 steps; back to the weights of step 200" in caplog.text
    assert measure_sample_std(model) > 0.1
    assert "after 1,000 steps and 1 rollback," in controller.verdict


def test_a_collapse_just_before_the_end_is_rolled_back(model):
    controller = create_slow_controller()
    fit(model, DATA, controller, collapse_at([240]), steps_per_epoch=560)
    assert controller.tally["rollback"] == 1
    assert measure_sample_std(model) > 0.1


@pytest.mark.xla
def test_an_unrecoverable_run_fails_and_the_dashboard_reports_it(model, tmp_path):
    controller = gapctl.SaddleGapController(max_rate=1e-6, max_failures=2)
    callbacks = controller, collapse_at(range(140, 9999)), gapctl.Dashboard(tmp_path)
    with pytest.raises(gapctl.TrainingFailed, match=r"2 times.*all alike.*from step 100\. Check"):
        fit(model, DATA, *callbacks, steps_per_epoch=3000)
    assert measure_sample_std(model) > 0.1
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("verdict")
    assert event.tensor_proto.string_val[0].decode().strip() == controller.verdict
    assert controller.verdict.startswith("Failed: Training failed")


@pytest.mark.xla
def test_without_recovery_a_collapse_is_still_reported(model, caplog):
    controller = gapctl.SaddleGapController(max_rate=1e-6, recover=False)
    fit(model, DATA, controller, collapse_at([100]), steps_per_epoch=500)
    assert controller.verdict.startswith("Collapsed:") and controller.verdict in caplog.text


@pytest.mark.xla
def test_fit_ends_with_its_verdict(model, capsys):
    controller = gapctl.SaddleGapController()
    model.fit(DATA, batch_size=8, steps_per_epoch=5, callbacks=[controller], verbose=2)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Too early to tell")
    model.fit(DATA, batch_size=8, steps_per_epoch=600, callbacks=[controller], verbose=2)
    assert capsys.readouterr().out.splitlines()[-1] == controller.verdict
    assert re.match(r"(Healthy|Narrow): after 605 steps, the samples are", controller.verdict)


@pytest.mark.parametrize("keep", [False, True])
def test_momentum_is_disabled_unless_keep_momentum_is_set(keep):
    results = []
    for beta_1 in (0.0, 0.9):
        model = gan(optimizer=lambda beta=beta_1: keras.optimizers.Adam(1e-3, beta))
        fit(model, DATA, gapctl.SaddleGapController(keep_momentum=keep), epochs=3)
        assert model.generator_optimizer.get_config()["beta_1"] == beta_1
        results.append(model.generator.get_weights()[0])
    assert np.array_equal(*results) != keep


@pytest.mark.parametrize(
    ("supervised_loss", "advice"), [(None, "gradient penalty"), (0.5, "adversarial loss more")]
)
def test_the_advice_for_narrow_samples_fits_the_generators_loss(supervised_loss, advice):
    state = HealthState()
    for _ in range(20):
        reading = reading_of(0, 1, 1, 0, discriminator_losses=(1.0,) * 20, diversity=0.3)
        state, _ = assess(state, reading._replace(supervised_loss=supervised_loss), False)
    verdict = format_verdict(state, 400, 0)
    assert verdict.startswith("Narrow") and advice in verdict
