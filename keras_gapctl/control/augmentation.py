"""Sets a game's strength of augmentation after each interval, with or without a controller."""

import copy
from typing import NamedTuple

from keras_gapctl import backend, games
from keras_gapctl.control.session import Monitor, Session
from keras_gapctl.games.augment import is_adaptive_augmentation
from keras_gapctl.laws import Reading
from keras_gapctl.laws.augmentation import update_strength
from keras_gapctl.measurement.meter import IntervalMeter


class StrengthState(NamedTuple):
    """`pending` is applied at the next synchronization point."""

    current: float = 0.0
    pending: float = 0.0
    applied_at: int = 0


class AugmentationControl(Monitor):
    """It is active if the user's `game` has an adaptive `augment`, or once a law has enabled it."""

    def __init__(self, session: Session, meter: IntervalMeter, game: games.Game) -> None:
        self._state, self._report, self._meter, self._game = (
            session.state,
            session.report,
            meter,
            game,
        )
        self._set_enabled(game.augment is None and "augmentation" in self._state.controllers)
        backend.write_variable(meter.evaluator.augmentation, self._strength.current)

    def enable(self) -> None:
        """Starts `augment="auto"` in a convolutional image GAN whose user has left it unset."""
        game, meter = self._game, self._meter
        if self._is_active or game.augment is not None or not isinstance(game, games.GanGame):
            return
        generator, discriminator = (net.models[0] for net in meter.evaluator.nets)
        real = game.map_inputs(generator, discriminator, *(*meter.batch, None)[:2]).real
        if len(real.shape) == 4 and any(len(w.shape) == 4 for w in discriminator.weights):
            self._state.set_record("augmentation", StrengthState(applied_at=self._state.step))
            self._set_enabled(True)
            self._report(
                self._state.step, text="augment: the discriminator stays ahead in a long run"
            )

    def get_logs(self) -> dict[str, float]:
        return {"augmentation": self._strength.current} if self._is_active else {}

    def on_block_end(self, reading: Reading) -> None:
        if not self._is_active:
            return
        strength = self._strength
        pending = update_strength(strength.pending, reading)
        self._state.set_record("augmentation", strength._replace(pending=pending))
        scalars = {
            "control/augmentation": strength.current,
            "control/separation": reading.separation,
        }
        self._report(reading.step, scalars)
        self.on_tick()

    def on_tick(self) -> None:
        if self._is_active and self._strength.applied_at != (step := self._state.step):
            pending = self._strength.pending
            backend.write_variable(self._meter.evaluator.augmentation, pending)
            self._state.set_record("augmentation", StrengthState(pending, pending, step))

    def _set_enabled(self, is_enabled: bool) -> None:
        """The steps get a copy of the game, so that the user's own stays as it is."""
        evaluator, game = self._meter.evaluator, self._game
        if is_enabled:
            game = copy.copy(game)
            game.augment = "auto"
        if game.augment != evaluator.game.augment:
            self._meter.compiler.clear()
        evaluator.game, self._is_active = game, is_adaptive_augmentation(game.augment)

    @property
    def _strength(self) -> StrengthState:
        return self._state.get_record("augmentation", StrengthState())
