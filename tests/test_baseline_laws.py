import math

import pytest
from support import reading_of

from keras_gapctl.laws.baselines import FixedRates, GapAware, LinearDecay, LossAverage


def run_law(law, *intervals):
    """Returns the rates after each interval, from (2, 1). An interval is a dict of fields."""
    state, rates, history = law.initial_state(), (2.0, 1.0), []
    for index, fields in enumerate(intervals, 1):
        state, decision = law.update(state, reading_of(10 * index, *rates, 0.0, **fields))
        history.append(rates := (decision.generator_rate, decision.discriminator_rate))
    return history


def test_fixed_rates_are_unchanged():
    assert run_law(FixedRates(), {}, {}) == [(2, 1), (2, 1)]


def test_linear_decay_ends_at_zero():
    intervals = [{"steps_left": left} for left in (30, 20, 10, 0)]
    assert run_law(LinearDecay(), *intervals) == [(1.5, 0.75), (1, 0.5), (0.5, 0.25), (0, 0)]
    with pytest.raises(ValueError, match="total_steps"):
        run_law(LinearDecay(), {})


def test_loss_average_follows_the_trend_within_its_bounds():
    intervals = [{"generator_losses": (loss,)} for loss in (1, 1.01, 2, math.nan, 4, 8, 1)]
    rates = run_law(LossAverage(discount=0, beta_down=0.5, beta_up=1.5, reach=4), *intervals)
    assert [rate for _, rate in rates] == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.375]


@pytest.mark.parametrize(
    ("loss", "factor"), [(2, 1), (2.1, 2**0.5), (9, 2), (1.9, 0.1**0.5), (0, 0.1)]
)
def test_gap_aware_follows_its_formula_and_never_compounds(loss, factor):
    interval = {"discriminator_losses": (loss,), "value": -2.0}
    assert run_law(GapAware(discount=0), interval, interval)[-1] == pytest.approx((2, factor))


def test_gap_aware_smooths_each_step_from_the_ideal_loss():
    interval = {"discriminator_losses": (3, 3), "value": -2.0}
    assert run_law(GapAware(), interval)[0][1] == pytest.approx(2 ** ((1 - 0.95**2) / 0.2))
    with pytest.raises(ValueError, match="value"):
        run_law(GapAware(), {"value": 0.0})
