"""The default critical-rate law, which estimates the stability limit from the updates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras_gapctl.laws.arithmetic import clip, discounted_mean
from keras_gapctl.laws.critical.records import FOLLOW, RateDecision, Request, StepReading
from keras_gapctl.utils.validation import check_range

_PROBE_FRACTION = 1e-8  # of the scheduled rate
_MAX_JUMP = 1e4  # a step that float32 rounds away is still harmless at this multiple
_JUMP_FRACTION = 0.5  # of the safe rate
_DISCOUNT = 0.95
_WARMUP_UPDATES = 80
_MIN_OVERSHOOT = -0.5  # the overshoot at which updates are dominated by drift
_NEGLIGIBLE_DECREASE = 0.05  # of the loss
_SPIKE_FACTOR = 3.0
_MAX_BACKOFF_STEP, _MIN_BACKOFF = 2.0, 0.01
_MAX_VALUE = 1e100  # keeps the arithmetic finite


class MarginState(NamedTuple):
    """Running statistics of `MeasuredMargin`.

    Attributes:
        rates, losses, update_ratios: Discounted sums, with each update weighted by its rate.
        gain, undone: Discounted sums of the readings' fields.
        effective_rate: The last update's rate, or the higher one that its momentum came from.
        target_rate: The rate at which the instability score would be 1.
        min_target_rate: Its recent minimum.
        scaled_peak: The rate that the schedule's peak is scaled to.
        scheduled, peak: The latest scheduled rate, and the highest.
        before_spike: Those two and `scaled_peak`, from before the last spike.
        active, max_active: The discounted mean of the readings' field, and its recent maximum.
    """

    updates: int = 0
    rates: float = 0.0
    losses: float = 0.0
    update_ratios: float = 0.0
    gain: float = 0.0
    undone: float = 0.0
    effective_rate: float = 0.0
    target_rate: float = _MAX_VALUE
    min_target_rate: float = _MAX_VALUE
    backoff: float = 1.0
    scaled_peak: float = 0.0
    scheduled: float = 0.0
    peak: float = 0.0
    before_spike: Sequence[float] = ()
    active: float = 0.0
    max_active: float = 0.0


@dataclass(frozen=True)
class MeasuredMargin:
    """Follows the schedule up to a stability limit, and scales down one that exceeds it.

    An update's instability score is

        hypot(predicted relative loss decrease / gain_scale, update ratio / stride_scale)

    It is dimensionless and proportional to the rate, which gives the target rate of score 1.

    Args:
        gain_scale: The predicted relative loss decrease that scores 1.
        stride_scale: The update ratio that scores 1.
        tolerance: The stability limit, as a multiple of the target rate.
        growth: The slope clamp near the limit: the rate's relative rise in one step.
        release: The relative rise in one step of the minimum target rate.
    """

    gain_scale: float = 2.0
    stride_scale: float = 0.06
    tolerance: float = 2.4
    growth: float = 0.05
    release: float = 0.0005

    def __post_init__(self) -> None:
        for name in ("gain_scale", "stride_scale", "growth", "release"):
            check_range(name, getattr(self, name), 0)
        check_range("tolerance", self.tolerance, 1, ends="[)")

    def initial_state(self) -> MarginState:
        return MarginState()

    def decide(self, state: MarginState, request: Request) -> tuple[MarginState, RateDecision]:
        state = _handle_spikes(state, request.rate)
        peak, min_target_rate = max(state.peak, request.rate), state.min_target_rate
        limit = self.tolerance * min_target_rate
        level = state.scaled_peak or _PROBE_FRACTION * peak
        # A schedule that has decayed to a safe rate is not scaled down any further.
        decayed = (
            self._compute_allowed_rate(min_target_rate, request.rate) * peak / request.rate
            if request.rate
            else level
        )
        target = max(
            self._compute_allowed_rate(min_target_rate, max(peak, request.peak)),
            min(level, decayed),
        )

        slope = self.growth * request.slope_scale
        jump = min(_MAX_JUMP * level, _JUMP_FRACTION * min_target_rate) if state.updates else level
        slope_cap = max(level * (1 + slope), jump)
        scaled_peak = min(target, slope_cap, peak)
        # Scaling by the peak keeps the schedule's shape, so its decay still takes place.
        rate = request.rate * state.backoff * (scaled_peak / peak) if peak else 0.0

        if scaled_peak < peak:
            steep = slope_cap < target
            reason = "clamp: the slope is too steep" if steep else "limit: the peak is too high"
        else:
            reason = (
                FOLLOW if state.backoff == 1 else "backoff: the observable is on its unstable side"
            )
        signals = {"target_rate": state.target_rate, "stability_limit": limit}
        headroom = state.backoff * min(target, slope_cap)
        decision = RateDecision(rate, reason, 1 - rate / limit, rate * slope, signals, headroom)
        return state._replace(scaled_peak=scaled_peak, peak=peak, scheduled=request.rate), decision

    def observe(self, state: MarginState, reading: StepReading) -> MarginState:
        if not _is_informative(reading):
            return state
        # Momentum carries earlier, higher rates into this update.
        effective_rate = max(
            reading.rate, reading.rate + reading.momentum * (state.effective_rate - reading.rate)
        )
        rates = _DISCOUNT * state.rates + effective_rate * effective_rate
        losses = _DISCOUNT * state.losses + effective_rate * abs(reading.loss)
        update_ratios = _DISCOUNT * state.update_ratios + effective_rate * reading.stride
        gain = _DISCOUNT * state.gain + abs(reading.gain)
        undone = _DISCOUNT * state.undone + reading.undone
        overshoot = clip(undone / gain, _MIN_OVERSHOOT, 1.0) if gain else 0.0

        # A hard batch adds to the gain and to the losses alike, so it leaves their ratio alone.
        predicted_decrease = gain / losses if reading.minimises and losses else None
        score = self._compute_score(predicted_decrease, update_ratios / rates, overshoot, reading)
        is_followed = state.scaled_peak >= state.peak
        # Dead units have no gradient, so the score is normalized by the active fraction.
        active = discounted_mean(state.active, reading.active, _DISCOUNT, state.updates + 1)
        # While the rate is clamped the maximum does not decay, or the rate would drift up.
        max_active = max(active, state.max_active / (1 + self.release * is_followed))
        score /= max(active / max_active, _MIN_BACKOFF) if max_active else 1.0
        target_rate = min_target_rate = 1 / clip(score, 1 / _MAX_VALUE, _MAX_VALUE)
        if state.updates >= _WARMUP_UPDATES:
            # A damaged net scores lower, so the estimate may only rise slowly.
            release = self.growth if overshoot == _MIN_OVERSHOOT else self.release
            min_target_rate = min(target_rate, state.min_target_rate * (1 + release))
        return state._replace(
            updates=state.updates + 1,
            rates=rates,
            losses=losses,
            update_ratios=update_ratios,
            gain=gain,
            undone=undone,
            effective_rate=effective_rate,
            target_rate=target_rate,
            min_target_rate=min_target_rate,
            active=active,
            max_active=max_active,
            backoff=_update_backoff(state.backoff, reading),
        )

    def _compute_allowed_rate(self, min_target_rate: float, scheduled: float) -> float:
        """The further `scheduled` exceeds the limit, the closer the result is to the target."""
        limit = self.tolerance * min_target_rate
        return max(min_target_rate, limit * (limit / max(scheduled, limit)))

    def _compute_score(
        self,
        predicted_decrease: float | None,
        update_ratio: float,
        overshoot: float,
        reading: StepReading,
    ) -> float:
        """Per unit of the rate, as its inputs are."""
        damping = 1 - reading.momentum
        # Updates that agree are drift; only the remainder is noise.
        noise_score = (
            (1 + min(overshoot, 0)) * update_ratio / math.sqrt(damping) / self.stride_scale
        )
        if predicted_decrease is None:
            return noise_score
        # Weights near zero have large update ratios at any rate.
        noise_score = min(noise_score, predicted_decrease / damping / _NEGLIGIBLE_DECREASE)
        # SGD diverges once it oscillates. An optimizer that normalises its steps damps itself.
        attenuation = (1 - max(overshoot, 0)) * math.sqrt(damping) if reading.adaptive else 1.0
        return math.hypot(attenuation * predicted_decrease / damping / self.gain_scale, noise_score)


def _is_informative(reading: StepReading) -> bool:
    sizes = reading.loss, reading.stride, reading.gain, reading.undone
    in_range = all(abs(size) < _MAX_VALUE for size in sizes) and 0 <= reading.momentum < 1
    is_solved = reading.minimises and not reading.loss  # such a batch is stable at any rate
    return in_range and 1 / _MAX_VALUE < reading.rate < _MAX_VALUE and not is_solved


def _handle_spikes(state: MarginState, scheduled: float) -> MarginState:
    """A spike would count as the schedule's peak, so it is forgotten once it has passed."""
    if scheduled > _SPIKE_FACTOR * state.scheduled > 0:
        before = state.scheduled, state.peak, state.scaled_peak
        # A restart may return to its old peak. A new height is climbed from the rate in force.
        fraction = state.scheduled / state.peak if scheduled > _SPIKE_FACTOR * state.peak else 1.0
        return state._replace(before_spike=before, scaled_peak=state.scaled_peak * fraction)
    if scheduled * _SPIKE_FACTOR < state.scheduled and state.before_spike:
        level, peak, scaled_peak = state.before_spike
        if level / _SPIKE_FACTOR < scheduled < level * _SPIKE_FACTOR:
            return state._replace(peak=peak, scaled_peak=scaled_peak, before_spike=())
    return state


def _update_backoff(backoff: float, reading: StepReading) -> float:
    """Integral control that holds an extra observable on its stable side."""
    if reading.sighting is None or math.isnan(reading.sighting.closeness):
        return backoff
    step = clip(reading.sighting.closeness, 1 / _MAX_BACKOFF_STEP, _MAX_BACKOFF_STEP)
    return clip(backoff / step, _MIN_BACKOFF, 1.0)
