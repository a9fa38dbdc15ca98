"""How strong augmentation should be."""

import math

from keras_gapctl.laws.arithmetic import clip
from keras_gapctl.laws.saddle.records import Reading

_TARGET = 0.6  # of separation, as in Karras et al.'s adaptive discriminator augmentation
_STEPS = 200  # in which a separation that is off by 1 would cross the whole range
_STRONGEST = 0.8  # some images stay as they are, so the generator cannot learn the changes


def update_strength(strength: float, reading: Reading) -> float:
    """Raise it while the discriminator tells its training data from generated samples too well."""
    if not math.isfinite(reading.separation):
        return strength
    return clip(strength + (reading.separation - _TARGET) * reading.steps / _STEPS, 0, _STRONGEST)
