"""Gives a model with a custom `train_step` the meter and weight average of a game."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_gapctl.compat.models import deduplicate
from keras_gapctl.control.average import WeightAverage
from keras_gapctl.control.session import Monitor
from keras_gapctl.control.storage import get_run_state, get_storage
from keras_gapctl.measurement.custom_step.meter import StepMeter
from keras_gapctl.measurement.custom_step.players import StepAnalysis
from keras_gapctl.measurement.custom_step.roles import assign_roles
from keras_gapctl.measurement.probe import Probe


class CustomGame(Monitor):
    """Between epochs the generator has its averaged weights, so all callbacks see those."""

    def __init__(
        self,
        model: keras.Model,
        analysis: StepAnalysis,
        declared: Mapping[str, Any] | None,
        probe: Probe,
    ) -> None:
        sides, state = (
            assign_roles(analysis.players, analysis.trace, declared),
            get_run_state(model),
        )
        self.meter = StepMeter(model, sides, analysis.trace, probe)
        self.meter.state = state.meter
        weights = deduplicate(weight for player in sides[0] for weight in player.weights)
        self.average = WeightAverage(weights, state, probe.every)

    def on_epoch_begin(self, epoch: int) -> None:
        self.meter.set_previous_batch(None)  # a run that is resumed from here has none either
        self.average.resume_training()

    def on_epoch_end(self) -> None:
        self.average.swap_in()


def get_custom_game(model: keras.Model) -> CustomGame | None:
    """Returns the one that the model's latest controlled fit has made, if any."""
    return get_storage(model).cache.get("game", [None])[0]
