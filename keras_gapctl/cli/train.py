"""`gapctl train`."""

import shlex
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import keras
import numpy as np
from tqdm import tqdm

from keras_gapctl import AdversarialModel, Dashboard, SaddleGapController, laws
from keras_gapctl.cli import classes, outputs, resume
from keras_gapctl.cli.job import Job
from keras_gapctl.cli.run_directory import RunDirectory, lock_run_directory
from keras_gapctl.cli.table_job import TableJob, create_job
from keras_gapctl.utils.files import write_atomically


def run(options: Namespace) -> int:
    job = create_job(options)
    find_differences = partial(resume.find_differences, job)
    with lock_run_directory(options.out, options.dataset, find_differences) as directory:
        job, model, settings = resume.load_or_create_run(job, directory)
        done, controller = model.step_count, job.build_controller(settings)
        action = f"Resuming at step {done}" if done else "Training"
        print(f"{action}: {job.net} GAN on {job.describe_data()}, in {directory.path}")
        if isinstance(job, TableJob):
            print(*(f"  {classes.sanitize_text(line)}" for line in job.table.describe()), sep="\n")
        if job.class_names:
            print(f"Classes:   {classes.format_names(job.class_names)}")
        if model.game.augment:
            print("Augmented: colour, shift and cutout, as strong as overfitting calls for")
        sys.stdout.flush()  # before the long wait, also when a pipe is reading
        directory.write_record(settings, finished=False)
        dashboard = Dashboard(directory.logs)
        if done < job.steps and (stop := _train(job, model, directory, controller, dashboard)):
            print(f"Stopped at step {model.step_count}. Run the same command to carry on.")
            return 128 + stop
        verdict = str(controller.verdict or model.get_verdict())
        if isinstance(job, TableJob):
            report = outputs.write_table_outputs(job, model, directory)
            verdict = _combine_verdicts(verdict, report.verdict)
            if done < job.steps:
                dashboard.replace_verdict(verdict)
        else:
            outputs.write_outputs(job, model, directory)
        directory.write_record(settings, finished=True)
    print(f"Samples:   {directory.samples_image}")
    print(f"Generator: {directory.export} (SavedModel)")
    print(f"Dashboard: tensorboard --logdir {shlex.quote(str(directory.logs))}")
    print(verdict)
    return 0


def _combine_verdicts(training_verdict: str, table_verdict: str) -> str:
    """A run is healthy only if both its training and its rows are."""
    verdicts = (
        text for text in (training_verdict, table_verdict) if not text.startswith("Healthy")
    )
    return "\n".join(verdicts) or table_verdict


class _ProgressAndCheckpoint(keras.callbacks.Callback):
    """Shows progress, saves checkpoints, and stops training when a signal arrives."""

    def __init__(
        self, directory: RunDirectory, bar: tqdm, seconds: float, signals: list[int]
    ) -> None:
        super().__init__()
        self._directory, self._bar, self._seconds, self._signals = directory, bar, seconds, signals
        self._saved_at, self._compiling = time.monotonic(), True
        self.rates: list[list[float]] = []

    def on_block_end(self, reading: laws.Reading) -> None:
        self.rates.append(list(reading.rates.values()))
        self._bar.set_postfix_str(f"gap {reading.discounted_gap:.3f}", refresh=False)
        self._bar.update(reading.step - self._bar.n)
        if self._compiling:  # its time would distort the time left
            self._bar.initial, self._compiling = reading.step, False
            self._bar.start_t = self._bar.last_print_t = time.time()
        if self._signals:
            self.model.stop_training = True
        elif time.monotonic() - self._saved_at >= self._seconds:
            self._save()

    def on_train_end(self, logs: dict | None = None) -> None:
        self._bar.update(self.model.step_count - self._bar.n)
        self._save()

    def _save(self) -> None:
        write_atomically(self._directory.checkpoint, self.model.save)
        self._saved_at = time.monotonic()


def _train(
    job: Job,
    model: AdversarialModel,
    directory: RunDirectory,
    controller: SaddleGapController,
    dashboard: Dashboard,
) -> int:
    """Returns the signal that stopped the run, or 0."""
    steps, done = job.steps, model.step_count
    interval = 0.2 if sys.stderr.isatty() else 10
    bar = tqdm(total=steps, initial=done, unit="step", smoothing=0, mininterval=interval)
    with _catch_stop_signals() as signals, bar:
        progress = _ProgressAndCheckpoint(directory, bar, job.options.checkpoint_seconds, signals)
        callbacks = [controller, dashboard, progress]
        history = model.fit(
            job.stream, steps_per_epoch=steps - done, callbacks=callbacks, verbose=0
        )
    tally = ", ".join(f"{kind} {count}" for kind, count in controller.tally.most_common())
    print(f"Decisions: {tally or 'none'}")
    if rates := progress.rates:
        stages = {"first": rates[0], "median": np.median(rates, 0).tolist(), "last": rates[-1]}
        shown = ", ".join(f"{name} {g:.1e} / {d:.1e}" for name, (g, d) in stages.items())
        print(f"Rates:     {shown} (generator / discriminator)")
    print(f"Gap:       {history.history['discounted_gap'][-1]:.3g} (discounted)")
    return signals[0] if signals and model.step_count < steps else 0


@contextmanager
def _catch_stop_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM. A second one interrupts at once."""
    signals: list[int] = []

    def handle_signal(number: int, frame: object) -> None:
        if signals:
            raise KeyboardInterrupt
        signals.append(number)

    earlier = {
        number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield signals
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
