import math
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rates_of, reading_of

from keras_gapctl.laws import Decision, Limited, PlainRule, TravelBudget
from keras_gapctl.laws.arithmetic import discounted_mean
from keras_gapctl.laws.saddle.health import HealthState, assess


def test_the_plain_rule_matches_a_precomputed_trace():
    law = PlainRule(0.5, 0.1, 0.5, 2.0, 2, max_generator_rate=1.5, normalise=False)
    trace = [  # gap, then R, the generator's and the discriminator's rate, and the reset
        (4.0, 2.0, 1.0, 2.0, False),  # nothing to compare with
        (4.0, 3.0, 0.5, 1.0, True),  # 3 > 2.2
        (3.0, 3.0, 0.5, 1.0, False),
        (1.0, 2.0, 0.5, 1.0, False),  # first decrease
        (1.8, 1.9, 0.5, 1.0, False),  # within the hysteresis, so the count is reset
        (0.1, 1.0, 0.5, 1.0, False),
        (0.0, 0.5, 1.0, 2.0, False),  # second consecutive decrease
        (0.0, 0.25, 1.5, 4.0, False),  # still decreasing, and the generator reaches its limit
        (1.0, 0.625, 0.75, 2.0, True),
    ]
    state, rates = law.initial_state(), (1.0, 2.0)
    for gap, level, *expected, reset in trace:
        state, decision = law.update(state, reading_of(0, *rates, gap))
        rates = decision.generator_rate, decision.discriminator_rate
        assert (state.discounted_gap, *rates) == pytest.approx((level, *expected))
        assert decision.reset_slots == reset


def test_the_plain_rule_divides_by_the_payoff():
    law = PlainRule(discount=0.5)
    state, _ = law.update(law.initial_state(), reading_of(0, 1, 1, gap=2.0, payoff=-4.0))
    assert state.discounted_gap == pytest.approx(0.25)


@given(st.lists(st.floats(0, 100), min_size=1, max_size=30), st.floats(0, 0.999))
def test_the_discounted_mean_is_a_weighted_mean(samples, discount):
    mean = 0.0
    for count, sample in enumerate(samples, 1):
        mean = discounted_mean(mean, sample, discount, count)
    weights = [discount**age for age in reversed(range(len(samples)))]
    expected = sum(w * s for w, s in zip(weights, samples, strict=True)) / sum(weights)
    assert mean == pytest.approx(expected, abs=1e-6)


any_float = st.floats(width=32)
readings = st.integers(1, 6).flatmap(
    lambda steps: st.builds(
        reading_of,
        step=st.integers(1, 10**6),
        generator_rate=st.just(0.0),
        discriminator_rate=st.just(0.0),
        gap=any_float,
        discounted_gap=any_float,
        generator_regret=any_float.map(abs),
        discriminator_regret=any_float.map(abs),
        payoff=any_float,
        payoff_noise=any_float,
        generator_losses=st.tuples(*[any_float] * steps),
        discriminator_losses=st.tuples(*[any_float] * steps),
        generator_weight_norm=any_float,
        discriminator_weight_norm=any_float,
        generator_travel=any_float,
        discriminator_travel=any_float,
        diversity=any_float.map(abs),
        rollbacks=st.integers(0, 10**4),
        steady_steps=st.integers(-10, 10**6),
        batch_size=st.integers(1, 512),
        value=st.sampled_from([None, -2.0]),
        ceiling=st.sampled_from([None, 0.0]),
        steps_left=st.none() | st.integers(0, 10**6),
    )
)


class UnboundedLaw(NamedTuple):
    """Requests the reading's gap and payoff as rates."""

    def initial_state(self):
        return self

    def update(self, state, reading):
        return state, Decision(reading.gap, reading.payoff, "unbounded")


@given(readings)
def test_limits_clamp_any_requested_rate(reading):
    decision = Limited(UnboundedLaw(), 1e-5, 1e-2).update(UnboundedLaw(), reading)[1]
    for requested, rate in zip((reading.gap, reading.payoff), rates_of(decision), strict=True):
        assert rate == (1e-2 if requested > 1e-2 else requested if requested > 1e-5 else 1e-5)


def test_limits_forward_the_laws_initial_rate_and_momentum():
    law = Limited(TravelBudget(opening_rate=1e-4, momentum=0.25), 1e-5, 1e-2)
    assert (law.opening_rate, law.momentum) == (1e-4, 0.25)


def test_readings_and_decisions_are_by_player_and_have_a_shorthand():
    reading = reading_of(0, 1.0, 2.0, 0.0, discriminator_weight_norm=5.0)
    assert (reading.generator_rate, reading.discriminator_weight_norm) == (1, 5)
    by_name = Decision(reading.rates, "why", True)
    assert by_name == Decision(1.0, 2.0, "why", True)
    assert by_name == Decision(discriminator_rate=2, generator_rate=1, reason="why", reset_slots=1)
    assert by_name.discriminator_rate == 2 and not hasattr(reading, "critic_rate")


@pytest.mark.parametrize("law", [PlainRule(), TravelBudget()])
@given(st.lists(readings, min_size=1, max_size=12))
def test_an_unlimited_law_keeps_its_rates_positive_and_finite_for_any_readings(law, sequence):
    state, rates = law.initial_state(), (1e-3, 1e-3)
    for reading in sequence:
        pairs = zip(reading.players.items(), rates, strict=True)
        reading = reading._replace(players={n: p._replace(rate=rate) for (n, p), rate in pairs})
        state, decision = law.update(state, reading)
        rates = decision.generator_rate, decision.discriminator_rate
        assert all(0 < rate < 1e-3 * 3**12.01 for rate in rates)
        assert decision.reason
        assert 0 <= decision.average_horizon < math.inf


@given(st.lists(readings, min_size=1, max_size=12), st.booleans())
def test_health_fails_every_non_finite_loss(sequence, shifted):
    state = HealthState()
    for reading in sequence:
        state, verdict = assess(state, reading, shifted)
        assert np.isfinite(np.hstack([field or 0 for field in state])).all()
        if not all(map(math.isfinite, reading.generator_losses + reading.discriminator_losses)):
            assert verdict.failure
