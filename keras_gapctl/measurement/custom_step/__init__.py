"""Measuring a custom `train_step` by replaying it without side effects."""
