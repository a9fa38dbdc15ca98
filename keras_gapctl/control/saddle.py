"""One fit under saddle-gap control: what happens after each measurement interval."""

import copy
import logging
import math
import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_gapctl import backend
from keras_gapctl.control.augmentation import AugmentationControl
from keras_gapctl.control.average import WeightAverage
from keras_gapctl.control.gap_monitor import GapMonitor
from keras_gapctl.control.rates import GameRates
from keras_gapctl.control.recovery import NOT_FINITE, Recovery, TrainingFailed
from keras_gapctl.control.session import Monitor, Session
from keras_gapctl.control.state import RunState
from keras_gapctl.laws import Decision, Limited, Reading
from keras_gapctl.laws.saddle.health import HealthState, assess
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.laws.saddle.verdict import format_verdict
from keras_gapctl.measurement.shift import batches_differ
from keras_gapctl.optimizers.access import reset_slots, unwrap
from keras_gapctl.reports import VERDICT, get_category

_SNAPSHOT_STEPS, _SNAPSHOT_STEPS_WHEN_LOPSIDED = 100, 1000
_BACKOFF = 0.5


class PendingUpdate(NamedTuple):
    """What the next synchronization point applies. A rate of None stays as it is.

    The weight average's `horizon` holds until another replaces it.
    """

    rates: tuple[float | None, ...] = ()
    resets: bool = False
    weight_decay: float = 0.0
    horizon: float = 0.0
    applied_at: int = -1
    augments: bool = False


class RollbackCount(NamedTuple):
    """Rollbacks over all fits that no bad batch explains."""

    total: int = 0


class OptimizerTypes(NamedTuple):
    names: tuple[str, ...] = ()


class _SnapshotState(NamedTuple):
    """The rest of the run when the snapshot was taken."""

    rates: list[float]
    controllers: dict[str, Any]
    meter: Any
    batch: Any
    had_diversity: bool


def get_verdict(state: RunState, rollback_count: int = 0) -> str:
    return format_verdict(state.get_record("health", HealthState()), state.step, rollback_count)


