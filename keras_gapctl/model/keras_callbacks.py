"""Making Keras' own callbacks, which expect one loss and one optimizer, work on a game."""

from collections.abc import Callable, Mapping, Sequence

from keras import callbacks as stock

from keras_gapctl.compat.models import overrides_hook
from keras_gapctl.laws.saddle.records import ROLES

_BATCH_HOOKS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"
_FOR_ONE_OPTIMIZER = stock.LearningRateScheduler, stock.ReduceLROnPlateau, stock.SwapEMAWeights


class StepCount:
    """Stands where callbacks look for `model.optimizer`, to count the steps."""

    built, variables = True, ()

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count

    @property
    def iterations(self) -> int:
        return self._count()


def adapt(callbacks: Sequence[stock.Callback]) -> None:
    """Refuse what would do nothing or fail after an epoch, and say which logs are minimised."""
    for callback in callbacks:
        name = type(callback).__name__
        if isinstance(callback, _FOR_ONE_OPTIMIZER):
            raise ValueError(
                f"{name} drives `model.optimizer`, but an AdversarialModel has two. Use "
                "`SaddleGapController()`, or set the option on each player's optimizer."
            )
        monitor = getattr(callback, "monitor", None)
        selects = isinstance(callback, stock.EarlyStopping) or getattr(
            callback, "save_best_only", False
        )
        if selects and monitor in ("loss", "val_loss"):
            raise ValueError(
                f"{name} monitors {monitor!r}, but a game has two losses. Pass "
                '`monitor="discounted_gap"`, or another of its logs.'
            )
        if getattr(callback, "mode", "") == "auto" and isinstance(monitor, str):
            is_term = monitor.removeprefix("val_").startswith(ROLES) and "_rate" not in monitor
            if is_term or not selects or monitor.endswith(("gap", "_distance")):
                callback.mode = "min"


def needs_every_batch(callback: stock.Callback) -> bool:
    if isinstance(callback, stock.ProgbarLogger | stock.TerminateOnNaN):
        return False
    if getattr(callback, "save_freq", getattr(callback, "update_freq", None)) == "epoch":
        return False
    return any(overrides_hook(callback, hook) for hook in _BATCH_HOOKS)


def check_for_nan(callbacks: Sequence[stock.Callback], batch: int, logs: Mapping) -> None:
    """`TerminateOnNaN` looks only at "loss"."""
    for callback in callbacks:
        if isinstance(callback, stock.TerminateOnNaN):
            loss = logs["generator_loss"] + logs["discriminator_loss"]
            callback.on_batch_end(batch, {"loss": loss})
