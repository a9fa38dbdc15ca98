"""`Dashboard`: a run's measurements and decisions as a TensorBoard page."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gapctl import backend, reports
from keras_gapctl.callbacks.saddle_gap import SaddleGapController
from keras_gapctl.control.custom_game import get_custom_game
from keras_gapctl.control.storage import get_run_state
from keras_gapctl.dashboard.decision_log import DecisionLog
from keras_gapctl.dashboard.events import EventWriter
from keras_gapctl.dashboard.layout import create_layout
from keras_gapctl.dashboard.samples import draw_model_samples, draw_samples
from keras_gapctl.laws import Reading
from keras_gapctl.laws.saddle.records import ROLES
from keras_gapctl.measurement.custom_step.players import get_optimizers
from keras_gapctl.model.adversarial import AdversarialModel
from keras_gapctl.optimizers.access import get_iteration, get_rate
from keras_gapctl.utils.validation import check_count

_LOG_STEPS = 20
_IMAGE_STEPS = 250
_IMAGE_TIME_FRACTION = 0.01
_LOG_TAGS = {
    "gap": "gap/gap",
    "discounted_gap": "gap/discounted",
    **{f"{role}_loss": f"loss/{role}" for role in ROLES},
    **{f"{role}_learning_rate": f"rate/{role}" for role in ROLES},
}


class Dashboard(keras.callbacks.Callback):
    """Writes curves, samples and a log of decisions for TensorBoard, by training step.

    Args:
        log_dir: The run's directory. Give each run of a sweep its own, under one parent.
        hparams: Settings to compare in the HParams tab, besides the model's and the law's.
        picture_every: Steps between sample images. By default there are at least 250, and as
            many as keep drawing under 1% of the run.
    """

    update_freq = "epoch"  # tells AdversarialModel that executions need not be single steps

    def __init__(
        self,
        log_dir: str | Path = "logs",
        hparams: Mapping[str, bool | int | float | str] | None = None,
        picture_every: int | None = None,
    ) -> None:
        super().__init__()
        if picture_every is not None:
            check_count("picture_every", picture_every)
        # Not a `Path`, which would turn "gs://bucket" into a local path.
        self.log_dir, self.picture_every = os.path.expanduser(log_dir), picture_every  # noqa: PTH111
        self.hparams = dict(hparams or {})
        self._writer: EventWriter | None = None

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._close()
        self._is_adversarial = isinstance(self.model, AdversarialModel)
        if not backend.is_chief(getattr(self.model, "distribute_strategy", None)):
            return
        self._writer = EventWriter(self.log_dir)
        self._tags: set[str] = set()
        self._reported: set[str] = set()
        self._logged: set[str] = set()
        self._decisions, self._rollbacks = DecisionLog(), DecisionLog()
        self._batch, self._logged_at, self._next_image_time = 0, 0, 0.0
        self._drawn_at: int | None = None
        self._has_hparams, self._verdict = False, ""
        self._first_batch: Any = None
        self._laws: list[Any] = []
        reports.get_listeners(self.model).append(self._on_report)

    def on_train_ready(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._laws = [c.law.law for c in callbacks if isinstance(c, SaddleGapController)]

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        if not self._writer:
            return
        if not self._is_adversarial:
            self._epoch_start, self._batch = self._read_step_count(), -1
        if not self._has_hparams:
            self._writer.restart(self._get_step())
            self._writer.write_hparams(self._get_hparams() | self.hparams, self.log_dir)
            self._has_hparams, self._logged_at = True, self._get_step()

    def on_block_end(self, reading: Reading) -> None:
        if (phase := self.model.adapter.get_phase(reading.step - 1)) is not None:
            self._write(reading.step, {"stream/phase": phase})

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        self._batch = batch
        if not self._writer:
            return
        step = self._get_step()
        if step - self._logged_at >= _LOG_STEPS:
            self._write_logs(step, logs or {})
        interval = self.picture_every or _IMAGE_STEPS
        due = self._drawn_at is None or step - self._drawn_at >= interval
        if due and (self.picture_every or time.perf_counter() >= self._next_image_time):
            self._write_pages(step)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        if self._writer:
            self._write_logs(self._get_step(), logs or {})

    def on_train_end(self, logs: dict | None = None) -> None:
        if self._writer and self._has_hparams:
            self._write_pages(self._get_step())
        self._close()

    def replace_verdict(self, verdict: str) -> None:
        """Shows another verdict for a fit that has ended, such as one on its samples.

        Args:
            verdict: The text, which replaces the controller's.
        """
        self._writer = EventWriter(self.log_dir)
        self._write_verdict(self._get_step(), verdict)
        self._close()

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
        listeners = reports.get_listeners(self.model)
        listeners[:] = [listener for listener in listeners if listener != self._on_report]

    def _get_step(self) -> int:
        if self._is_adversarial:
            return self.model.run_state.step
        # With several steps per execution, Keras' last batch index overshoots the epoch.
        return self._epoch_start + min(self._batch + 1, self.params["steps"] or self._batch + 1)

    def _read_step_count(self) -> int:
        """Read once an epoch: on JAX, reading the model between batches stalls it."""
        optimizers, controlled_steps = get_optimizers(self.model), get_run_state(self.model).step
        if optimizers and self._has_hparams:  # a step may apply each any number of times
            return max(controlled_steps, self._get_step())
        if controlled_steps and (optimizers or hasattr(self.model, "function")):
            return controlled_steps
        used = optimizers.values() or filter(None, [self.model.optimizer])
        return min(map(get_iteration, used), default=0)

    def _on_report(self, report: reports.Report) -> None:
        self._write(report.step, report.scalars)
        self._reported.update(tag.rpartition("/")[2] for tag in report.scalars)
        if reports.get_category(report.text) == reports.VERDICT:
            self._write_verdict(report.step, report.text.partition(": ")[2])
        elif report.text:
            self._decisions.add(report.step, report.text)
        if reports.get_category(report.text) == "rollback":
            self._rollbacks.add(report.step, report.text, merge=False)
            self._write_decision_logs(report.step)
            if self._writer:
                self._writer.flush()  # the run may be about to fail

    def _write(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._writer and scalars:
            self._writer.write_scalars(step, scalars)
            self._tags.update(scalars)

    def _write_logs(self, step: int, logs: Mapping[str, Any]) -> None:
        # Readings and reports give the same figures more often, and not as running means.
        skipped = self._reported | set(_LOG_TAGS if self._is_probed() else ())
        skipped |= self._logged if step == self._logged_at else set()
        kept = {name: log for name, log in logs.items() if name not in skipped}
        self._write(
            step, {_get_tag(name): float(log) for name, log in kept.items() if not np.ndim(log)}
        )
        self._logged_at, self._logged = step, set(logs)

    def _write_verdict(self, step: int, verdict: str) -> None:
        """Flushes, since a run that has failed gets no `on_train_end`."""
        assert self._writer
        # Runs under one parent share a page.
        self._verdict = f"{Path(self.log_dir).name}: {verdict}"
        self._writer.write_text(step, reports.VERDICT, verdict)
        self._writer.write_layout(create_layout(self._tags, self._verdict))
        self._writer.flush()

    def _write_decision_logs(self, step: int) -> None:
        # Each entry repeats the whole log, because TensorBoard keeps only a sample of entries.
        for tag, log in (("decisions", self._decisions), ("rollbacks", self._rollbacks)):
            if self._writer and log:
                self._writer.write_text(step, tag, str(log))

    def _write_pages(self, step: int) -> None:
        assert self._writer
        start_time = time.perf_counter()
        self._writer.write_layout(create_layout(self._tags, self._verdict))
        self._write_decision_logs(step)
        if image := self._draw_image():
            self._writer.write_image(step, "samples", image)
        self._drawn_at = step
        self._next_image_time = (
            start_time + (time.perf_counter() - start_time) / _IMAGE_TIME_FRACTION
        )

    def _is_probed(self) -> bool:
        return bool(self._model.probe if self._is_adversarial else get_custom_game(self._model))

    def _draw_image(self) -> Any:
        if self._is_adversarial:
            self._first_batch = self._first_batch or self.model.meter.batch
            return draw_model_samples(self.model, self._first_batch)
        if not (custom_game := get_custom_game(self._model)):
            return None
        with custom_game.average.swapped_in():
            outputs = custom_game.meter.get_outputs()
        return outputs and draw_samples(**outputs)

    def _get_hparams(self) -> dict[str, Any]:
        if not self._is_adversarial:
            optimizers = get_optimizers(self.model) or {"optimizer": self.model.optimizer}
            return {name: type(optimizer).__name__ for name, optimizer in optimizers.items()}
        settings = {"game": type(self.model.game).__name__, "seed": self.model.run_state.seed}
        for net, optimizer in self.model.trainer.get_optimizers().items():
            settings[f"{net.role}_optimizer"] = type(optimizer).__name__
            settings[f"{net.role}_starting_rate"] = get_rate(optimizer)
        for law in self._laws:
            settings["law"] = type(law).__name__
            settings |= {k: v for k, v in vars(law).items() if isinstance(v, int | float | str)}
        return settings


def _get_tag(name: str) -> str:
    """Returns the TensorBoard tag of a Keras log."""
    if name in _LOG_TAGS:
        return _LOG_TAGS[name]
    return f"loss/{name}" if name.endswith("loss") else f"logs/{name}"
