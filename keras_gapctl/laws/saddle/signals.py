"""What the default law saves about a game. None of it depends on the scale of a loss."""

import math
from typing import NamedTuple

from keras_gapctl.laws.arithmetic import discounted_mean
from keras_gapctl.laws.saddle.records import Reading

_PRETRAINED_DIVERSITY = 0.5  # most new generators make samples that are far less varied than this


class Signals(NamedTuple):
    """The generator's half of the discounted gap, in standard deviations of a sample's payoff.

    Attributes:
        advantage: That half as the game's value bounds it: how far the discriminator is ahead. In a
            game whose value is not known, the whole gap stands in.
        regret: That half as the probe finds it: what the generator can gain in one probe step.
        slope: What that step gains on its own batch. A step can be too long to help on other
            samples, but where this is small too, the discriminator is flat.
    """

    advantage: float
    regret: float
    slope: float = 0.0


class UnitUpdateRatio(NamedTuple):
    """A side's update ratio per unit of rate: at its first update, and as a discounted mean."""

    update_count: int = 0
    first: float = 0.0
    recent: float = 0.0

    @property
    def value(self) -> float:
        """Updates shrink as a run settles. A rate that made up for all of that would diverge."""
        return max(self.recent, (self.first + self.recent) / 2)

    def add_update(self, ratio: float, rate: float, discount: float) -> "UnitUpdateRatio":
        """With accumulated gradients, a step may have no update to measure."""
        if not 0 < ratio / rate < math.inf:
            return self
        recent = discounted_mean(self.recent, ratio / rate, discount, self.update_count + 1)
        return UnitUpdateRatio(self.update_count + 1, self.first or recent, recent)


class GapState(NamedTuple):
    """Discounted means in the payoff's own units, and each player's `UnitUpdateRatio`.

    Attributes:
        discriminator_regret: It is large while the discriminator faces something new.
        is_pretrained: Whether the generator's first samples were varied, and neither that
            regret nor the advantage has ever reached one standard deviation.
    """

    interval_count: int = 0
    variance: float = 0.0
    advantage: float = 0.0
    regret: float = 0.0
    discriminator_regret: float = 0.0
    largest_gap: float = 0.0
    is_pretrained: bool = False
    unit_ratios: tuple[UnitUpdateRatio, ...] = (UnitUpdateRatio(), UnitUpdateRatio())
    slope: float = 0.0

    def add_reading(self, reading: Reading, discount: float) -> "GapState | None":
        """Returns the state with `reading` in its means, or None if that is not finite."""
        count = self.interval_count + 1
        noise = reading.payoff_noise * reading.payoff_noise * reading.batch_size
        # A variance needs more samples than a mean does.
        variance = max(discounted_mean(self.variance, noise, math.sqrt(discount), count), 0.0)
        payoff = reading.payoff + reading.discriminator_penalty
        samples = {
            "advantage": reading.gap if reading.value is None else payoff - reading.value,
            "regret": reading.generator_regret,
            "discriminator_regret": reading.discriminator_regret,
            "slope": reading.generator_fitted_gain,
        }
        means = {
            k: discounted_mean(getattr(self, k), x, discount, count) for k, x in samples.items()
        }
        means |= {"variance": variance, "largest_gap": max(reading.gap, self.largest_gap)}
        if not all(map(math.isfinite, means.values())):
            return None
        was_pretrained = (
            self.is_pretrained if count > 1 else reading.diversity > _PRETRAINED_DIVERSITY
        )
        exposure = max(means["discriminator_regret"], means["advantage"])
        is_pretrained = was_pretrained and exposure < math.sqrt(variance)
        return self._replace(interval_count=count, is_pretrained=is_pretrained, **means)  # type: ignore[arg-type]

    def compute_signals(self) -> Signals:
        # A game without noise has only its gaps to measure by.
        deviation = math.sqrt(self.variance) or self.largest_gap or 1.0
        return Signals(
            self.advantage / deviation, max(self.regret, 0.0) / deviation, self.slope / deviation
        )
