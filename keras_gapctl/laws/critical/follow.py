"""The critical-rate law that limits nothing."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from keras_gapctl.laws.critical.records import RateDecision, Request, StepReading


class NoState(NamedTuple):
    pass


@dataclass(frozen=True)
class FollowSchedule:
    """Applies the scheduled rate. The controller still measures and recovers."""

    def initial_state(self) -> NoState:
        return NoState()

    def decide(self, state: NoState, request: Request) -> tuple[NoState, RateDecision]:
        return state, RateDecision(request.rate, "follow: nothing is limited", headroom=math.inf)

    def observe(self, state: NoState, reading: StepReading) -> NoState:
        return state
