"""What both controllers share: the route from Keras' hooks to a `Session`."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_gapctl import backend
from keras_gapctl.backend.protocol import Execution
from keras_gapctl.compat.models import before_epoch_end
from keras_gapctl.control.keras_runner import KerasRunner, get_runner
from keras_gapctl.control.session import Session
from keras_gapctl.model.adversarial import AdversarialModel

_TWO_CONTROLLERS = "Two controllers would fight over the rates of this model. Keep one."


class Controller(keras.callbacks.Callback):
    """Joins the session of an `AdversarialModel`, or opens one for any other model."""

    update_freq = "epoch"  # tells AdversarialModel that it needs no logs after every step
    async_safe = True  # or Keras would wait for the device after every step
    is_game = False
    """Whether it needs a game's two sides, rather than detailed records of the updates."""

    _session: Session | None = None
    _new_epoch: int | None = None

    def _attach(self, session: Session, callbacks: Sequence[Any], batch: Any) -> None:
        """Adds this controller's monitors. `batch` is None for an `AdversarialModel`."""
        raise NotImplementedError

    def _can_loop(self) -> bool:
        """Whether the device may read batches that the host never sees."""
        return False

    def _is_stale(self) -> bool:
        """Whether the session has to be opened again."""
        return False

    def on_train_begin(self, logs: dict | None = None) -> None:
        model = self._trained = self.model  # on JAX, each read of `self.model` stalls the run
        self._session, self._new_epoch = None, None
        self._thread, self._is_watched = threading.get_ident(), True
        is_ours = isinstance(model, AdversarialModel)
        self._wrapper = None if is_ours else _TrainFunctionWrapper(model, self._run_execution)

    def on_train_ready(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        if sum(isinstance(c, Controller) and c.is_game == self.is_game for c in callbacks) > 1:
            raise ValueError(_TWO_CONTROLLERS)
        self._session = session = self._trained.trainer.session
        self._attach(session, callbacks, None)

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        self._new_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: dict | None = None) -> None:
        if self._wrapper:
            self._wrapper.install()

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        # Keras calls this in its own thread only if some callback looks at every batch. It then
        # waits for each step anyway, and that callback may save the weights or stop the run.
        self._is_watched = threading.get_ident() == self._thread

    def train_on_batch(self, batch: Any) -> Any:
        """Runs one step of a model that is no `AdversarialModel`, and returns its result."""
        if self._session is None or self._is_stale():
            self._open_session(get_runner(self._trained, batch, self.is_game), batch)
        session = self._begin_epoch()
        session.train([batch])
        if self.is_game and self._is_watched:
            session.synchronize()
        logs, runner = session.get_step_logs(), session.runner
        assert isinstance(runner, KerasRunner)
        if runner.analysis and (unknown := runner.applied_ids - runner.known_ids):
            session.synchronize()
            refreshed = get_runner(self._trained, batch, self.is_game, refresh=True)
            refreshed.known_ids |= unknown  # one that no dry run reaches keeps the user's rate
            self._open_session(refreshed, batch)
        return logs

    def _open_session(self, runner: KerasRunner, batch: Any) -> None:
        """Runs at the first step, so after any backup has been restored."""
        with backend.strategy_scope(runner.compiler.strategy):
            self._attach(session := Session(self._trained, runner), [self], batch)
        self._session = session

    def _begin_epoch(self) -> Session:
        """Runs at an epoch's first step, so after other callbacks have set their rates."""
        assert self._session
        if self._new_epoch is not None:
            self._session.begin_epoch(self._new_epoch)
            self._new_epoch = None
        return self._session

    def _run_execution(self, execution: Execution) -> dict:
        index, logs = 0, None
        while index < execution.size:
            steps = None
            if self._session and execution.source is not None and self._can_loop():
                session = self._begin_epoch()
                count = min(session.get_step_limit(), execution.size - index)
                steps = session.runner.launch_loop(execution.source, index, count)
            if steps and steps.count:
                session.submit(steps)
                index, logs = index + steps.count, session.get_step_logs()
            elif not steps and (batch := execution.get_batch(index)) is not None:
                index, logs = index + 1, self.train_on_batch(batch)
            else:
                break
        if not (index and self._session):
            raise StopIteration
        if self._is_watched:
            self._session.synchronize()
        step_logs = self._session.get_step_logs()
        self._logs = {
            **((logs if step_logs is None else step_logs) or {}),
            **self._session.get_logs(),
        }
        before_epoch_end(self._trained, self._end_epoch)
        return self._logs

    def _end_epoch(self, logs: dict, finalize: Callable[[dict], dict]) -> dict:
        if logs is not self._logs or not (session := self._session):  # a callback's `evaluate`
            return finalize(logs)
        with backend.strategy_scope(session.runner.compiler.strategy):
            session.end_epoch()
        ours = session.get_logs()
        if session.is_undone:  # the metrics have just been reset
            return {**(session.get_step_logs() or {}), **ours}
        return {**finalize({name: log for name, log in logs.items() if name not in ours}), **ours}


class _TrainFunctionWrapper:
    """Replaces `model.train_function` for one call at a time.

    `fit` tells no callback when it fails, so a lasting replacement would outlive a broken run.
    """

    def __init__(self, model: keras.Model, run: Callable[[Execution], Any]) -> None:
        self._attributes = vars(model)  # setting an attribute of a layer is slow
        self._original, self._history = model.train_function, self._attributes.get("history")
        if isinstance(self._original, _TrainFunctionWrapper):
            model.train_function = self._original = self._original._original
        self._function = backend.create_train_function(model, run)

    def install(self) -> None:
        if isinstance(self._attributes["train_function"], _TrainFunctionWrapper):
            self._attributes["train_function"] = self._original
            raise ValueError(_TWO_CONTROLLERS)
        self._original = self._attributes["train_function"]
        self._attributes["train_function"] = self

    def __call__(self, *arguments: Any) -> Any:
        self._attributes["train_function"] = self._original
        # Another callback may have raised between `install` and this call. Each fit has a History.
        is_same_fit = self._attributes.get("history") is self._history
        return (self._function if is_same_fit else self._original)(*arguments)
