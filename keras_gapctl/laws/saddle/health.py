"""Tells a broken, collapsed or dead run from a healthy one."""

import math
from typing import NamedTuple

from keras_gapctl.laws.arithmetic import discounted_mean
from keras_gapctl.laws.saddle.records import Reading

_JUMP, _JUMP_OVER_USUAL = 0.5, 20.0
_LOSS_EXPLOSION = 1e3
_DISCOUNT, _SHORT_DISCOUNT = 0.95, 0.7
_CONTESTED, _LOST = 0.85, 0.99
_DEAD, _NARROW = 0.1, 0.5  # of the data's diversity
_HELD = 0.999  # of the user's rate, which leaves room for rounding
_COLLAPSE_STEPS = 400
_SHIFT_TIMEOUT_FACTOR = 5


class HealthState(NamedTuple):
    """`advantage`, `diversity` and `supervised_loss` are means over the last few intervals.

    `held_steps` counts, for each side, the steps below the user's rate.
    """

    interval_count: int = 0
    norms: tuple[float, ...] = ()
    usual_growth: float = 0.0
    usual_loss: float = 1.0
    contested_steps: int = 0
    lost_steps: int = 0
    advantage: float = 0.0
    diversity: float | None = None
    best_diversity: float = 0.0
    dead_steps: int = 0
    held_steps: tuple[int, ...] = (0, 0)
    first_supervised_loss: float | None = None
    supervised_loss: float | None = None

    @property
    def is_dead(self) -> bool:
        """Whether the samples are nearly all alike. An untrained generator's often are."""
        return self.diversity is not None and self.diversity < _DEAD

    @property
    def is_narrow(self) -> bool:
        return self.diversity is not None and self.diversity < _NARROW

    @property
    def has_narrowed(self) -> bool:
        return self.diversity is not None and self.diversity <= _NARROW * self.best_diversity

    @property
    def is_lopsided(self) -> bool:
        return self.advantage >= _CONTESTED


class Finding(NamedTuple):
    """`failure` says what went wrong, if anything. A sound run is `contested`, or just `alive`."""

    failure: str = ""
    contested: bool = False
    alive: bool = False


def assess(state: HealthState, reading: Reading, data_shifted: bool) -> tuple[HealthState, Finding]:
    """Assesses one interval. `data_shifted` says whether the data moved since the last snapshot."""
    losses = [loss for player in reading.players.values() for loss in player.losses]
    norms = tuple(max(player.weight_norm, 1.0) for player in reading.players.values())
    payoffs = () if reading.invalid_reason else (reading.payoff,)
    if not all(map(math.isfinite, (*losses, *norms, *payoffs))):
        return state, Finding("a loss or a weight is not finite")
    if reading.invalid_reason:
        return state._replace(norms=()), Finding("", contested=True, alive=True)

    loss = max(map(abs, (*losses, reading.payoff)))
    before = state.norms if state.interval_count and state.norms else norms
    growth = max(now / max(earlier, 1.0) for now, earlier in zip(norms, before, strict=True)) - 1
    # The first two intervals only establish what is usual.
    if state.interval_count > 1 and growth > max(_JUMP, _JUMP_OVER_USUAL * state.usual_growth):
        return state, Finding(f"a player's weights grew {1 + growth:.3g}-fold in one interval")
    if state.interval_count > 1 and not data_shifted and loss > _LOSS_EXPLOSION * state.usual_loss:
        return state, Finding(f"a loss exploded to {loss:.3g}")

    advantage, steps = _compute_advantage(reading), reading.steps
    is_held = (player.rate < _HELD * player.user_rate for player in reading.players.values())
    state = _with_supervised_loss(state, reading.supervised_loss)
    state = _with_diversity(state, reading.diversity, steps)._replace(
        held_steps=tuple(n + steps * x for n, x in zip(state.held_steps, is_held, strict=True)),
        interval_count=state.interval_count + 1,
        norms=norms,
        usual_growth=max(growth, _SHORT_DISCOUNT * state.usual_growth),
        usual_loss=max(loss, _DISCOUNT * state.usual_loss, 1.0),
        contested_steps=state.contested_steps + (steps if advantage < _CONTESTED else 0),
        lost_steps=state.lost_steps + steps if advantage > _LOST else 0,
        advantage=discounted_mean(
            state.advantage, advantage, _SHORT_DISCOUNT, state.interval_count + 1
        ),
    )
    alive = not (state.lost_steps or state.is_dead or reading.diversity < _DEAD)
    contested = advantage < _CONTESTED and not state.has_narrowed
    return state, Finding(_find_collapse(state, data_shifted), contested, alive)


def _find_collapse(state: HealthState, data_shifted: bool) -> str:
    def get_timeout(is_expected: bool) -> int:
        return _COLLAPSE_STEPS * (_SHIFT_TIMEOUT_FACTOR if is_expected or data_shifted else 1)

    # At the start, or just after a shift, both of these are normal for a while.
    if state.dead_steps >= get_timeout(not state.has_narrowed):
        return f"collapse: the samples have been nearly all alike for {state.dead_steps} steps"
    if state.lost_steps >= get_timeout(state.contested_steps < _COLLAPSE_STEPS):
        return f"collapse: the discriminator has won outright for {state.lost_steps} steps"
    return ""


def _with_diversity(state: HealthState, sample: float, steps: int) -> HealthState:
    if not math.isfinite(sample):
        return state
    level = min(sample, 1 / _NARROW)  # one outlier must not outweigh many collapsed ones
    if state.diversity is not None:
        level = discounted_mean(state.diversity, level, _SHORT_DISCOUNT, math.inf)
    stuck = level < _DEAD and level <= state.best_diversity  # and not on its way up
    return state._replace(
        diversity=level,
        best_diversity=max(state.best_diversity, min(level, 1.0)),
        dead_steps=state.dead_steps + steps if stuck else 0,
    )


def _with_supervised_loss(state: HealthState, sample: float | None) -> HealthState:
    if sample is None or not math.isfinite(sample):
        return state
    if state.supervised_loss is None:
        return state._replace(first_supervised_loss=sample, supervised_loss=sample)
    mean = discounted_mean(state.supervised_loss, sample, _SHORT_DISCOUNT, math.inf)
    return state._replace(supervised_loss=mean)


def _compute_advantage(reading: Reading) -> float:
    """0 at equilibrium and 1 when the discriminator wins outright; 0 if the game cannot say.

    A generator with a supervised loss goes on learning against a discriminator that has won.
    """
    is_supervised = reading.gradient_agreement is not None or reading.supervised_loss is not None
    if reading.value is None or reading.ceiling is None or is_supervised:
        return 0.0
    return (reading.payoff - reading.value) / (reading.ceiling - reading.value)
