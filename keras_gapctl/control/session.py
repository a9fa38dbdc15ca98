"""One fit of any model: launches its steps, and hands their results to the monitors."""

import math
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_gapctl import backend
from keras_gapctl.backend.protocol import LOOP_CAPACITY
from keras_gapctl.control.recovery import Recovery
from keras_gapctl.control.runner import PendingSteps, StepRunner
from keras_gapctl.control.storage import get_run_state
from keras_gapctl.optimizers.access import initialize_weight_copies
from keras_gapctl.optimizers.interceptor import UpdateRecord
from keras_gapctl.reports import report


class StepResults(NamedTuple):
    """`steps` after their results have been fetched. `updates` has a record for each player."""

    steps: PendingSteps
    scalars: dict[str, np.ndarray]
    updates: list[UpdateRecord]


class Monitor:
    """Takes part in a `Session`. Each method is optional."""

    def get_step_limit(self) -> int:
        """Returns how many steps may be launched before `on_launch` must be called."""
        return LOOP_CAPACITY

    def on_launch(self, steps: PendingSteps) -> None: ...

    def on_results(self, results: StepResults) -> bool:
        """Returns whether it has undone the steps."""
        return False

    def on_discard(self) -> None:
        """The pending steps have been undone, and their results will not come."""

    def on_epoch_begin(self, epoch: int) -> None:
        """Follows every callback's `on_epoch_begin`."""

    def on_epoch_end(self) -> None:
        """Precedes validation and every callback's `on_epoch_end`."""

    def get_logs(self) -> dict[str, float]:
        return {}


class Session:
    """Steps stay pending until a monitor or the caller calls `synchronize`.

    No result may depend on how early that happens, so the device can work while the host decides.

    Attributes:
        monitors: They get results in this order, and hear of launches in the reverse.
        pending: The launched steps whose results have not been acted on.
        report: Sends `(step, scalars, text)` to the dashboards.
        is_undone: Whether the latest steps that were fetched have been rolled back.
    """

    def __init__(self, model: keras.Model, runner: StepRunner) -> None:
        self.model, self.runner, self.state = model, runner, get_run_state(model)
        self.monitors: list[Monitor] = []
        self.recovery: Recovery | None = None
        self.report, self.is_undone = partial(report, model), False
        self.pending: deque[PendingSteps] = deque()
        self._healthy_logs: Any = None
        self._totals: Counter[str] = Counter()
        self._counted_steps = 0
        runner.momentum_limit = None
        for interceptor in runner.interceptors:
            interceptor.reset()
            initialize_weight_copies(interceptor.player.optimizer)

    def get_step_limit(self) -> int:
        return min([LOOP_CAPACITY, *(monitor.get_step_limit() for monitor in self.monitors)])

    def train(self, batches: Sequence[Any]) -> None:
        with _defer_interrupt():
            while batches:
                steps = self.runner.launch(batches[: self.get_step_limit()])
                batches = batches[steps.count :]
                self.submit(steps)

    def submit(self, steps: PendingSteps) -> None:
        self.state.step = steps.end_step = self.state.step + steps.count
        self.pending.append(steps)
        for monitor in reversed(self.monitors):
            monitor.on_launch(steps)

    def synchronize(self, until_step: float = math.inf) -> None:
        """Fetches the results up to `until_step` with one blocking read, and acts on them."""
        if not self.pending:
            return
        due = [
            s
            for s in self.pending
            if s.end_step <= until_step and not isinstance(s.records, np.ndarray)
        ]
        on_device = [(s.records, s.measurement.results if s.measurement else {}) for s in due]
        for steps, (records, results) in zip(
            due, backend.fetch(on_device) if due else (), strict=True
        ):
            steps.records = records
            steps.measurement = steps.measurement and steps.measurement._replace(results=results)
        while self.pending and self.pending[0].end_step <= until_step:
            self._dispatch(self.pending.popleft())

    def discard_pending(self) -> None:
        self.pending.clear()
        for monitor in self.monitors:
            monitor.on_discard()

    def begin_epoch(self, epoch: int) -> None:
        for monitor in self.monitors:
            monitor.on_epoch_begin(epoch)

    def end_epoch(self) -> None:
        self.synchronize()
        for monitor in self.monitors:
            monitor.on_epoch_end()

    def get_step_logs(self) -> Any:
        """Returns what the latest step returned, or after a rollback the last healthy step."""
        return self.pending[-1].logs if self.pending else self._healthy_logs

    def get_logs(self) -> dict[str, float]:
        return {name: log for monitor in self.monitors for name, log in monitor.get_logs().items()}

    def get_means(self) -> dict[str, float]:
        """Returns each scalar's mean since `reset_means`, over the steps that were not undone."""
        if not self._counted_steps:
            self.synchronize()
        return {name: total / max(self._counted_steps, 1) for name, total in self._totals.items()}

    def reset_means(self) -> None:
        self._totals, self._counted_steps = Counter(), 0

    def _dispatch(self, steps: PendingSteps) -> None:
        results, is_undone = StepResults(steps, *self.runner.unpack(steps)), False
        for monitor in self.monitors:
            if monitor.on_results(results):
                zeros = dict.fromkeys(results.scalars, np.zeros(steps.count))
                results, is_undone = results._replace(scalars=zeros), True
        for name, column in results.scalars.items():
            self._totals[name] += sum(column.tolist())
        self.is_undone = is_undone
        if not is_undone:
            self._healthy_logs, self._counted_steps = steps.logs, self._counted_steps + steps.count
            return
        self.model.reset_metrics()  # or a NaN stays in the epoch's means
        if self._healthy_logs is None:
            is_mapping = isinstance(steps.logs, Mapping)
            self._healthy_logs = dict.fromkeys(steps.logs, 0.0) if is_mapping else steps.logs


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """Ctrl-C waits until the steps that ran have been counted. A second one does not."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(
        signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    try:
        yield
    finally:
        was_interrupted = (
            signal.signal(signal.SIGINT, signal.default_int_handler) is signal.default_int_handler
        )
    if was_interrupted:
        raise KeyboardInterrupt
