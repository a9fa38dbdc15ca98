"""The public names. Importing them also registers them with Keras, for `load_model`."""

from keras_gapctl import games, laws, metrics, observables, optimizers, streams, tables
from keras_gapctl.callbacks.critical_rate import CriticalRateController
from keras_gapctl.callbacks.dashboard import Dashboard
from keras_gapctl.callbacks.loop import ControlledLoop
from keras_gapctl.callbacks.quality import SampleQuality
from keras_gapctl.callbacks.saddle_gap import SaddleGapController
from keras_gapctl.control.critical.rollouts import Rollouts
from keras_gapctl.control.recovery import TrainingFailed
from keras_gapctl.games import Game
from keras_gapctl.measurement.gap_meter import GapMeter
from keras_gapctl.measurement.probe import Probe
from keras_gapctl.model.adversarial import AdversarialModel
from keras_gapctl.model.export import export_generator

__all__ = [
    "AdversarialModel",
    "ControlledLoop",
    "CriticalRateController",
    "Dashboard",
    "Game",
    "GapMeter",
    "Probe",
    "Rollouts",
    "SaddleGapController",
    "SampleQuality",
    "TrainingFailed",
    "export_generator",
    "games",
    "laws",
    "metrics",
    "observables",
    "optimizers",
    "streams",
    "tables",
]
