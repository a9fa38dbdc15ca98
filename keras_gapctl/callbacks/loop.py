"""`ControlledLoop`: the controller, the dashboard and a backup for a loop without `fit`."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import h5py
import keras

from keras_gapctl.callbacks.dashboard import Dashboard
from keras_gapctl.callbacks.saddle_gap import SaddleGapController
from keras_gapctl.compat.models import serialize_weights
from keras_gapctl.control.custom_game import get_custom_game
from keras_gapctl.control.recovery import TrainingFailed
from keras_gapctl.control.storage import ATTRIBUTE, get_run_state, get_storage
from keras_gapctl.measurement.custom_step.players import compute_signature
from keras_gapctl.optimizers.players import Player
from keras_gapctl.utils.files import write_atomically

_BACKUP_SECONDS = 60


class _LoopModel(keras.Model):
    """Gives the user's function a model, which holds its nets and the controller's state."""

    def __init__(self, function: Callable, backup: Path | None) -> None:
        super().__init__()
        self.__dict__["function"] = function  # outside Keras' tracking
        self.unread_backup: Path | None = None
        self.compile(None, run_eagerly=True, jit_compile=False)
        self.built = True
        if backup and backup.exists():  # its nets can be loaded only once they have been found
            self.unread_backup = backup
            with h5py.File(backup) as file:
                get_storage(self).load_own_variables(file[f"{ATTRIBUTE}/vars"])

    def train_step(self, arguments: tuple[tuple, dict]) -> Any:
        return self.function(*arguments[0], **arguments[1])

    def adopt_players(self, players: list[Player]) -> None:
        if self.unread_backup:
            state = get_run_state(self)
            saved = players[: len(state.signatures) or len(players)]
            if (
                state.signatures
                and [compute_signature(p.variables) for p in saved] != state.signatures
            ):
                raise ValueError(
                    f"The backup {self.unread_backup} holds {len(state.signatures)} optimizers at "
                    f"step {state.step}, which are not those that the step applies now. Build the "
                    "same nets, and start any step index from the loop's `steps`."
                )
            self.nets = [net for player in saved for net in player.nets]
            self.load_weights(self.unread_backup)
            self.unread_backup = None
        self.nets = [net for player in players for net in player.nets]


class ControlledLoop:
    """Replaces the training step of a `tf.GradientTape` loop, or of one on PyTorch.

        with gapctl.ControlledLoop(train_step, log_dir="logs", backup="run.weights.h5") as step:
            for batch in dataset:
                step(batch)

    When the `with` block ends, the generator holds its averaged weights and the verdict is printed.

    Args:
        train_step: A function, or `tf.function`, that updates the nets on the batch in its
            arguments with two or more Keras optimizers.
        log_dir: Where to write a dashboard, if anywhere.
        backup: A `.weights.h5` file. It is loaded before the first step if it exists, and
            written every minute and when the `with` block is left.
        verbose: Whether to print the verdict.
        options: For `SaddleGapController`.

    Attributes:
        controller: That controller.
    """

    def __init__(
        self,
        train_step: Callable,
        log_dir: str | Path | None = None,
        backup: str | Path | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        if backup and not str(backup).endswith(".weights.h5"):
            raise ValueError(f"`backup` must end in .weights.h5. Received: {str(backup)!r}.")
        self._backup = Path(backup).expanduser() if backup else None
        self.controller, self._model = (
            SaddleGapController(**options),
            _LoopModel(train_step, self._backup),
        )
        listed = [self.controller, *([Dashboard(log_dir)] if log_dir else [])]
        self._callbacks = keras.callbacks.CallbackList(
            listed, model=self._model, verbose=verbose, steps=None
        )
        self._step_count: int | None = None

    @property
    def steps(self) -> int:
        """The number of steps so far, including those of a backup."""
        return get_run_state(self._model).step

    def averaged(self) -> AbstractContextManager:
        """Returns a context in which the generator has its averaged weights."""
        game = get_custom_game(self._model)
        return game.average.swapped_in() if game else nullcontext()

    def __enter__(self) -> Self:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._step_count is None:
            if self._backup:
                self._backup.parent.mkdir(parents=True, exist_ok=True)
            self._callbacks.on_train_begin()
            self._callbacks.on_epoch_begin(0)
            self._step_count, self._saved_at = 0, time.monotonic()
        first_step = self.steps
        try:
            result = self.controller.train_on_batch((args, kwargs))
        finally:
            self._step_count += self.steps - first_step
        self._callbacks.on_train_batch_end(self._step_count - 1, {})
        if self._backup and time.monotonic() - self._saved_at > _BACKUP_SECONDS:
            self._save()
        return result

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        step_count, self._step_count = self._step_count, None
        if step_count and error_type is not TrainingFailed:
            try:
                self._save()
            finally:
                self._callbacks.on_train_end()

    def _save(self) -> None:
        self.controller.check_weights()
        if self._backup:
            with self.averaged():
                content = serialize_weights(self._model)
            write_atomically(self._backup, lambda path: path.write_bytes(content))
        self._saved_at = time.monotonic()
