"""Atomic file writes, sample images and argument validation."""
