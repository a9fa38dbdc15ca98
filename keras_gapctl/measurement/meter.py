"""Turns an interval of training steps and one probe into a `Reading`."""

import copy
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend, games
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.games.data import as_batch, get_batch_size, is_finite
from keras_gapctl.games.evaluator import LossEvaluator
from keras_gapctl.laws.arithmetic import discounted_mean
from keras_gapctl.laws.saddle.records import ROLES, PlayerReading, Reading
from keras_gapctl.measurement import program, shift
from keras_gapctl.measurement.probe import Probe
from keras_gapctl.measurement.state import MeterState
from keras_gapctl.optimizers.sketch import compute_update_ratio

_INTERVALS_BEFORE_GROWTH = 20


class PendingMeasurement(NamedTuple):
    """An interval that has ended. Its probe's `results` are empty if there was no probe."""

    reading: Reading
    results: dict[str, Any]


class IntervalMeter:
    """No method but `measure` waits for the device.

    Attributes:
        batch: The latest batch.
        bad_step: The first step of the last interval whose losses were not finite, if its batch
            was not finite either.
    """

    blocks_on_refresh = False

    def __init__(
        self,
        generator: Any,
        discriminator: Any,
        game: str | games.Game = "non_saturating",
        probe: Probe = Probe(),  # noqa: B008
    ) -> None:
        self.probe, self.state = probe, MeterState()
        self.evaluator = LossEvaluator(generator, discriminator, games.get(game))
        nets = [model for net in self.evaluator.nets for model in net.models]
        frozen_nets = self.evaluator.game.frozen_nets
        self.compiler = Compiler([*nets, *frozen_nets], [self.evaluator.augmentation])
        self.batch: Any = None
        self.bad_step: int | None = None
        self._last_two: deque[Any] = deque(maxlen=2)
        self._batch_size = 0

    @property
    def steps_to_reading(self) -> int:
        return max(self.probe.every * self.state.interval_multiplier - self.state.interval_steps, 0)

    @property
    def steps_to_sync(self) -> int:
        """There is a synchronization point after every `probe.every` steps of an interval."""
        return self.probe.every - self.state.interval_steps % self.probe.every

    def prepare(self, batch: Any) -> None:
        """Checks the game against a typical batch, whose size every later probe then uses."""
        self.evaluator.validate_game(batch)
        self.set_batch(batch)

    def set_batch(self, batch: Any) -> None:
        self.batch = batch
        self.state.batch_size = self._batch_size = get_batch_size(batch)

    def convert_batch(self, batch: Any) -> Any:
        """Returns a training step's batch in the form that `add_batch` takes."""
        return batch

    def refresh(self) -> str:
        """Returns why the game cannot be probed now, or "". A declared game always can."""
        return ""

    def set_previous_batch(self, batch: Any) -> None:
        """Sets the batch that came before the next one. None means that it is unknown."""
        self._last_two.clear()
        self._last_two.extend([] if batch is None else [batch])

    def add_batch(self, batch: Any) -> None:
        self.batch = batch
        self._last_two.append(batch)
        self.state.step += 1
        self.state.interval_steps += 1
        if self.steps_to_reading * self._batch_size < shift.SAMPLES:
            self.state.data.add(as_batch(batch))

    def add_losses(self, step: int, batch: Any, losses: list[float]) -> None:
        if not self.state.losses:
            self.bad_step = None
        if not math.isfinite(sum(losses)) and np.isfinite(self.state.losses).all():
            self.bad_step = None if is_finite(batch) else step
        self.state.losses.append(losses)

    def end_interval(self, invalid_reason: str = "") -> PendingMeasurement:
        """Launches the probe, unless there is an `invalid_reason`, and starts a new interval."""
        state, game = self.state, self.evaluator.game
        results = {} if invalid_reason else self._launch_probe()
        if state.data.end_interval(as_batch(self.batch)) or invalid_reason:
            state.shifted_at = state.disturbed_at = state.step
        reading = Reading(
            state.step,
            {},
            gap=math.nan,
            payoff=math.nan,
            batch_size=self._batch_size,
            value=game.value,
            ceiling=game.ceiling,
            steady_steps=state.step - state.shifted_at,
            span=state.interval_multiplier,
            invalid_reason=invalid_reason,
            gradient_agreement=state.gradient_agreement,
            supervised_loss=state.supervised_loss,
        )
        growth = (state.step - state.disturbed_at) // (_INTERVALS_BEFORE_GROWTH * self.probe.every)
        state.interval_multiplier, state.interval_steps = min(1 + growth, self.probe.stretch), 0
        return PendingMeasurement(reading, results)

    def complete_reading(
        self,
        pending: PendingMeasurement,
        rates: Sequence[float],
        update_norms: Sequence[Sequence[Any]],
    ) -> Reading:
        """Takes fetched results, and each variable's ‖Δθ‖ by side and player."""
        state, reading = self.state, pending.reading
        results = keras.tree.map_structure(np.ndarray.tolist, pending.results)
        players = {
            role: PlayerReading(rates[index], losses=tuple(row[index] for row in state.losses))
            for index, role in enumerate(ROLES)
        }
        state.losses = []
        state.gap = program.compute_gap(results, self.evaluator.game) if results else math.nan
        if math.isfinite(state.gap):
            state.probe_step_sizes = [side["step_size"] for side in results["players"]]
            state.interval_count += 1
            discount = self.probe.discount**reading.span
            state.discounted_gap = discounted_mean(
                state.discounted_gap, state.gap, discount, state.interval_count
            )
        for role, side, norms in zip(ROLES, results.pop("players", ()), update_norms, strict=False):
            # The side's fastest optimizer is the one that the law must keep within its target.
            ratios = [compute_update_ratio(one, side["variable_norms"]) for one in norms]
            measured = {name: side[name] for name in ("regret", "weight_norm", "fitted_gain")}
            players[role] = players[role]._replace(travel=max(ratios, default=math.nan), **measured)
        real, generated = results.pop("spacings", (0, 0))
        return reading._replace(
            players=players,
            gap=state.gap,
            discounted_gap=state.discounted_gap,
            diversity=generated / real if real > 0 else math.nan,
            **results,
        )

    def soften(self, amount: float) -> None:
        """Applies a decision's weight decay to the discriminator.

        Args:
            amount: The decision's `softening`. The weights are multiplied by exp(-amount).
        """
        net = self.evaluator.discriminator

        def scale(factor: Tensor) -> dict:
            net.assign([ops.cast(factor, weight.dtype) * weight for weight in net.read_weights()])
            return {}

        if amount > 0:
            self.compiler.get_function("decay", scale)(np.array(math.exp(-amount), np.float32))
            self.state.disturbed_at = self.state.step  # modes are lost quickly

    def rewind(self, earlier: MeterState, batch: Any) -> None:
        """Discards what was measured since `earlier`, and starts a new interval."""
        kept = {"step": self.state.step, "updated_at": self.state.updated_at}
        empty = {"losses": [], "update_norms": {}, "interval_steps": 0}
        vars(self.state).update(vars(copy.deepcopy(earlier)) | kept | empty)
        self.batch, self.bad_step = batch, None
        self.set_previous_batch(None)
        self.shorten_intervals()

    def shorten_intervals(self) -> None:
        """Ends the interval at the next synchronization point, and restarts their growth."""
        self.state.interval_multiplier = self.state.interval_steps // self.probe.every + 1
        self.state.disturbed_at = self.state.step

    def measure(self) -> dict[str, Any]:
        """Probes on the last two batches, and changes nothing, not even this meter."""
        results = keras.tree.map_structure(np.ndarray.tolist, backend.fetch(self._launch_probe()))
        return results | {"gap": program.compute_gap(results, self.evaluator.game)}

    def _launch_probe(self) -> dict[str, Any]:
        batches = program.select_batches(self.batch, self._last_two, self._batch_size)
        counter = np.array(self.state.step, backend.SEED_DTYPE)
        step_sizes = np.array(self.state.probe_step_sizes, np.float32)
        body = partial(program.compute_measurements, self.evaluator, self.probe)
        return dict(self.compiler.call("probe", body, *batches, counter, step_sizes))
