"""The one place where control meets training: a wrapper around an optimizer's update.

All its inputs and outputs are variables. It therefore works inside any branch, loop or compiled
function, and whether a step applies the optimizer once, several times or not at all.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor, kernels
from keras_gapctl.compat.optimizers import get_built_variables, get_iteration_counter, override_rate
from keras_gapctl.compat.patching import wrap_method
from keras_gapctl.optimizers.access import get_rate, read_rate, unwrap
from keras_gapctl.optimizers.players import Player
from keras_gapctl.optimizers.sketch import Sketch

PLAN_CAPACITY = 128
"""The iterations for which rate limits can be planned ahead."""

_RATE_FIELDS = 4


class RateLimit(NamedTuple):
    """An update is applied at min(factor × the requested rate + offset, cap).

    So the device follows a callback that changes the user's rate between two plans.
    """

    factor: float = 1.0
    offset: float = 0.0
    cap: float = math.inf


class UpdateRecord(NamedTuple):
    """What an optimizer did in consecutive steps. Each field has a row for each step.

    Attributes:
        user_rate: The optimizer's own rate at the step's last update.
        max_rate: The highest rate that the optimizer's rule would apply.
        requested_rate, applied_rate: The rate before and after the `RateLimit`.
        weights: The sketch of the weights before that update.
        iterations: By how much the step counter rose. If it is 0, the row holds no measurement.
        update, gradient: Sketches, summed over the step. The gradient may be empty.
    """

    user_rate: np.ndarray
    max_rate: np.ndarray
    requested_rate: np.ndarray
    applied_rate: np.ndarray
    weights: np.ndarray
    iterations: np.ndarray
    update: np.ndarray
    gradient: np.ndarray


class UpdateInterceptor:
    """Applies the controlled rate to a player's updates, and records them.

        requested rate = rate × min(user's rate / reference, 1), or the user's rate

    Args:
        is_detailed: As for `Sketch`.
        records_gradient: Whether the gradient is sketched too.

    Attributes:
        rate: The rate that a controller has chosen, or None for the user's.
        reference: The user's rate to which `rate` corresponds, or None without a controller.
        user_rate, max_rate: The latest that the host has read.
        was_applied: Whether any update has been traced or run.
    """

    def __init__(self, player: Player, is_detailed: bool, records_gradient: bool) -> None:
        self.player, self.sketch = player, Sketch(player.variables, is_detailed)
        self._inner, self.records_gradient = unwrap(player.optimizer), records_gradient
        self.record_size = _RATE_FIELDS + 1 + (2 + records_gradient) * self.sketch.size
        options = {"dtype": keras.config.floatx(), "trainable": False}
        self._scale = keras.Variable("zeros", (3,), **options)
        self._plan = keras.Variable("zeros", (PLAN_CAPACITY, 3), **options)
        self.record = keras.Variable(
            "zeros", (self.record_size,), aggregation="mean", synchronization="on_read", **options
        )
        self.variables = [self._scale, self._plan, self.record]
        self.was_applied = self._is_updating = False

    def reset(self) -> None:
        """Leaves the updates as the user configured them."""
        self.read_user_rate()
        self.max_rate = math.inf
        self.set_rate(None, None)
        self.set_plan(0, [RateLimit()])
        backend.write_variable(self.record, np.zeros(self.record_size))

    def read_user_rate(self) -> None:
        self.user_rate = get_rate(self.player.optimizer)

    def set_rate(self, rate: float | None, reference: float | None) -> None:
        self.rate = None if rate is None else np.array(rate, self._scale.dtype).item()
        self.reference = reference
        backend.write_variable(
            self._scale, (1, 1, math.inf) if rate is None else (rate, reference, 1)
        )

    def set_plan(self, first_iteration: int, limits: Any) -> None:
        """Sets the `RateLimit` of each coming iteration. The last one fills the plan."""
        offsets = (np.arange(PLAN_CAPACITY) - first_iteration) % PLAN_CAPACITY
        backend.write_variable(self._plan, np.take(limits, offsets, 0, mode="clip"))

    @property
    def schedule_factor(self) -> float:
        """How far the user's schedule or callbacks have lowered the rate from `reference`."""
        return min(self.user_rate / self.reference, 1.0) if self.reference else 1.0

    @property
    def nominal_rate(self) -> float:
        """The requested rate before `schedule_factor`."""
        rate = self.rate or self.reference or self.user_rate
        return min(rate, self.max_rate / (self.schedule_factor or 1.0))

    @property
    def requested_rate(self) -> float:
        rate = self.user_rate if self.rate is None else self.rate * self.schedule_factor
        return min(rate, self.max_rate)

    @contextmanager
    def intercept(self) -> Iterator[None]:
        """Updates that are traced or run within this context go through `_update`."""
        with ExitStack() as stack:
            optimizer = self.player.optimizer
            stack.enter_context(wrap_method(optimizer, "apply", self._apply))
            if backend.STATELESS:
                stack.enter_context(
                    wrap_method(optimizer, "stateless_apply", self._apply_stateless)
                )
            yield

    def drain_record(self) -> Tensor:
        """Returns the record of a step that has ended, and clears it for the next."""
        record = backend.read_variable(self.record)
        self.record.assign(ops.zeros(self.record_size, self.record.dtype))
        return record

    def unpack_records(self, rows: np.ndarray) -> UpdateRecord:
        """Splits fetched records into their fields, and notes the user's latest rate."""
        counter, size = _RATE_FIELDS + self.sketch.size, self.sketch.size
        iterations, sums = rows[:, counter], rows[:, counter + 1 :]
        if len(updated := iterations.nonzero()[0]):
            self.user_rate, self.max_rate = rows[updated[-1], :2].tolist()
        rates, weights = rows[:, :_RATE_FIELDS].T, rows[:, _RATE_FIELDS:counter]
        return UpdateRecord._make([*rates, weights, iterations, sums[:, :size], sums[:, size:]])

    def _apply(self, original: Callable, grads: Any, trainable_variables: Any = None) -> Any:
        if self._is_updating:  # `stateless_apply` calls `apply`
            return original(grads, trainable_variables)

        def apply(grads: Any) -> tuple[Any, Callable]:
            return original(grads, trainable_variables), backend.read_variable

        return self._update(apply, grads, trainable_variables or get_built_variables(self._inner))

    def _apply_stateless(self, original: Callable, slots: Any, grads: Any, weights: Any) -> Any:
        variables = get_built_variables(self._inner)

        def apply(grads: Any) -> tuple[Any, Callable]:
            self._is_updating = True
            try:
                result = original(slots, grads, weights)
            finally:
                self._is_updating = False
            owners = map(id, [*variables, *self.player.optimizer.variables])
            values = dict(zip(owners, [*result[0], *result[1]], strict=True))
            return result, lambda variable: values[id(variable)]

        state = zip([*variables, *self.player.optimizer.variables], [*weights, *slots], strict=True)
        with keras.StatelessScope(list(state)):  # an earlier update in this step is only in these
            return self._update(apply, grads, variables)

    def _update(self, apply: Callable, grads: Any, variables: Sequence[keras.Variable]) -> Any:
        """`apply(grads)` returns its result, and a function that reads a variable's new value."""
        counter, dtype = get_iteration_counter(self._inner), self.record.dtype
        iteration, self.was_applied = backend.read_variable(counter), True
        rates = self._compute_rates(iteration)
        before, grads = kernels.materialize((self.sketch.sample_weights(), list(grads)))
        gradient = [self._sample_gradient(grads, variables)] if self.records_gradient else []
        with override_rate(self._inner, rates[-1]):
            result, read = apply(grads)
        update = self.sketch.sample(list(map(read, self.sketch.variables))) - before
        increments = ops.concatenate(
            [ops.cast(read(counter) - iteration, dtype)[None], update, *gradient]
        )
        totals = backend.read_variable(self.record)[_RATE_FIELDS + self.sketch.size :] + increments
        self.record.assign(ops.concatenate([ops.stack(rates), before, totals]))
        return result

    def _compute_rates(self, iteration: Tensor) -> list[Tensor]:
        """Returns the first four fields of an `UpdateRecord`."""
        user_rate = read_rate(self.player.optimizer)
        max_rate = ops.convert_to_tensor(math.inf, user_rate.dtype)
        if isinstance(self._inner, keras.optimizers.Adafactor):
            max_rate = 1 / ops.sqrt(ops.cast(self._inner.iterations + 1, user_rate.dtype))
        rate, reference, max_factor = ops.unstack(backend.read_variable(self._scale))
        requested = ops.minimum(rate * ops.minimum(user_rate / reference, max_factor), max_rate)
        plan = backend.read_variable(self._plan)
        factor, offset, cap = ops.unstack(backend.gather(plan, iteration % PLAN_CAPACITY))
        applied = ops.minimum(ops.minimum(factor * requested + offset, cap), max_rate)
        return [user_rate, max_rate, requested, applied]

    def _sample_gradient(self, grads: Any, variables: Sequence[keras.Variable]) -> Tensor:
        by_id = dict(zip(map(id, variables), grads, strict=True))
        sketch = self.sketch.sample([by_id.get(id(v)) for v in self.sketch.variables])
        # Each replica holds its share of the gradient, and the replicas' records are averaged.
        loss_scale = self.player.optimizer.scale_loss(ops.ones((), "float32"))
        return sketch * ops.cast(backend.get_replica_count() / loss_scale, sketch.dtype)
