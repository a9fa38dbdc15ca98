import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import rates_of, reading_of

from keras_gapctl.laws import TravelBudget
from keras_gapctl.laws.averaging import Averaged
from keras_gapctl.laws.baselines import FixedRates

LAW = TravelBudget(hysteresis=0)


def reading(
    rates=(1e-3, 1e-3),
    unit_ratio=10.0,
    unit=1.0,
    advantage=1.0,
    regret=0.7,
    discriminator_regret=0.0,
    slope=0.3,
    **fields,
):
    """The payoff's standard deviation is one `unit`."""
    return reading_of(
        20,
        *rates,
        gap=abs(advantage) * unit,
        batch_size=64,
        payoff=advantage * unit,
        payoff_noise=unit / 8,
        generator_regret=regret * unit,
        discriminator_regret=discriminator_regret * unit,
        generator_fitted_gain=slope * unit,
        generator_losses=(0.0,) * 20,
        generator_travel=unit_ratio * rates[0],
        discriminator_travel=unit_ratio * rates[1],
        **{"value": 0.0} | fields,
    )


def decide(law=LAW, **fields):
    return law.update(law.initial_state(), reading(**fields))[1]


def settle(
    rates=(2e-5, 2e-5), law=LAW, unit_ratio=lambda rates: 10.0, interval_count=100, **fields
):
    state = law.initial_state()
    for _ in range(interval_count):
        state, decision = law.update(state, reading(rates, unit_ratio(rates), **fields))
        rates = rates_of(decision)
    return rates


@pytest.mark.parametrize("start", [(2e-5, 2e-5), (5e-3, 5e-3), (1e-9, 1.0)])
@pytest.mark.parametrize("unit_ratio", [0.1, 50])
def test_from_any_start_any_net_reaches_the_target_update_ratio(start, unit_ratio):
    rates = settle(start, unit_ratio=lambda rates: unit_ratio)
    assert [rate * unit_ratio for rate in rates] == pytest.approx([10 * r for r in settle()])
    assert rates[0] * unit_ratio == pytest.approx(LAW.budget_per_regret)


def test_the_generator_waits_for_an_advantage_and_the_discriminator_does_not():
    generator, discriminator = zip(
        *(settle(advantage=x) for x in (-1, 0.1, 0.2, 0.4, 0.9)), strict=True
    )
    assert generator[0] < generator[1] < generator[2] < generator[3] == generator[4]
    assert generator[0] < generator[4] / 20
    assert len(set(discriminator)) == 1


def test_an_older_generator_with_much_to_gain_in_a_step_waits_for_more_advantage():
    def slowing(regret):
        young, old = (settle(advantage=0.5, regret=regret, steady_steps=n) for n in (0, 6000))
        assert old[1] == young[1]
        return young[0] / old[0]

    assert 1.5 < slowing(regret=0.01) < slowing(regret=0.5) / 2


def test_an_advantage_of_one_standard_deviation_is_enough_however_large_the_regret():
    assert settle(advantage=1.5, regret=8, steady_steps=5000) == settle(
        advantage=1.5, steady_steps=5000
    )


@pytest.mark.parametrize(
    ("advantage", "regret", "expected"), [(0.6, 0.1, 2.25), (9, 1, 2.5), (9, 9, 1)]
)
def test_an_advantage_far_above_the_regret_speeds_the_generator_up(advantage, regret, expected):
    assert settle(advantage=advantage, regret=regret, slope=9)[0] == pytest.approx(
        expected * settle()[0]
    )
    assert settle(advantage=advantage, regret=regret, slope=0.3) == settle()


def test_a_young_generator_needs_no_more_advantage_than_a_flat_discriminators_slope():
    assert settle(advantage=0.15, slope=0.1) == settle()
    old = [settle(advantage=0.15, slope=x, steady_steps=2000) for x in (0.1, 2)]
    assert old[0] == old[1]
    assert settle(advantage=0.15, slope=2)[0] == pytest.approx(settle()[0] / 4)


def test_only_a_long_run_whose_discriminator_is_ahead_starts_augmentation():
    assert decide(steady_steps=4001).augments
    assert not decide(steady_steps=4000).augments
    assert not decide(steady_steps=4001, advantage=0.2).augments
    assert not decide(steady_steps=4001, supervised_loss=1.0, generator_user_rate=1e-3).augments
    assert not decide(TravelBudget(augment=False), steady_steps=4001).augments


def test_a_generator_is_slowed_no_further_in_a_long_run():
    assert settle(steady_steps=3000) > settle(steady_steps=4000) == settle(steady_steps=50_000)


def test_a_gradient_penalty_does_not_hide_the_advantage():
    state = LAW.initial_state()
    decision = LAW.update(state, reading(advantage=-0.5)._replace(discriminator_penalty=0.75))[1]
    assert decision.signals["lead"] == pytest.approx(0.25)


def test_a_pretrained_generator_is_updated_gently_until_the_discriminator_exposes_it():
    usual = settle(advantage=1.1, regret=2)
    assert settle(advantage=1.1, regret=2, diversity=1.0) == usual
    assert settle(advantage=0.9, diversity=1.0, discriminator_regret=2.0) == usual
    generator, discriminator = settle(advantage=0.9, diversity=1.0)
    assert generator < usual[0] / 3 and discriminator == usual[1]


