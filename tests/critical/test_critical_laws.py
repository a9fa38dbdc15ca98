"""The critical-rate laws, on lists of numbers and on systems whose answer is known."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.special import ai_zeros, logit

from keras_gapctl import Rollouts
from keras_gapctl.laws import FollowSchedule, MeasuredMargin, SaddleNodeRule
from keras_gapctl.laws.critical.health import StepHealth, after_failure, assess, overshoots
from keras_gapctl.laws.critical.records import Request, Sighting, StepReading

ANY = st.floats() | st.floats(-3, 3)
READINGS = st.builds(
    StepReading,
    *[ANY] * 7,
    momentum=st.floats(0, 0.999),
    minimises=st.booleans(),
    stride=ANY,
    adaptive=st.booleans(),
    active=st.floats(0, 1),
    sighting=st.none() | st.builds(Sighting, ANY, ANY),
)


@pytest.mark.parametrize("law", [MeasuredMargin(), SaddleNodeRule(), FollowSchedule()])
@given(st.lists(st.tuples(st.floats(0, 1e6), READINGS), min_size=1, max_size=12), st.integers(1, 8))
def test_rates_stay_finite_and_within_the_schedule_for_any_readings(law, steps, repeats):
    state, highest = law.initial_state(), 0.0
    for scheduled, reading in steps * repeats:
        state, decision = law.decide(state, Request(scheduled, scheduled))
        highest = max(highest, scheduled)
        limit = highest if isinstance(law, SaddleNodeRule) else scheduled
        assert 0 <= decision.rate <= limit * (1 + 1e-9)
        assert math.isfinite(decision.margin) and math.isfinite(decision.slope)
        state = law.observe(state, reading)


@given(st.lists(READINGS, max_size=30))
def test_the_backoff_stays_within_its_limits_for_any_readings(readings):
    health = StepHealth()
    for reading in readings:
        health, failure = assess(health, reading)
        assert failure or math.isfinite(reading.loss)
        health = after_failure(health) if failure else health
        assert 0 < health.cut <= 1


def integrate_normal_form(control, u, time, time_step=1e-3):
    """Integrate ẋ = u + x² from the stable branch, with u ← control(u) every time_step."""
    x = -math.sqrt(-u)
    for _ in range(round(time / time_step)):
        u = control(u)
        x += time_step * (u + x * x)
    return u, x


@pytest.mark.parametrize("gamma", [0.25, 1.0, 2.0])
def test_on_the_normal_form_the_clamp_holds_the_known_lag(gamma):
    """With du/dt = 4γ(-u)^1.5, x = -c·√-u solves the normal form for c = γ + √(γ² + 1)."""
    law = SaddleNodeRule(gamma * 1e-3, max_rate=1.0)
    state, _ = law.decide(law.initial_state(), Request(0.02, 1.0))

    def control(_):
        nonlocal state
        state, decision = law.decide(state, Request(1.0, 1.0))
        return logit(decision.rate)

    u, x = integrate_normal_form(control, state.u, time=30)
    assert u == pytest.approx(-((3.892**-0.5 + 2 * gamma * 30) ** -2), rel=0.01)
    assert -x / math.sqrt(-u) == pytest.approx(gamma + math.hypot(gamma, 1), rel=0.02)


@pytest.mark.parametrize("slope", [0.01, 1.0])
def test_on_the_normal_form_an_unclamped_ramp_escapes_where_airy_says(slope):
    law, start = FollowSchedule(), -9.0

    def field(time, x):
        _, decision = law.decide(law.initial_state(), Request(start + slope * time, math.inf))
        return decision.rate + x * x

    def escaped(time, x):
        return x[0] - 1e4

    escaped.terminal = True
    time = solve_ivp(field, (0, 20 / slope), [-3.0], events=escaped, rtol=1e-8).t_events[0][0]
    assert start + slope * time == pytest.approx(-ai_zeros(1)[0][0] * slope ** (2 / 3), rel=0.01)


def test_the_plain_rule_by_hand():
    law = SaddleNodeRule(gamma=0.1, min_rate=1.0, max_rate=3.0)
    state = law.initial_state()._replace(started=True, u=-4.0, observable=0.5)
    state = law.observe(state, StepReading(1.0, 1.0, 1.0, projection=0.2))
    state, decision = law.decide(state, Request(3.0, 3.0))
    assert decision.rate == pytest.approx(1 + 2 / (1 + math.exp(0.8)))
    expected = {"u": -0.8, "drift": -0.3, "mean_drift": 0.03, "distance": 2, "prior_rate": 32}
    assert decision.signals == pytest.approx(expected)


def test_the_plain_rule_clamps_a_gentle_slope_only_near_the_unstable_side():
    law = SaddleNodeRule(max_rate=1.0)
    state = law.initial_state()._replace(started=True, u=-1.0)
    assert law.decide(state, Request(0.27, 1.0))[1].rate == pytest.approx(0.27)
    alarmed = law.observe(state, StepReading(1.0, 1.0, 1.0, projection=-1.0))
    assert law.decide(alarmed, Request(0.27, 1.0))[1].reason.startswith("clamp")


def run_parabola(schedule, curvature=10.0, momentum=0.0, noise=0.1, law=MeasuredMargin()):  # noqa: B008
    """The applied rates of SGD on a noisy parabola, with negligible update ratios."""
    state, x, update, rates = law.initial_state(), 1.0, 0.0, []
    for scheduled, target in zip(
        schedule, np.random.default_rng(0).normal(0, noise, 9999), strict=False
    ):
        state, decision = law.decide(state, Request(scheduled, scheduled))
        gradient, previous = curvature * (x - target), update
        update = momentum * update - decision.rate * gradient
        terms = {"gain": -gradient * update, "undone": gradient * previous, "momentum": momentum}
        loss = curvature * (x - target) ** 2 / 2
        state = law.observe(state, StepReading(decision.rate, loss, abs(update), 1e6, **terms))
        x += update
        rates.append(decision.rate)
    assert abs(x) < 10 * noise
    return np.array(rates)


@pytest.mark.parametrize("curvature", [1e-2, 1.0, 1e4])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_the_default_finds_a_parabolas_limit_at_any_scale(curvature, momentum):
    limit = (2 + 2 * momentum) / curvature
    rates = run_parabola([1000 * limit] * 600, curvature, momentum)[200:]
    assert 0.01 * limit < rates.min() and rates.max() < limit


def test_a_safe_schedule_is_followed_exactly_after_the_first_steps():
    schedule = 0.05 * np.cos(np.linspace(0, np.pi / 2, 300))
    np.testing.assert_allclose(run_parabola(schedule)[30:], schedule[30:])


@pytest.mark.parametrize("level", [0.05, 50.0])
@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_a_decrease_takes_effect_at_once_and_lasts(level, momentum):
    rates = run_parabola([level] * 200 + [level / 10] * 100, momentum=momentum)
    assert rates[200] == pytest.approx(rates[199] / 10, rel=0.1)
    assert rates[199] / 20 < rates[-1] < rates[199] / 5


def compute_target_rate(active_fractions, **fields):
    law = MeasuredMargin()
    state, reading = law.initial_state()._replace(**fields), StepReading(0.1, 1.0, 1.0, gain=0.2)
    for fraction in active_fractions:
        state = law.observe(state, reading._replace(active=fraction))
    return state.target_rate


def test_the_score_is_normalized_by_the_active_fraction():
    assert compute_target_rate([0.3] * 100) == pytest.approx(1.0)  # sparse from the start
    assert compute_target_rate([0.6] * 10 + [0.15] * 150) == pytest.approx(0.25, rel=0.1)
    assert compute_target_rate([0.6] * 10 + [0.15] * 3000) == pytest.approx(1.0)  # the new normal
    held_back = compute_target_rate([0.6] * 10 + [0.15] * 3000, scaled_peak=0.1, peak=1.0)
    assert held_back == pytest.approx(0.25)


def test_a_rate_that_has_decayed_below_a_falling_limit_is_still_followed():
    law = MeasuredMargin()
    state = law.initial_state()._replace(
        updates=99, scaled_peak=1.0, peak=1.0, scheduled=0.1, min_target_rate=0.05
    )
    assert law.decide(state, Request(0.1, 1.0))[1].rate == pytest.approx(0.1)
    assert law.decide(state._replace(min_target_rate=0.02), Request(0.1, 1.0))[1].rate < 0.03


def test_a_spike_is_held_and_then_forgotten():
    rates = run_parabola([0.05] * 100 + [50.0] * 20 + [0.05] * 50)
    assert rates.max() < 0.2
    np.testing.assert_allclose(rates[-20:], 0.05)


def test_a_spike_late_in_a_decay_stays_far_from_the_limit_and_leaves_the_decay_alone():
    rates = run_parabola([0.05] * 100 + [0.005] * 20 + [5.0] * 3 + [0.005] * 5)
    assert rates[120:].max() < 0.2 / 3
    assert rates[-1] == pytest.approx(0.005)


def test_warm_restarts_return_to_the_same_rate():
    cycle = list(0.05 * np.cos(np.linspace(0, np.pi / 2, 100)))
    np.testing.assert_allclose(run_parabola(cycle * 3)[100:], cycle * 2)


def build_steady_health(count=20):
    health = StepHealth()
    for _ in range(count):
        health, _ = assess(health, StepReading(0.1, 0.2, 0.1, 10.0))
    return health


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize(
    ("steps", "is_damaged"),
    [
        ([(5e4, 9.0), *[(2.0, 0.1)] * 9], False),  # a hard batch, and the long update it causes
        ([(5.0, 0.1)] * 10, False),  # shifted data
        ([(5.0 * 0.9**n, 2.0) for n in range(10)], False),  # the same, with long updates
        ([(0.2, 9.0), *[(2.0, 0.1)] * 5], True),  # one update damages the net
        ([(2.0**n, 1.0) for n in range(5)], True),  # it diverges
    ],
)
def test_a_hard_batch_is_told_from_a_damaged_net_at_any_scale(steps, is_damaged, scale):
    health, failures = StepHealth(), []
    for loss, update in [(0.2, 0.1)] * 20 + steps:
        health, failure = assess(health, StepReading(0.1, loss * scale, update / scale, 10 / scale))
        failures.append(failure)
    assert any(failures) == is_damaged


@pytest.mark.parametrize(
    ("update", "gain", "fails"), [(9, 500, True), (9, 1, False), (1, 500, False)]
)
def test_only_a_long_update_that_overshoots_its_own_batch_fails_at_once(update, gain, fails):
    assert (
        bool(assess(build_steady_health(), StepReading(0.1, 5.0, update, 10.0, gain=gain))[1])
        == fails
    )


@given(st.floats(1e-9, 1e9), st.floats(1e-9, 1e9), st.booleans(), st.randoms(use_true_random=True))
def test_the_default_law_has_no_units(loss_unit, rate_unit, adaptive, random):
    law, draws = MeasuredMargin(), [[random.random() for _ in range(3)] for _ in range(100)]

    def rates(loss_unit, rate_unit):
        state = law.initial_state()
        for loss, gain, stride in draws:
            state, decision = law.decide(state, Request(50 * rate_unit, 50 * rate_unit))
            yield (rate := decision.rate / rate_unit)
            terms = {"gain": rate * gain * loss_unit, "stride": rate * stride, "adaptive": adaptive}
            state = law.observe(state, StepReading(decision.rate, loss * loss_unit, 1.0, **terms))

    assert list(rates(loss_unit, rate_unit)) == pytest.approx(list(rates(1, 1)), rel=1e-6)


def test_a_backoff_is_released():
    health = after_failure(build_steady_health())
    assert health.cut == 0.5
    for _ in range(150):
        health, _ = assess(health, StepReading(0.1, 0.2, 0.1, 10.0))
    assert (health.cut, health.failures) == (1.0, 0)


def test_overshoot_is_a_doubled_loss_or_a_growing_oscillation():
    calm = [StepReading(0.1, 1.0, 0.1)] * 7
    assert not overshoots([calm[0]._replace(loss=0.5**step) for step in range(40)])
    assert not overshoots([*calm, calm[0]._replace(loss=1.9)])
    assert overshoots([*calm, calm[0]._replace(loss=2.1)])
    assert overshoots([reading._replace(projection=-1.1) for reading in calm])


@pytest.mark.parametrize(
    ("tracked", "scale"),
    [((True, True, True), 1.5), ((True, False, True), 1.0), ((False, True, True), 0.5)],
)
def test_calibration_stops_below_the_first_overshoot(tracked, scale):
    assert Rollouts().rescale(1.0, dict(zip((1.0, 1.25, 1.5), tracked, strict=True))) == scale
