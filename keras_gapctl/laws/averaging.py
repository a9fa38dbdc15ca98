"""The horizon of the moving average of the generator's weights."""

from dataclasses import dataclass
from typing import Any

from keras_gapctl.laws.arithmetic import clip
from keras_gapctl.laws.saddle.records import Decision, Law, Reading

SETTLING_STEPS = 2000
"""About the steps that a generator needs to learn the coarse structure of its data."""

LONG_RUN_STEPS = 2 * SETTLING_STEPS
"""From here on the average grows, so the generator's rate need not fall any further."""
_HORIZON_FRACTION = 0.1  # a longer average lags behind a generator that is still learning


def compute_average_horizon(reading: Reading) -> float:
    """Returns a fraction of the steps since the last distribution shift.

    In a long run, the steps before the generator had settled do not count.
    """
    steps = reading.steady_steps
    return _HORIZON_FRACTION * max(clip(steps, 0, SETTLING_STEPS), steps - SETTLING_STEPS)


@dataclass(frozen=True)
class Averaged:
    """Wraps `law`, and adds the default law's average of the generator's weights."""

    law: Law

    def initial_state(self) -> Any:
        return self.law.initial_state()

    def update(self, state: Any, reading: Reading) -> tuple[Any, Decision]:
        state, decision = self.law.update(state, reading)
        return state, decision._replace(average_horizon=compute_average_horizon(reading))
