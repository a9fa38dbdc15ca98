"""Stability measurements for the critical-rate controller. They make no decisions."""

from keras_gapctl.observables.base import Observable, Subject
from keras_gapctl.observables.ritz import RitzValue
from keras_gapctl.observables.state_norm import StateNorm

__all__ = ["Observable", "RitzValue", "StateNorm", "Subject"]
