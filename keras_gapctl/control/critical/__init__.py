"""The machinery behind `CriticalRateController`."""
