import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from support import DATA, fit, gan, players, state, stateful_players

import keras_gapctl as gapctl
from keras_gapctl.games import Bilinear, Point, QuadraticSaddle

coordinates = st.floats(-1, 1, width=32, allow_subnormal=False)


def create_toy_meter(game, steps):
    meter = gapctl.GapMeter(Point(0.0), Point(0.0), game, gapctl.Probe(steps=steps))
    meter.record(np.zeros((2, 1)), 0, 0)
    return meter


def measure_gap(meter, x, y):
    for net, position in zip(meter.evaluator.nets, (x, y), strict=True):
        net.structure.position.assign(position)
    return meter.measure()["gap"]


@pytest.fixture(scope="module")
def bilinear():
    return create_toy_meter(Bilinear(), 1)


@pytest.fixture(scope="module")
def quadratic():
    return create_toy_meter(QuadraticSaddle(2.0), 16)


@given(coordinates, coordinates)
@pytest.mark.portable
def test_bilinear_gap_is_exact(bilinear, x, y):
    assert measure_gap(bilinear, x, y) == pytest.approx(abs(x) + abs(y), abs=1e-5)  # perturbation


@given(coordinates, coordinates)
def test_quadratic_gap_is_exact(quadratic, x, y):
    assert measure_gap(quadratic, x, y) == pytest.approx(1.25 * (x * x + y * y), abs=1e-3)


class StationaryGame(gapctl.Game):
    """Sidheekh et al.'s game. At (0, 0) both gradients vanish, yet y is at a minimum."""

    generator_bounds = discriminator_bounds = (-10.0, 10.0)

    def payoff(self, generator, discriminator, batch):
        x, y = generator(batch.x), discriminator(batch.x)
        return ops.exp(-0.01 * (x * x + y * y)) * ((0.3 * x * x + y) ** 2 + (0.5 * y * y + x) ** 2)


def test_a_stationary_point_is_not_mistaken_for_an_equilibrium():
    best_response = math.exp(-1) * (10**2 + 50**2)
    assert measure_gap(create_toy_meter(StationaryGame(), 1), 0, 0) == pytest.approx(
        best_response, rel=1e-4
    )


def test_a_run_is_identical_with_the_probe_on_and_off():
    probed = gan(stateful_players(), probe=gapctl.Probe(every=3, steps=2))
    unprobed = gan(stateful_players(), probe=None)
    before = probed.generator.layers[1].moving_mean.numpy()
    assert "gap" in fit(probed, epochs=2)
    assert "gap" not in fit(unprobed, epochs=2)
    np.testing.assert_array_equal(state(probed), state(unprobed))
    assert not np.array_equal(before, probed.generator.layers[1].moving_mean.numpy())


@pytest.mark.portable
def test_a_saturated_gan_has_a_gap_of_log_4():
    generator, _ = players()
    generator.set_weights([np.zeros((3, 2)), np.array([-5.0, 0.0])])
    discriminator = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
    discriminator.set_weights([np.array([[100.0], [0.0]]), np.array([200.0])])
    meter = gapctl.GapMeter(generator, discriminator)
    meter.record(DATA, 0, 0)
    reading = meter.read(1e-3, 1e-3)
    assert reading.generator_regret + reading.discriminator_regret < 1e-6
    assert reading.gap == pytest.approx(math.log(4))
    assert reading.generator_half == pytest.approx(math.log(4))


class CorrelationGame(gapctl.Game):
    """With pure noise for data, the discriminator can gain only by memorising a batch."""

    def payoff(self, generator, discriminator, batch):
        return ops.mean(discriminator(batch.x)) + 0 * generator(batch.x)


def test_overfitting_the_probes_batch_gives_no_regret():
    critic = keras.Sequential([keras.Input((4000,)), layers.Dense(1, use_bias=False)])
    meter = gapctl.GapMeter(Point(0.0), critic, CorrelationGame(), gapctl.Probe(radius=1.0))
    noise = np.random.default_rng(0).standard_normal((32, 4000))

    meter.record(noise, 0, 0)
    held_out = meter.measure()["gap"]
    meter.record(np.tile(noise[:16], (2, 1)), 0, 0)
    memorised = meter.measure()["gap"]
    assert 0 <= held_out < 0.05 * memorised


def test_a_step_that_overshoots_is_reverted_and_shortened():
    meter = create_toy_meter(QuadraticSaddle(2.0), 1)
    assert measure_gap(meter, 0.01, 0.01) >= 0
    meter.read(1, 1)
    assert max(meter.state.probe_step_sizes) < 1
    gaps = [meter.read(1, 1).gap for _ in range(12)]
    assert min(gaps) >= 0
    assert 0.5 * 2.5e-4 < max(gaps) <= 2.5e-4 + 1e-9


def test_the_trust_region_bounds_the_probe():
    class LinearGame(gapctl.Game):
        def payoff(self, generator, discriminator, batch):
            return generator(batch.x) + discriminator(batch.x)

    meter = gapctl.GapMeter(
        Point(10.0), Point(50.0), LinearGame(), gapctl.Probe(steps=4, radius=0.1)
    )
    meter.record(DATA, 0, 0)
    reading = meter.read(1, 1)
    assert (reading.generator_regret, reading.discriminator_regret) == pytest.approx((1, 5), 1e-4)
