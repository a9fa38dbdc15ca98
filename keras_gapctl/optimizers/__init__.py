"""Rates, slots and update rules."""

from keras_gapctl.optimizers.access import get_rate, reset_slots, set_rate
from keras_gapctl.optimizers.optimistic import OptimisticAdam

__all__ = ["OptimisticAdam", "get_rate", "reset_slots", "set_rate"]
