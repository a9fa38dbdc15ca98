"""The speed benchmark: `fit` under control, timed beside the loops that users would write."""

from keras_gapctl.experiments.speed.command import main

__all__ = ["main"]
