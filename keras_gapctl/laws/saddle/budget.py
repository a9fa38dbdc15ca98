"""The default law: the discounted gap sets a target for each side's update ratio."""

import math
from dataclasses import dataclass

from keras_gapctl.laws.arithmetic import clip
from keras_gapctl.laws.averaging import LONG_RUN_STEPS, SETTLING_STEPS, compute_average_horizon
from keras_gapctl.laws.saddle.records import ROLES, Decision, Reading
from keras_gapctl.laws.saddle.signals import GapState, Signals, UnitUpdateRatio
from keras_gapctl.utils.validation import check_range

_DISCRIMINATOR_SHARE = 0.6  # of the target; a discriminator diverges at a lower rate
_MIN_ADVANTAGE = 0.3  # standard deviations; a discriminator with less gives a poor gradient
_SLOWDOWN_POWER = 2.0  # of the generator's target; with 1, a pretrained generator degrades
_MAX_SPEEDUP = 2.5  # of the generator's target, against a discriminator that is far ahead
_STEPS_IN_REACH = 10.0  # no gradient leads to an advantage beyond this many probe steps
_PRETRAINED_AGE = 10.0  # with faster updates, a new discriminator degrades a pretrained generator
_MAX_RAISE = 3.0  # in an interval, so that a rate which is too high is seen before it does harm


@dataclass(frozen=True)
class TravelBudget:
    """Updates both sides quickly, and keeps the discriminator ahead but within reach.

        rate = target update ratio / update ratio per unit of rate
        the generator's target falls while the discriminator's advantage is small
        and rises while that advantage is more than its next probe step could undo
        the discriminator's weights decay while its advantage is out of the generator's reach

    The names call an update ratio "travel", and its target a "budget". docs/law.md has the law.

    Args:
        discount: ρ of the discounted gap.
        hysteresis: A rate within this share of its target stays as it is.
        budget_per_regret: The generator's usual target. Lower it for a calmer run.
        min_budget, max_budget: Limits on each side's target.
        min_ratio, max_ratio: Limits on the generator's rate over the discriminator's.
        opening_rate: A new run starts at no more than this, where updates are safely measured.
        momentum: The most momentum that the optimizers are run with; None for their own.
        soften: Whether the discriminator's weights may be decayed.
        augment: Whether a long run of an image GAN may start adaptive augmentation.
    """

    discount: float = 0.9
    hysteresis: float = 0.05
    budget_per_regret: float = 0.033
    min_budget: float = 0.001
    max_budget: float = math.inf
    min_ratio: float = 0.0
    max_ratio: float = math.inf
    opening_rate: float = 2e-5
    momentum: float | None = 0.0
    soften: bool = True
    augment: bool = True

    def __post_init__(self) -> None:
        check_range("discount", self.discount, 0, 1, "[)")
        check_range("momentum", self.momentum or 0, 0, 1, "[)")
        for name in ("hysteresis", "min_ratio"):
            check_range(name, getattr(self, name), 0, ends="[)")
        for name in ("budget_per_regret", "min_budget"):
            check_range(name, getattr(self, name), 0)
        for name in ("opening_rate", "max_budget", "max_ratio"):
            check_range(name, getattr(self, name), 0, ends="(]")
        check_range("max_ratio", self.max_ratio, self.min_ratio, ends="[]")

    def initial_state(self) -> GapState:
        return GapState()

    def update(self, state: GapState, reading: Reading) -> tuple[GapState, Decision]:
        """Decides the rates of the next measurement interval.

        Args:
            state: From `initial_state`, or from the last call.
            reading: The measurements of the interval that has ended.

        Returns:
            The next state, and the decision.
        """
        rates, ratios = zip(*((p.rate, p.travel) for p in reading.players.values()), strict=True)
        hold = Decision(reading.rates, "", average_horizon=compute_average_horizon(reading))
        discount = self.discount**reading.span
        if (updated := state.add_reading(reading, discount)) is None:
            return state, hold._replace(reason="hold: the reading is not finite")
        if not all(0 < rate < math.inf for rate in rates) or not all(0 <= x < 1e9 for x in ratios):
            return updated, hold._replace(reason="hold: no update has been measured")

        unit_ratios = tuple(
            UnitUpdateRatio(*saved).add_update(ratio, rate, discount)  # saved as a plain tuple
            for saved, ratio, rate in zip(updated.unit_ratios, ratios, rates, strict=True)
        )
        signals = updated.compute_signals()
        age = clip(reading.steady_steps, 0, LONG_RUN_STEPS) / SETTLING_STEPS
        is_anchored = reading.gradient_agreement is not None
        age += _PRETRAINED_AGE * (updated.is_pretrained and not is_anchored)
        target_advantage, factor = (
            _compute_target_advantage(signals, age),
            _compute_backoff(reading),
        )
        share = 1.0 if is_anchored else _compute_generator_share(signals, target_advantage, age)
        shares = share / math.sqrt(1 + age), _DISCRIMINATOR_SHARE
        targets = [
            min(max(factor * (self.budget_per_regret * x), self.min_budget), self.max_budget)
            for x in shares
        ]
        goals = list(map(_compute_rate, targets, unit_ratios, rates))
        if is_anchored:
            goals = _anchor_to_user_rates(goals, reading, factor)
        elif reading.supervised_loss is not None:  # it keeps teaching without an advantage
            highest = _compute_rate(
                min(self.budget_per_regret, self.max_budget), unit_ratios[0], rates[0]
            )
            goals[0] = max(goals[0], factor * min(highest, reading.generator_user_rate))
        new_rates = list(map(self._approach_rate, rates, self._limit_ratio(*goals)))
        decay = 0.0 if is_anchored else self._compute_weight_decay(signals, reading, targets[1])
        logged = {"lead": signals.advantage, "regret": signals.regret, "slope": signals.slope}
        logged |= {"softening": decay, "lead_wanted": target_advantage}
        for role, target, ratio in zip(ROLES, targets, ratios, strict=True):
            logged |= {f"{role}_budget": target, f"{role}_travel": ratio}
        if reading.gradient_agreement is not None:
            logged["gradient_agreement"] = reading.gradient_agreement
        return updated._replace(unit_ratios=unit_ratios), hold._replace(
            rates=dict(zip(ROLES, new_rates, strict=True)),
            reason=_format_reason(new_rates[0] / rates[0] * new_rates[1] / rates[1], logged),
            softening=decay,
            augments=self.augment and _needs_augmentation(signals, reading),
            signals=logged,
        )

    def _compute_weight_decay(self, signals: Signals, reading: Reading, target: float) -> float:
        """An advantage that is out of the generator's reach is how modes get lost.

        The decay undoes at most as much as one interval of the discriminator's updates can do.
        """
        excess = signals.advantage - _STEPS_IN_REACH * signals.regret - signals.slope
        if not self.soften or reading.value is None or excess <= self.hysteresis:
            return 0.0
        return min(excess, 1) * target * math.sqrt(reading.steps * reading.span)

    def _limit_ratio(self, generator: float, discriminator: float) -> tuple[float, float]:
        """Lowers the rate of whichever side is too fast."""
        return (
            min(generator, discriminator * self.max_ratio),
            min(discriminator, generator / self.min_ratio if self.min_ratio else math.inf),
        )

    def _approach_rate(self, rate: float, goal: float) -> float:
        if rate / (1 + self.hysteresis) <= goal <= rate * (1 + self.hysteresis):
            return rate
        return min(goal, rate * _MAX_RAISE)


