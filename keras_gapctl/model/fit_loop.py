"""The epoch loop of `fit`.

Keras' own loop cannot end an execution early. This one does, at the end of every epoch and interval,
so step counts are exact and control does not depend on `steps_per_execution`.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_gapctl import backend
from keras_gapctl.backend.protocol import LOOP_CAPACITY
from keras_gapctl.compat.models import pop_restored_epoch
from keras_gapctl.model import keras_callbacks
from keras_gapctl.model.data_adapters import DataAdapter, StreamAdapter, prefetch
from keras_gapctl.optimizers.access import finalize_weights
from keras_gapctl.utils.validation import check_count


def get_epoch_length(adapter: DataAdapter, steps: int | None, argument: str) -> int | None:
    if steps is not None:
        check_count(argument, steps)
    elif isinstance(adapter, StreamAdapter):
        raise ValueError(f"A stream never ends. Pass `{argument}`.")
    return steps or adapter.length


def create_callback_list(
    model: keras.Model, callbacks: Any, verbose: Any, history: bool, **params: Any
) -> keras.callbacks.CallbackList:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return callbacks
    return keras.callbacks.CallbackList(
        callbacks, history, verbose != 0, model, verbose=verbose, **params
    )


def fit(
    model: keras.Model,
    adapter: DataAdapter,
    callbacks: keras.callbacks.CallbackList,
    epochs: range,
    steps: int | None,
    validate: Callable[[int], dict[str, float]],
) -> None:
    """Train for `epochs` of `steps` batches; without `steps`, an epoch is one pass."""
    keras_callbacks.adapt(callbacks.callbacks)
    trainer, execution = model.trainer, model.steps_per_execution
    is_watched = any(map(keras_callbacks.needs_every_batch, callbacks.callbacks))
    if model.steps_per_execution_is_auto:
        execution = 1 if is_watched else LOOP_CAPACITY
    trainer.prepare(adapter.example)
    model.stop_training = False
    callbacks.on_train_begin()
    model.adapter = adapter

    # BackupAndRestore has just loaded a model, which knows its position within the epoch as well.
    run, restored = model.run_state, pop_restored_epoch(model) is not None
    if restored:
        epochs = range(run.epoch, epochs.stop)
    else:
        run.epoch, run.step_in_epoch = epochs.start, 0
    position = run.epoch * steps + run.step_in_epoch if steps else run.step_in_epoch
    batches = adapter.batches(position, run.step, restored)
    # The probe looks back one batch, and must see the same one in a resumed run.
    model.meter.set_previous_batch(adapter.before(position, run.step) if run.step else None)
    # Other kinds of data prefetch for themselves, and may not like being read early.
    if backend.has_accelerator() and adapter.is_seekable:
        batches = prefetch(batches, LOOP_CAPACITY)
    if steps:
        batches = (batch for batch in batches if batch is not None)
    session = trainer.open_session(callbacks.callbacks, min(execution, LOOP_CAPACITY))
    _notify(callbacks, "on_train_ready", callbacks.callbacks)  # after any backup was restored

    logs: dict[str, float] = {}
    if epochs and callbacks.params.get("verbose") and model.meter.compiler.is_cold:
        print("Compiling the training step. This can take a minute for large nets.", flush=True)
    for epoch in epochs:
        session.reset_means()
        if not (adapter.is_seekable or run.step_in_epoch):
            model.meter.set_previous_batch(None)
        callbacks.on_epoch_begin(epoch)
        finished = _train_epoch(model, batches, callbacks, steps, execution, is_watched)
        session.synchronize()
        if finished is None:
            break
        if finished:
            run.epoch, run.step_in_epoch = epoch + 1, 0
        session.end_epoch()  # before any checkpoint
        logs = trainer.get_logs() | validate(epoch)
        _notify(callbacks, "on_epoch_logs", logs)
        callbacks.on_epoch_end(epoch, logs)
        if model.stop_training:
            break

    _notify(callbacks, "on_train_closing")  # while the generator still has its live weights
    if epochs:
        for optimizer in trainer.get_optimizers().values():
            finalize_weights(optimizer)
    model.adapter = None
    model.swap_in_average()
    callbacks.on_train_end(logs)


def _notify(callbacks: keras.callbacks.CallbackList, hook: str, *arguments: Any) -> None:
    """Call a hook that Keras does not know, on the callbacks that have it."""
    for callback in callbacks.callbacks:
        getattr(callback, hook, lambda *_: None)(*arguments)


def _train_epoch(
    model: keras.Model,
    batches: Iterator[Any],
    callbacks: keras.callbacks.CallbackList,
    steps: int | None,
    execution: int,
    is_watched: bool,
) -> bool | None:
    """Whether the epoch reached its end; None if there was no data left for it."""
    run, session = model.run_state, model.trainer.session
    in_pass = itertools.takewhile(lambda batch: batch is not None, batches)
    while run.step_in_epoch != steps:
        count = min(execution, steps - run.step_in_epoch) if steps else execution
        if model.probe and model.steps_per_execution_is_auto:
            count = min(count, model.meter.steps_to_sync)
        chunk = list(itertools.islice(in_pass, count))
        if not chunk:
            if steps or not run.step_in_epoch:
                warnings.warn("The data ran out, so training stops early.", stacklevel=4)
                model.stop_training = True
            return True if run.step_in_epoch else None
        callbacks.on_train_batch_begin(run.step_in_epoch)
        if not run.step_in_epoch:
            session.begin_epoch(run.epoch)
        session.train(chunk)
        run.step_in_epoch += len(chunk)
        if is_watched:
            session.synchronize()
        logs = model.trainer.get_logs()
        callbacks.on_train_batch_end(run.step_in_epoch - 1, logs)
        keras_callbacks.check_for_nan(callbacks.callbacks, run.step_in_epoch - 1, logs)
        if model.stop_training:
            return run.step_in_epoch == steps
    return True
