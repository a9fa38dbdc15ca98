"""Pure laws of the critical-rate controller."""