@pytest.mark.parametrize(("user_rate", "expected"), [(1e-3, 1e-3), (1.0, 0.0033)])
def test_a_declared_supervised_loss_keeps_the_users_rate_within_the_budget(user_rate, expected):
    rates = settle(advantage=-1, supervised_loss=1.0, generator_user_rate=user_rate)
    assert rates[0] == pytest.approx(expected)


def test_only_an_advantage_that_is_out_of_reach_decays_the_discriminator():
    assert (
        0
        < decide(advantage=0.5, regret=0.0).softening
        < decide(advantage=0.9, regret=0.0).softening
    )
    assert decide(advantage=0.5, regret=0.0).reason.endswith("the discriminator's weights decay")
    assert (
        decide(advantage=0.5, regret=0.2).softening
        == decide(advantage=-1, regret=0.0).softening
        == 0
    )
    assert decide(advantage=0.5, regret=0.0, value=None).softening == 0
    assert decide(TravelBudget(soften=False), advantage=0.5, regret=0.0).softening == 0


def test_steps_that_shorten_at_most_double_the_rate():
    shortening = settle(unit_ratio=lambda rates: min(10, 0.001 / rates[0]), interval_count=1000)
    assert 1.5 * settle()[0] < shortening[0] < 2 * settle()[0]


def test_one_huge_update_cuts_the_rate_at_once_and_is_forgotten():
    state, rates = LAW.update(LAW.initial_state(), reading())[0], settle()
    state, decision = LAW.update(state, reading(rates, unit_ratio=1e3))
    assert decision.generator_rate < rates[0] / 10
    for _ in range(150):
        state, decision = LAW.update(state, reading(rates_of(decision)))
    assert rates_of(decision) == pytest.approx(rates, rel=1e-3)


def test_a_rate_near_its_target_is_held():
    generator, discriminator = settle()
    near, far = (decide(TravelBudget(), rates=(x * generator, discriminator)) for x in (1.04, 1.1))
    assert near.generator_rate == 1.04 * generator and near.reason.startswith("hold")
    assert far.generator_rate == pytest.approx(generator)
    assert far.reason.startswith("cut: at an advantage of 1 and a regret of 0.7, the target")


def test_a_player_without_gradients_is_not_raised_for_ever():
    assert settle((1e-3, 1e-3), unit_ratio=lambda rates: 0.0) == (1e-3, 1e-3)


def test_rollbacks_and_the_end_of_a_run_lower_both_rates():
    usual = settle(steady_steps=5000)
    assert settle(steady_steps=5000, steps_left=1000) == usual
    assert settle(steady_steps=5000, rollbacks=3) == pytest.approx([r / 2 for r in usual])
    ending = settle(steady_steps=5000, steps_left=0)
    assert all(last < rate / 10 for last, rate in zip(ending, usual, strict=True))


def test_limits_on_the_budget_and_the_ratio_hold():
    assert settle((1, 1), TravelBudget(max_budget=0.01)) == pytest.approx((1e-3, 1e-3))
    generator, discriminator = settle((1, 1), TravelBudget(min_ratio=3, max_ratio=3))
    assert generator / discriminator == pytest.approx(3)


@settings(max_examples=50)
@given(st.floats(1e-6, 1e6), st.floats(0.01, 3), st.floats(-2, 2))
def test_decision_ignores_the_scale_of_the_loss(unit, regret, advantage):
    fields = {"regret": regret, "advantage": advantage, "rates": (1, 1)}
    scaled, plain = decide(unit=unit, **fields), decide(**fields)
    assert (*rates_of(scaled), scaled.softening) == pytest.approx(
        (*rates_of(plain), plain.softening), abs=1e-9
    )


@settings(max_examples=200)
@given(st.floats(), st.floats(), st.floats(), st.floats(min_value=0))
def test_one_interval_at_most_triples_a_rate(regret, unit, advantage, unit_ratio):
    fields = {"regret": regret, "unit": unit, "advantage": advantage, "unit_ratio": unit_ratio}
    state, decision = LAW.update(LAW.initial_state(), reading(**fields))
    assert all(map(math.isfinite, (*state[:-2], state.slope, *sum(state.unit_ratios, ()))))
    assert all(0 < rate <= 3.001e-3 for rate in rates_of(decision))
    assert 0 <= decision.softening <= 1


@pytest.mark.parametrize("law", [LAW, Averaged(FixedRates())])
def test_the_average_starts_again_after_a_shift_and_grows_with_the_run(law):
    horizons = [decide(law, steady_steps=n).average_horizon for n in (0, 500, 3000, 24_000)]
    assert horizons == pytest.approx([0, 50, 200, 2200])


@pytest.mark.parametrize(
    "options",
    [{"discount": 1}, {"max_budget": 0}, {"min_ratio": -1}, {"opening_rate": 0}, {"momentum": 1}],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        TravelBudget(**options)
