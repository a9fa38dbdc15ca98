"""The plain critical-rate rule, which assumes a saddle-node at the middle of the rate's range."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from keras_gapctl.laws.arithmetic import clip
from keras_gapctl.laws.critical.records import FOLLOW, RateDecision, Request, StepReading
from keras_gapctl.utils.validation import check_range

_MIN_FRACTION = 1e-4  # keeps u finite at both ends of the range


class SaddleNodeState(NamedTuple):
    started: bool = False
    u: float = 0.0
    max_rate: float = 0.0
    observable: float = 0.0
    closeness: float = 0.0
    has_observation: bool = False
    drift: float = 0.0
    mean_drift: float = 0.0


@dataclass(frozen=True)
class SaddleNodeRule:
    """Clamps the slope of u, where rate = min_rate + sigmoid(u)·(max_rate - min_rate).

    The normal form ẋ = u + x² has a stable branch at distance d = √-u from the fold. It is
    tracked while |du/dt| stays under r_prior = 4·(-u)^1.5. Whenever the schedule is steeper than
    `gamma`·r_prior, or the observable nears its unstable side, u moves by exactly that much.

    r_prior vanishes at u = 0, so the rate stalls at the middle of its range whatever the network
    does. The drift, its mean r̂ and the distance are reported, and take no part in the decision.

    Args:
        gamma: The fraction of r_prior that is allowed.
        min_rate, max_rate: The range. By default it ends at the schedule's peak.
        discount: Of the mean drift.
        epsilon: The least value of -u in the distance and in r_prior.
        alarm: The closeness of the observable that counts as near its unstable side.
    """

    gamma: float = 1.0
    min_rate: float = 0.0
    max_rate: float | None = None
    discount: float = 0.9
    epsilon: float = 1e-6
    alarm: float = 0.9

    def __post_init__(self) -> None:
        for name in ("gamma", "epsilon", "alarm"):
            check_range(name, getattr(self, name), 0)
        check_range("min_rate", self.min_rate, 0, ends="[)")
        check_range("discount", self.discount, 0, 1, "[)")
        if self.max_rate is not None:
            check_range("max_rate", self.max_rate, self.min_rate)

    def compute_distance(self, u: float) -> float:
        """Return the distance √-u from the stable branch at `u` to the fold."""
        return math.sqrt(max(-u, self.epsilon))

    def compute_prior_rate(self, u: float) -> float:
        """Return r_prior, the critical slope at `u`."""
        return 4 * self.compute_distance(u) ** 3

    def initial_state(self) -> SaddleNodeState:
        return SaddleNodeState()

    def decide(
        self, state: SaddleNodeState, request: Request
    ) -> tuple[SaddleNodeState, RateDecision]:
        max_rate = self.max_rate or max(state.max_rate, request.peak)
        span = max_rate - self.min_rate
        if span <= 0:
            return state, RateDecision(request.rate, FOLLOW)
        fraction = clip((request.rate - self.min_rate) / span, _MIN_FRACTION, 1 - _MIN_FRACTION)
        requested_u = math.log(fraction / (1 - fraction))
        u = state.u if state.started else requested_u
        limit = self.gamma * request.slope_scale * self.compute_prior_rate(u)
        change, reason = requested_u - u, FOLLOW
        if change and (abs(change) > limit or state.closeness > self.alarm):
            change, reason = math.copysign(limit, change), "clamp: the slope is gamma * r_prior"

        def compute_rate(u: float) -> float:
            return self.min_rate + span * (1 + math.tanh(u / 2)) / 2

        bound = -math.log(_MIN_FRACTION)
        moved = clip(u + change, -bound, bound)
        signals = {
            "u": moved,
            "drift": state.drift,
            "mean_drift": state.mean_drift,
            "distance": self.compute_distance(u),
            "prior_rate": self.compute_prior_rate(u),
        }
        margin, slope = -math.tanh(moved / 2), compute_rate(moved + limit) - compute_rate(moved)
        state = state._replace(started=True, u=moved, max_rate=max_rate)
        return state, RateDecision(compute_rate(moved), reason, margin, slope, signals)

    def observe(self, state: SaddleNodeState, reading: StepReading) -> SaddleNodeState:
        has_observation = state.has_observation or reading.sighting is not None
        value, closeness = reading.observed
        # Between two observations of a costly observable, the projection must not stand in for it.
        if (has_observation and reading.sighting is None) or not math.isfinite(
            value - state.observable
        ):
            return state
        drift = value - state.observable
        return state._replace(
            observable=value,
            closeness=closeness,
            has_observation=has_observation,
            drift=drift,
            mean_drift=self.discount * state.mean_drift + (1 - self.discount) * abs(drift),
        )
