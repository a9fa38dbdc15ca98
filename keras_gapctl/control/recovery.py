"""One healthy snapshot of the players, and the rollback to it."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend.compiler import Compiler
from keras_gapctl.compat.models import deduplicate
from keras_gapctl.optimizers.access import get_persistent_slots, reset_slots
from keras_gapctl.optimizers.players import Player

_BROKEN = "Check the data for NaN and Inf, and the nets for unbounded operations such as `exp`."
_COLLAPSED = (
    "Check that the generator's output depends on its noise and can reach the data's range. Then "
    "add a gradient penalty to the discriminator's loss, or widen the generator."
)
NOT_FINITE = "a weight, a statistic or an optimizer slot is not finite"
_MAX_DEVICE_BYTES = 2**29  # a larger snapshot would take memory that the steps may need


class TrainingFailed(RuntimeError):
    """Training kept failing. The model holds its last healthy weights, or else its first."""


class Recovery:
    """Keeps the weights, and the slots other than momentum and gradient accumulators.

    A rollback clears those two, and leaves the rates and the step counts as they are.

    Args:
        compiler: That of the steps.
        others: Further variables to keep, such as a user's own average of the weights.

    Attributes:
        step: When the snapshot was taken.
    """

    def __init__(
        self,
        players: Sequence[Player],
        compiler: Compiler,
        max_failures: int,
        step: int,
        others: Sequence[Any] = (),
    ) -> None:
        self._players, self._compiler, self._max_failures = players, compiler, max_failures
        owned = [v for p in players for v in (*p.weights, *get_persistent_slots(p.optimizer))]
        # One that holds an infinity on purpose, such as a best loss so far, is left out.
        known = set(map(id, owned))
        self._variables = deduplicate(
            [*owned, *(v for v in others if id(v) not in known and _is_finite(v))]
        )
        size = 4 * sum(math.prod(variable.shape) for variable in self._variables)
        # Moving a snapshot to the host would stall an accelerator for many steps.
        self._is_on_device = backend.has_accelerator() and size <= _MAX_DEVICE_BYTES
        self._pending: tuple[Any, int] = None, 0
        self.snapshot: dict[int, Any] = {}
        if not self.update_snapshot(step):
            raise ValueError("The weights are not finite to begin with. Load a sound checkpoint.")

    def update_snapshot(self, step: int) -> bool:
        """Replaces the snapshot, unless a value is not finite. Returns whether it was replaced."""
        if self._is_on_device:
            self.begin_snapshot(step)
            return self.commit_snapshot()
        values = list(map(backend.read_to_host, self._variables))
        if is_finite := all(np.isfinite(value).all() for value in values):
            self._store(map(np.copy, values), step)
        return is_finite

    def begin_snapshot(self, step: int) -> None:
        """Copies everything on the device, without waiting for it."""

        def copy() -> tuple[list[Any], Any]:
            copies = [ops.copy(backend.read_variable(variable)) for variable in self._variables]
            return copies, ops.min(
                ops.stack([ops.cast(ops.all(ops.isfinite(x)), "float32") for x in copies])
            )

        name = f"snapshot {[id(variable) for variable in self._variables]}"
        self._pending = self._compiler.call(name, copy, uses=self._variables), step

    def commit_snapshot(self) -> bool:
        """Like `update_snapshot`, from that copy."""
        ((copies, flag), step), self._pending = self._pending, (None, 0)
        if is_finite := bool(backend.fetch(flag) == 1):
            self._store(copies if self._is_on_device else backend.fetch(copies), step)
        return is_finite

    def restore(self) -> None:
        for variable, value in zip(self._variables, self.snapshot.values(), strict=True):
            variable.assign(ops.copy(value))  # JAX donates the buffer to the next step
        for player in self._players:
            reset_slots(player.optimizer, accumulators=True)

    def roll_back(self, failure: str, step: int, failure_count: int, is_fatal: bool = False) -> str:
        """Restores the snapshot after `failure_count` consecutive failures. Returns the reason."""
        self.restore()
        if is_fatal or failure_count >= self._max_failures:
            advice = _COLLAPSED if failure.startswith("collapse") else _BROKEN
            raise TrainingFailed(
                f"Training failed {failure_count} times in a row, last at step {step}: {failure}. "
                f"The model has its weights from step {self.step}. {advice}"
            )
        reason = f"rollback: {failure}; back to the weights of step {self.step}, at lower rates"
        logging.getLogger("keras_gapctl").warning("Step %d: %s", step, reason)
        return reason

    def _store(self, values: Iterable[Any], step: int) -> None:
        for index, value in enumerate(values):  # one by one, so that there are never two copies
            self.snapshot[index] = value
        self.step = step


def get_float_variables(variables: Sequence[keras.Variable]) -> list[keras.Variable]:
    """Returns those that a step can turn into NaN. Counters keep counting after a rollback."""
    return [variable for variable in variables if "float" in variable.dtype]


def _is_finite(variable: keras.Variable) -> bool:
    return bool(np.isfinite(backend.read_to_host(variable)).all())