class SaddleControl(Monitor):
    """Applies each decision at the first synchronization point, from its reading on, still to come.

    That is at once after a short interval, and one point later after a grown one.

    Args:
        rates: Holds the momentum limit too.
        total_steps: The step count at which the run ends, if it is known.

    Attributes:
        tally: How often each category of decision was taken.
        augmentation: That of an `AdversarialModel`, which the law may enable.
    """

    def __init__(
        self,
        session: Session,
        monitor: GapMonitor,
        average: WeightAverage,
        law: Limited,
        rates: GameRates,
        total_steps: int | None,
    ) -> None:
        self._session, self._state, self._meter = session, session.state, monitor.meter
        self._average, self._law, self._rates, self._total_steps = average, law, rates, total_steps
        self._get_rates = monitor.get_rates
        self.decision: Decision | None = None
        self.augmentation: AugmentationControl | None = None
        self.tally: Counter[str] = Counter()
        self.verdict, self._failure_count, self._is_broken = "", 0, False
        self._next_snapshot: _SnapshotState | None = None

    def start(self, invalid_reason: str, max_failures: int | None, others: Sequence[Any]) -> None:
        """Sets the first rates. With `max_failures`, takes a first snapshot, of `others` too."""
        state, initial, players = (
            self._state,
            self._law.initial_state(),
            self._session.runner.players,
        )
        types = OptimizerTypes(tuple(type(unwrap(p.optimizer)).__name__ for p in players))
        known = state.get_record("optimizers", OptimizerTypes())
        if known.names and known != types:
            state.set_record("law", initial)
        state.set_record("optimizers", types)
        is_new = known != types or state.get_record("law", initial) == initial
        if self._rates.is_waiting or (invalid_reason and known != types):
            self._suspend(invalid_reason or "the game has not been measured yet")
        else:
            self._engage(is_new or self._rates.has_new_optimizers)
        if max_failures:
            others = [*self._average.weights, *others]
            self._session.recovery = Recovery(
                players, self._meter.compiler, max_failures, state.step, others
            )
        # Weights that the user set since the last fit are no sudden growth.
        weights = (map(backend.read_to_host, net.variables) for net in self._meter.evaluator.nets)
        norms = tuple(math.hypot(*map(np.linalg.norm, side)) for side in weights)
        state.set_record("health", self._health._replace(norms=norms))
        self._snapshot = self._capture_state()

    def on_block_end(self, reading: Reading) -> bool:
        state, get_user_rate = self._state, self._rates.get_user_rate
        players = {
            role: x._replace(user_rate=get_user_rate(role)) for role, x in reading.players.items()
        }
        reading = reading._replace(players=players)
        if failure := self._check_health(reading):
            self._roll_back(failure)
            return True
        if reading.invalid_reason:
            self._suspend(reading.invalid_reason)
        elif self._rates.is_waiting:
            self._engage(True)
            self._announce(Decision(*self._get_rates(), "start: both players can be measured"))
        else:
            reading = reading._replace(
                rollbacks=state.get_record("rollbacks", RollbackCount()).total,
                steps_left=max(self._total_steps - reading.step, 0) if self._total_steps else None,
            )
            law_state, decision = self._law.update(
                state.get_record("law", self._law.initial_state()), reading
            )
            state.set_record("law", law_state)
            self._announce(decision)
            rates = tuple(
                None if decision.rates[r] == reading.rates[r] else decision.rates[r] for r in ROLES
            )
            actions = decision.reset_slots, decision.softening, decision.average_horizon
            pending = PendingUpdate(rates, *actions, self._pending.applied_at, decision.augments)
            state.set_record("pending", pending)
        self.on_tick()
        return False

    def on_tick(self) -> None:
        pending, step = self._pending, self._state.step
        if pending.applied_at == step:
            return
        if pending.rates:
            self._rates.update(pending.rates)
            self._meter.soften(pending.weight_decay)
            for player in self._session.runner.players if pending.resets else ():
                reset_slots(player.optimizer)
            if pending.augments and self.augmentation:
                self.augmentation.enable()
        self._average.update(self._meter.compiler, pending.horizon)
        self._state.set_record("pending", PendingUpdate(horizon=pending.horizon, applied_at=step))

    def on_epoch_begin(self, epoch: int) -> None:
        self._rates.update()  # a callback may have loaded an earlier state

    def on_epoch_end(self) -> None:
        """The last step of an unfinished interval may have broken the weights, but no loss."""
        weights = (weight for player in self._session.runner.players for weight in player.weights)
        if self._session.recovery and not all(
            np.isfinite(backend.read_to_host(w)).all() for w in weights
        ):
            self._roll_back("a weight is not finite")

    def finish(self) -> None:
        """A run does not end with a generator that has collapsed, however recently."""
        health, failure = self._health, "collapse: the samples are nearly all alike"
        has_collapsed = health.is_dead and health.has_narrowed
        if self._session.recovery and has_collapsed and not self._has_data_shifted():
            if self._snapshot.had_diversity:
                self._roll_back(failure)
            elif self._failure_count:  # it collapsed again after a rollback
                self._roll_back(failure, is_fatal=True)
        self._session.recovery = None
        if self._is_broken:
            self._conclude("Failed: the losses are not finite. Start again with `recover=True`.")
        else:
            self._conclude(get_verdict(self._state, self.tally["rollback"]))

    @property
    def _health(self) -> HealthState:
        return self._state.get_record("health", HealthState())

    @property
    def _pending(self) -> PendingUpdate:
        return self._state.get_record("pending", PendingUpdate())

    def _engage(self, is_new: bool) -> None:
        """A new run starts at the law's initial rate, at which updates are safely measured."""
        if is_new:
            self._state.set_record("pending", self._pending._replace(rates=(), weight_decay=0.0))
            self._meter.shorten_intervals()
        is_supervised = self._state.meter.gradient_agreement is not None
        highest = self._law.opening_rate if is_new and not is_supervised else math.inf
        pairs = ((rate, self._law.clamp(min(rate, highest))) for rate in self._get_rates())
        self._rates.update([None if new == rate else new for rate, new in pairs], is_waiting=False)

    def _suspend(self, reason: str) -> None:
        self._rates.release()
        self._state.set_record("law", self._law.initial_state())
        self._state.set_record("pending", PendingUpdate())
        self._meter.shorten_intervals()
        text = f"wait: {reason}, so the optimizers run as you configured them"
        if not (self.decision and self.decision.reason == text):
            logging.getLogger("keras_gapctl").warning("Step %d: %s", self._state.step, text)
        self._announce(Decision(*self._get_rates(), text))

    def _check_health(self, reading: Reading) -> str:
        """Returns the failure that calls for a rollback, if any, and updates the snapshot."""
        recovery, step = self._session.recovery, self._state.step
        health, finding = assess(self._health, reading, data_shifted=False)
        if finding.failure and self._has_data_shifted():
            health, finding = assess(self._health, reading, data_shifted=True)
        self._state.set_record("health", health)
        self._is_broken = not recovery and "not finite" in finding.failure
        if not recovery or finding.failure:
            return finding.failure if recovery else ""
        period = _SNAPSHOT_STEPS if finding.contested else _SNAPSHOT_STEPS_WHEN_LOPSIDED
        candidate, self._next_snapshot = self._next_snapshot, None
        if not (finding.alive and (candidate or step - recovery.step >= period)):
            return ""
        if not candidate and reading.step < step:  # the next reading must confirm the latest steps
            recovery.begin_snapshot(step)
            self._next_snapshot = self._capture_state()
        elif recovery.commit_snapshot() if candidate else recovery.update_snapshot(step):
            self._snapshot, self._failure_count = candidate or self._capture_state(), 0
        else:  # an overflow can hide behind finite losses
            return NOT_FINITE
        return ""

    def _capture_state(self) -> _SnapshotState:
        # `copy.deepcopy` is slow on long lists of numbers.
        records, meter = pickle.loads(pickle.dumps((self._state.controllers, self._meter.state)))
        is_diverse = self._health.diversity is not None and not self._health.is_dead
        return _SnapshotState(self._get_rates(), records, meter, self._meter.batch, is_diverse)

    def _has_data_shifted(self) -> bool:
        return batches_differ(self._snapshot.batch, self._meter.batch)

    def _roll_back(self, failure: str, is_fatal: bool = False) -> None:
        recovery, state, snapshot = self._session.recovery, self._state, self._snapshot
        assert recovery
        self._session.discard_pending()
        total = state.get_record("rollbacks", RollbackCount()).total + (
            self._meter.bad_step is None
        )
        if self._meter.bad_step is not None:
            failure += f" (the batch of step {self._meter.bad_step} holds NaN or Inf)"
        pending = PendingUpdate(horizon=self._pending.horizon, applied_at=state.step)
        state.controllers = copy.deepcopy(snapshot.controllers)
        state.set_record("rollbacks", RollbackCount(total))
        state.set_record("pending", pending)
        self._meter.rewind(snapshot.meter, snapshot.batch)
        self._failure_count, self._next_snapshot = self._failure_count + 1, None
        try:
            reason = recovery.roll_back(failure, state.step, self._failure_count, is_fatal)
        except TrainingFailed as error:
            self._conclude(f"Failed: {error}")
            raise
        finally:
            self._average.mark_current()
        rates = (rate * _BACKOFF**self._failure_count for rate in snapshot.rates)
        decision = self._law.limit(Decision(*rates, reason))
        self._rates.update(list(decision.rates.values()))
        self._announce(decision)

    def _announce(self, decision: Decision) -> None:
        self.decision = decision
        self.tally[get_category(decision.reason)] += 1
        signals = {**decision.signals, "average_horizon": decision.average_horizon}
        scalars = {f"control/{name}": value for name, value in signals.items()}
        self._session.report(self._state.step, scalars, decision.reason)

    def _conclude(self, verdict: str) -> None:
        self.verdict = verdict
        self._session.report(self._state.step, text=f"{VERDICT}: {verdict}")
