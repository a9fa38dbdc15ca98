"""Endless, seeded batches, with or without drift."""

from keras_gapctl.streams.drift import rotate_images, rotating_classes, rotating_images, stationary
from keras_gapctl.streams.image_directory import ImageDirectory
from keras_gapctl.streams.mixtures import grid, grid_centres, ring, ring_centres
from keras_gapctl.streams.sources import Samples, load
from keras_gapctl.streams.stream import Stream

__all__ = [
    "ImageDirectory",
    "Samples",
    "Stream",
    "grid",
    "grid_centres",
    "load",
    "ring",
    "ring_centres",
    "rotate_images",
    "rotating_classes",
    "rotating_images",
    "stationary",
]
