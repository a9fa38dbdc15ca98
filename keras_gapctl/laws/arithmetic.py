"""The arithmetic that the laws share."""


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def discounted_mean(mean: float, sample: float, discount: float, count: float) -> float:
    """Adds the `count`-th sample to R ← ρR + (1 - ρ)·sample, with bias correction.

    Without the correction R climbs for 1 / (1 - ρ) samples, which looks like a rising gap.
    An infinite `count` leaves the correction out.
    """
    return mean + (sample - mean) * (1 - discount) / (1 - discount**count)
