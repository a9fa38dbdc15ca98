"""The quality benchmark: tasks × methods × seeds, at equal FLOPs."""

from keras_gapctl.experiments.quality.command import main

__all__ = ["main"]