def _compute_rate(target: float, unit_ratio: UnitUpdateRatio, rate: float) -> float:
    if unit_ratio.value:
        return target / unit_ratio.value
    # No weight has ever changed: the updates are lost in rounding, or there is no gradient.
    return rate * _MAX_RAISE if rate < TravelBudget.opening_rate else rate


def _anchor_to_user_rates(goals: list[float], reading: Reading, backoff: float) -> list[float]:
    """A supervised loss does not wait for the discriminator, so the user's rate is the floor.

    The generator goes faster only as far as that loss's gradients agree between batches, and the
    discriminator's rate rises no more than in proportion.
    """
    generator, discriminator = (backoff * x.user_rate for x in reading.players.values())
    speedup = max(goals[0] / generator, 1) ** clip(reading.gradient_agreement or 0, 0, 1)
    return [generator * speedup, min(goals[1], discriminator * speedup)]


def _compute_target_advantage(signals: Signals, age: float) -> float:
    """With age, the generator waits for an advantage that one probe step would not undo.

    One standard deviation is always enough: while the generator waits, regret grows with it.
    While it is young, a flat discriminator needs no more than one probe step could gain.
    """
    floor = min(max(signals.slope, 0) + _MIN_ADVANTAGE * age, _MIN_ADVANTAGE)
    return min(floor + signals.regret * math.sqrt(age), 1.0)


def _compute_generator_share(signals: Signals, target_advantage: float, age: float) -> float:
    """It is below 1 until the advantage meets its target, and above 1 if it far exceeds regret."""
    if signals.advantage <= target_advantage:
        return (
            (signals.advantage / target_advantage) ** _SLOWDOWN_POWER
            if signals.advantage > 0
            else 0.0
        )
    if signals.slope <= _MIN_ADVANTAGE:  # a flat discriminator; longer updates would only saturate
        return 1.0
    surplus = signals.advantage / (_MIN_ADVANTAGE + signals.regret * (1 + math.sqrt(age)))
    return clip(min(surplus, _MAX_SPEEDUP) ** _SLOWDOWN_POWER, 1, _MAX_SPEEDUP)


def _needs_augmentation(signals: Signals, reading: Reading) -> bool:
    """A discriminator that stays ahead of a settled generator overfits, and the samples decay."""
    is_long = reading.steady_steps > LONG_RUN_STEPS
    return is_long and signals.advantage > _MIN_ADVANTAGE and reading.supervised_loss is None


def _compute_backoff(reading: Reading) -> float:
    """A run slows after a failure, and within the weight average's horizon of its end."""
    backoff, steps = 1 / math.sqrt(1 + reading.rollbacks), reading.steps or 1
    if reading.steps_left is None:
        return backoff
    remaining = max(reading.steps_left, 0) + steps
    return backoff * min(remaining / (compute_average_horizon(reading) + steps), 1)


def _format_reason(change: float, logged: dict[str, float]) -> str:
    verb = "hold" if math.isclose(change, 1) else "raise" if change > 1 else "cut"
    if "gradient_agreement" in logged:
        return f"{verb}: the supervised gradients agree by {logged['gradient_agreement']:.2f}"
    targets = " and ".join(f"{logged[f'{role}_budget']:.2g} for the {role}" for role in ROLES)
    decay = ", and the discriminator's weights decay" if logged["softening"] else ""
    gap = f"an advantage of {logged['lead']:.2g} and a regret of {logged['regret']:.2g}"
    return f"{verb}: at {gap}, the target update ratio is {targets}{decay}"
