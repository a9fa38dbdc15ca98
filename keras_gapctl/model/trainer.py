"""The training state of an `AdversarialModel`, kept out of Keras' attribute tracking."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.control.augmentation import AugmentationControl
from keras_gapctl.control.gap_monitor import GapMonitor, get_rate_logs
from keras_gapctl.control.runner import StepRunner
from keras_gapctl.control.session import Session
from keras_gapctl.games.defaults import choose_game
from keras_gapctl.games.evaluator import create_replica_batch
from keras_gapctl.games.net import Net
from keras_gapctl.measurement.meter import IntervalMeter
from keras_gapctl.optimizers.access import build_optimizer
from keras_gapctl.optimizers.interceptor import UpdateInterceptor
from keras_gapctl.optimizers.players import Player


class Trainer:
    """Opens a `Session` for each fit, and keeps the compiled steps between fits.

    Attributes:
        session, gap_monitor, augmentation: Those of the current fit, or of the last one.
    """

    def __init__(self, model: keras.Model, meter: IntervalMeter) -> None:
        self._model, self._meter, self._evaluator = model, meter, meter.evaluator
        self.session: Session | None = None
        self._runner_key: Any = None

    def prepare(self, example: Any) -> None:
        """Checks the game against the data, and builds whatever is not built yet."""
        with backend.strategy_scope(self._meter.compiler.strategy):
            self._meter.prepare(example)
            if not self._model.built:
                self._model.build()
        self.build_optimizers()

    def resolve_game(self, get_sample_batch: Callable[[], Any]) -> None:
        """A model that was given no game takes one from its first data, and keeps it."""
        if self._model.awaits_game:
            self._model.game = self._evaluator.game = choose_game(get_sample_batch()[0])
            self._model.awaits_game = False

    def build_optimizers(self) -> None:
        with backend.strategy_scope(self._meter.compiler.strategy):
            for net, optimizer in self.get_optimizers().items():
                if net.built and net.variables:
                    build_optimizer(optimizer, net.variables, f"{net.role}_optimizer")

    def get_optimizers(self) -> dict[Net, keras.optimizers.Optimizer]:
        return {net: getattr(self._model, f"{net.role}_optimizer") for net in self._evaluator.nets}

    def open_session(self, callbacks: Sequence[Any], stack_size: int) -> Session:
        """What is compiled stays compiled, unless its variables have changed."""
        model, compiler = self._model, self._meter.compiler
        players = [
            Player(n.role, n.models, o, n.variables, n.role)
            for n, o in self.get_optimizers().items()
        ]
        is_detailed = not all(getattr(callback, "is_game", True) for callback in callbacks)
        key = [
            model.run_eagerly,
            is_detailed,
            *(id(x) for p in players for x in (p.optimizer, *p.variables)),
        ]
        if key != self._runner_key:
            compiler.clear()
            compiler.eager, self._runner_key = model.run_eagerly, key
            self.runner = StepRunner(
                self._run_step, players, compiler, [model.noise_counter], is_detailed
            )
        self.runner.stack_size = stack_size
        session = self.session = Session(model, self.runner)
        if model.probe:
            listeners = [callback for callback in callbacks if hasattr(callback, "on_block_end")]
            session.monitors.append(monitor := GapMonitor(session, self._meter, listeners))
            self.gap_monitor = monitor
            self.augmentation = AugmentationControl(session, self._meter, model.game)
            session.monitors.append(self.augmentation)
            monitor.add_controller(self.augmentation)
        model.average.resume_training()
        return session

    def discard_runner(self) -> None:
        self._runner_key = None

    def get_interceptors(self, batch: Any) -> dict[Net, UpdateInterceptor]:
        if self._runner_key is None:  # `train_step` was called directly, before any fit
            self.prepare(batch)
            self.open_session([], 1)
        return dict(zip(self._evaluator.nets, self.runner.interceptors, strict=True))

    def get_logs(self) -> dict[str, float]:
        """Returns the losses' means over the epoch so far, and the latest gap and rates."""
        assert self.session
        return self.session.get_means() | self.session.get_logs() | get_rate_logs(self.session)

    def compute_loss(self, role: str, weights: list[Tensor], data: Any) -> Tensor:
        """Returns a side's training loss at other trainable weights, with no side effect."""
        net = getattr(self._evaluator, role)
        batch = create_replica_batch(
            data, backend.read_variable(self._model.noise_counter), "observable"
        )
        return self._evaluator.compute_loss(net, batch, {net: weights})[0]

    def _run_step(self, batch: Any) -> tuple[dict, dict[str, Tensor]]:
        return {}, self._model.train_step(batch)
