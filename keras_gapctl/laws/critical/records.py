"""What goes into a law of the critical-rate controller, and what comes out."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from keras_gapctl.laws.arithmetic import clip

_PROJECTION_BOUND = 10.0


class Request(NamedTuple):
    """The scheduled learning rate of the next step.

    Attributes:
        rate: For that step.
        peak: The highest rate that it will hold soon, as far as is known; at least `rate`.
        slope_scale: The calibrated multiplier of the law's slope limit.
    """

    rate: float
    peak: float
    slope_scale: float = 1.0


class Sighting(NamedTuple):
    """An observable's value x̂, and how close that is to its unstable side, which lies at 1."""

    value: float
    closeness: float


class StepReading(NamedTuple):
    """One update Δθ, as measured after it. g is its gradient and Δθ' the update before it.

    Attributes:
        rate: The learning rate applied.
        loss: The batch's loss before the update.
        update_norm, weight_norm: |Δθ| and |θ|.
        projection: Δθ·Δθ' / |Δθ'|².
        gain: -g·Δθ, the predicted loss decrease.
        undone: g·Δθ', positive if the gradient opposes the previous update.
        momentum: The optimizer's β or β1.
        minimises: False in a game. The loss then says nothing about stability, and `gain` and
            `undone` are known only up to a common factor.
        sighting: The chosen observable, if it is not the projection and was measured now.
        stride: The update ratio |Δθ| / |θ| of the median kernel that moved.
        adaptive: Whether the optimizer divides by the size of its gradients, as Adam does.
        active: The fraction of the kernels' weights that the gradient reaches. Dead units lower it.
    """

    rate: float
    loss: float
    update_norm: float
    weight_norm: float = 1.0
    projection: float = 0.0
    gain: float = 0.0
    undone: float = 0.0
    momentum: float = 0.0
    minimises: bool = True
    sighting: Sighting | None = None
    stride: float = 0.0
    adaptive: bool = False
    active: float = 1.0

    @property
    def observed(self) -> Sighting:
        """The observation, or else the projection: below -1, an oscillation grows."""
        value = clip(self.projection, -_PROJECTION_BOUND, _PROJECTION_BOUND)
        return self.sighting or Sighting(value, -value)


class RateDecision(NamedTuple):
    """The rate of the next step.

    Attributes:
        rate: The learning rate.
        reason: Why, for a person to read.
        margin: 1 far from where the law places the instability, 0 at it.
        slope: By how much the law would let the rate rise in one step.
        signals: Numbers behind the decision.
        headroom: The rate cap for a callback that raises the rate after this decision. By
            default such a rise waits for the next block.
    """

    rate: float
    reason: str
    margin: float = 1.0
    slope: float = 0.0
    signals: Mapping[str, float] = MappingProxyType({})
    headroom: float = 0.0


class RateLaw(Protocol):
    """A pure law. Its state is a `NamedTuple` of numbers, which is saved with the model.

    A block of steps is planned by calling `decide` once for each, on a state that is then thrown
    away. Once the steps are taken, `decide` and `observe` are called in turn for each of them.
    """

    def initial_state(self) -> Any:
        """Return the state before the first update."""

    def decide(self, state: Any, request: Request) -> tuple[Any, RateDecision]:
        """Choose the rate of one step.

        Args:
            state: The law's state.
            request: The scheduled rate of that step.

        Returns:
            The new state and the decision.
        """

    def observe(self, state: Any, reading: StepReading) -> Any:
        """Record one update that passed the health checks.

        Args:
            state: The state that `decide` returned for that update.
            reading: Its measurements.

        Returns:
            The new state.
        """


FOLLOW = "follow: the schedule is safe"
