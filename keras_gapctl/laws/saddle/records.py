"""What goes into a law of the saddle-gap controller, and what comes out."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, Self

ROLES = "generator", "discriminator"
"""The names of a game's players: the one that minimises the payoff, then its opponent."""


class PlayerReading(NamedTuple):
    """One player's part of a measurement interval.

    Attributes:
        rate: The learning rate in force, before the user's schedule scales it.
        regret: What its probe gained on held-out data.
        losses: The raw loss of each step in the interval.
        weight_norm: The norm of all its trainable weights.
        travel: The update ratio ‖Δθ‖ / ‖θ‖ of the interval's last update at `rate`, as the
            median over the player's kernels. NaN if it was not measured.
        fitted_gain: What its probe gained on the batch that it was fitted to.
        user_rate: The rate that the user set, or the peak of the user's schedule.
    """

    rate: float
    regret: float = 0.0
    losses: tuple[float, ...] = ()
    weight_norm: float = 1.0
    travel: float = math.nan
    fitted_gain: float = 0.0
    user_rate: float = math.nan


class Reading(NamedTuple):
    """One measurement interval, as measured at its end.

    Attributes:
        step: Training steps so far.
        players: By name. `reading.generator_rate` is short for `.players["generator"].rate`.
        gap: max f(x, ·) - min f(·, y), from the probes and the game's value.
        discounted_gap: The gap's discounted mean, with the probe's discount.
        payoff: f at the current weights.
        payoff_noise: One draw of the sampling error of a batch's payoff. Its root mean square
            over intervals is the standard deviation.
        batch_size: Samples in a step.
        value, ceiling: The game's, where known.
        steps_left: Until the end of the run, if the controller was told its length.
        steady_steps: Steps since the data was last seen to shift.
        rollbacks: How often the model's training has failed on sound data.
        diversity: How far apart generated samples lie, over how far apart real ones do. It is near
            0 for a dead generator, and NaN in a game without samples.
        separation: The share of pairs of a real and a generated sample that the discriminator
            ranks rightly, less the share that it ranks wrongly. NaN unless augmentation needs it.
        span: How many of the probe's shortest intervals this one is long.
        invalid_reason: Why the interval has no valid measurement, or "" if it has one. A law is
            not given such a reading.
        gradient_agreement: If the generator of a custom step has a supervised loss, the cosine
            between its gradients on two batches. Otherwise None.
        supervised_loss: That loss, also of a declared game, or None. A custom step's includes
            its adversarial terms at a constant score.
        discriminator_penalty: The regularizer that `payoff` has subtracted.
    """

    step: int
    players: Mapping[str, PlayerReading]
    gap: float
    discounted_gap: float = 0.0
    payoff: float = 0.0
    payoff_noise: float = 0.0
    batch_size: int = 1
    value: float | None = None
    ceiling: float | None = None
    steps_left: int | None = None
    steady_steps: int = 0
    rollbacks: int = 0
    diversity: float = math.nan
    separation: float = math.nan
    span: int = 1
    invalid_reason: str = ""
    gradient_agreement: float | None = None
    supervised_loss: float | None = None
    discriminator_penalty: float = 0.0

    @property
    def rates(self) -> dict[str, float]:
        return {name: player.rate for name, player in self.players.items()}

    @property
    def steps(self) -> int:
        """In this interval."""
        return max(len(player.losses) for player in self.players.values())

    @property
    def generator_half(self) -> float:
        """The generator's part of the gap: payoff - min f(·, y)."""
        bound = 0.0 if self.value is None else self.payoff - self.value
        return max(self.generator_regret, bound)

    def __getattr__(self, name: str) -> Any:
        player, _, field = name.partition("_")
        return (
            getattr(self.players[player], field) if player in self.players else _raise_missing(name)
        )


class _Decision(NamedTuple):
    rates: Mapping[str, float]
    reason: str
    reset_slots: bool = False
    average_horizon: float = 0.0
    signals: Mapping[str, float] = MappingProxyType({})
    softening: float = 0.0
    augments: bool = False


class Decision(_Decision):
    """What to do for the next measurement interval.

    Attributes:
        rates: The new learning rates, by player. They may also be given as two numbers, the
            generator's first, and read as `decision.generator_rate`.
        reason: Why, for a person to read.
        reset_slots: Whether the optimizers forget their momentum.
        average_horizon: Steps that the average of the generator's weights spans; 0 for none.
        signals: Numbers behind the decision, for the dashboard.
        softening: Weight decay: the discriminator's weights are multiplied by exp(-softening).
        augments: Whether a convolutional image GAN without an `augment` starts `augment="auto"`.
    """

    def __new__(cls, *values: Any, **fields: Any) -> Self:
        values += tuple(fields.pop(f"{role}_rate") for role in ROLES if f"{role}_rate" in fields)
        if values and not isinstance(values[0], Mapping):
            values = dict(zip(ROLES, values, strict=False)), *values[2:]
        return super().__new__(cls, *values, **fields)

    def __getattr__(self, name: str) -> float:
        player = name.removesuffix("_rate")
        return self.rates[player] if player in self.rates else _raise_missing(name)


class Law(Protocol):
    """A pure control law. Its state is a `NamedTuple` of numbers, which is saved with the model.

    A law may have an `opening_rate`: the highest rate at which a new run starts under it. It
    may have a `momentum`: the most that the optimizers are run with.
    """

    def initial_state(self) -> Any: ...

    def update(self, state: Any, reading: Reading) -> tuple[Any, Decision]: ...


def _raise_missing(name: str) -> Any:
    raise AttributeError(name)
