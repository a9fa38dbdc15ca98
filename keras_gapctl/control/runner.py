"""Launches training steps with their optimizers intercepted, in as few calls as is fast."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.games.data import count_bytes, stack_batches
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.measurement.meter import PendingMeasurement
from keras_gapctl.optimizers.access import get_optimizer_variables, limit_momentum
from keras_gapctl.optimizers.interceptor import UpdateInterceptor, UpdateRecord
from keras_gapctl.optimizers.players import Player

_ACCELERATOR_LOOP_BYTES = 2**20
_STACK_BYTES = 2**26


@dataclass(eq=False)
class PendingSteps:
    """Consecutive steps that the device may still be working on.

    Attributes:
        batches: Empty if the device read them itself.
        logs: What the last step returned to its caller.
        records: A row for each step, which `StepRunner.unpack` reads.
        end_step: The model's step count after them.
        measurement: That of an interval which ends with them.
    """

    count: int
    batches: Sequence[Any]
    logs: Any
    records: Any
    end_step: int = 0
    measurement: PendingMeasurement | None = None


class StepRunner:
    """The compiled steps of one model, which later fits reuse.

    Args:
        step: Trains on a batch. Returns its caller's logs, and the scalars to record by name.
        variables: Those that `step` uses besides the nets' and the optimizers'.
        is_detailed: Whether the updates are recorded as the critical-rate laws need them.

    Attributes:
        momentum_limit: The most momentum that the next steps are run with, if there is a limit.
        stack_size: How many batches may be stacked for one compiled loop. 0 means no loop.
    """

    def __init__(
        self,
        step: Callable[[Any], tuple[Any, dict[str, Tensor]]],
        players: Sequence[Player],
        compiler: Compiler,
        variables: Sequence[keras.Variable],
        is_detailed: bool,
    ) -> None:
        self._step, self.players, self.compiler = step, players, compiler
        records_gradient = is_detailed and len(players) == 1
        with backend.strategy_scope(compiler.strategy):
            self.interceptors = [
                UpdateInterceptor(p, is_detailed, records_gradient) for p in players
            ]
        self._variables = list(variables)
        for one in self.interceptors:
            self._variables += [*get_optimizer_variables(one.player.optimizer), *one.variables]
        self.momentum_limit: float | None = None
        self.stack_size, self._has_accelerator = 0, backend.has_accelerator()
        self._scalar_names: list[str] = []

    def get_optimizer_name(self, player: Player) -> str:
        """Returns the name by which the user knows a player's optimizer."""
        return player.prefix_name("optimizer") if player.name in ("", *ROLES) else player.name

    def get_side(self, role: str) -> list[UpdateInterceptor]:
        return [one for one in self.interceptors if one.player.role == role]

    def launch(self, batches: Sequence[Any]) -> PendingSteps:
        """Launches as many of the first `batches` as one call takes."""
        return self.compiler.run_with_fallback(partial(self._launch, batches))

    def launch_loop(self, source: Any, start: int, count: int) -> PendingSteps | None:
        """Launches up to `count` steps on a backend's `source`. Returns None if it cannot loop."""
        name = f"loop {self.momentum_limit}"
        if loop := self.compiler.get_loop(name, self._run_step, self._variables, source):
            logs, records, count = loop(source, start, count)
            return PendingSteps(count, (), logs, records)
        return None

    def unpack(self, steps: PendingSteps) -> tuple[dict[str, np.ndarray], list[UpdateRecord]]:
        """Returns each scalar and each player's record, with a row for each fetched step."""
        rows, start, records = np.atleast_2d(steps.records)[: steps.count], 0, []
        for one in self.interceptors:
            records.append(one.unpack_records(rows[:, start : start + one.record_size]))
            start += one.record_size
        return dict(zip(self._scalar_names, rows[:, start:].T, strict=True)), records

    def _launch(self, batches: Sequence[Any]) -> PendingSteps:
        size = max(count_bytes(batches[0]), 1) if self.stack_size else 0
        # On a CPU a loop maps its working memory once, so it pays at any size. Elsewhere it saves
        # only the calls, which is less than stacking large batches costs.
        is_small = size <= _ACCELERATOR_LOOP_BYTES or not self._has_accelerator
        if size and is_small and self.compiler.may_loop(f"loop {self.momentum_limit}"):
            # One capacity, and so one compiled program, serves any count.
            capacity = max(min(self.stack_size, _STACK_BYTES // size), 1)
            alike = list(next(itertools.groupby(batches[:capacity], _get_specs))[1])
            if steps := self.launch_loop(stack_batches(alike, capacity), 0, len(alike)):
                steps.batches = alike
                return steps
        name = f"step {self.momentum_limit}"
        function = self.compiler.get_function(name, self._run_step, self._variables)
        return PendingSteps(1, batches[:1], *function(batches[0]))

    def _run_step(self, batch: Any) -> tuple[Any, Tensor]:
        with ExitStack() as stack:
            optimizers = [player.optimizer for player in self.players]
            stack.enter_context(limit_momentum(optimizers, self.momentum_limit))
            for interceptor in self.interceptors:
                stack.enter_context(interceptor.intercept())
            logs, scalars = self._step(batch)
        self._scalar_names = sort_logs(scalars)
        row = ops.stack([ops.cast(scalars[k], keras.config.floatx()) for k in self._scalar_names])
        return logs, ops.concatenate([*(one.drain_record() for one in self.interceptors), row])


def sort_logs(logs: Any) -> list[str]:
    """Returns their names with the two sides' losses first, whatever order a backend gave them."""
    first = [name for role in ROLES if (name := f"{role}_loss") in logs]
    return first + sorted(set(logs) - set(first))


def _get_specs(batch: Any) -> list[tuple[Any, ...]]:
    return [(part.shape, part.dtype) for part in keras.tree.flatten(batch)]
