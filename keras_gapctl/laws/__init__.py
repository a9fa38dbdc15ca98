"""Pure control laws: `(state, reading) -> (state, decision)`."""

from keras_gapctl.laws import averaging, baselines
from keras_gapctl.laws.critical.follow import FollowSchedule
from keras_gapctl.laws.critical.health import overshoots
from keras_gapctl.laws.critical.margin import MeasuredMargin
from keras_gapctl.laws.critical.plain import SaddleNodeRule
from keras_gapctl.laws.critical.records import RateLaw, StepReading
from keras_gapctl.laws.saddle.budget import TravelBudget
from keras_gapctl.laws.saddle.limits import Limited
from keras_gapctl.laws.saddle.plain import PlainRule
from keras_gapctl.laws.saddle.records import Decision, Law, PlayerReading, Reading

__all__ = [
    "Decision",
    "FollowSchedule",
    "Law",
    "Limited",
    "MeasuredMargin",
    "PlainRule",
    "PlayerReading",
    "RateLaw",
    "Reading",
    "SaddleNodeRule",
    "StepReading",
    "TravelBudget",
    "averaging",
    "baselines",
    "overshoots",
]
