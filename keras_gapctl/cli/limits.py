"""The sizes that the command refuses, before it allocates anything for them."""

import math

MAX_SAMPLE_VALUES = 256 * 256 * 4
MAX_IMAGE_SIZE = math.isqrt(MAX_SAMPLE_VALUES)
_MAX_BATCH_SIZE, _MAX_BATCH_VALUES = 2**16, 2**26


def check_sample(shape: tuple[int, ...], resizable: bool) -> None:
    if math.prod(shape) > MAX_SAMPLE_VALUES:
        fix = "Give a smaller --image-size" if resizable else "Save smaller samples"
        raise ValueError(
            f"Samples of shape {shape} are above the command's limit of 256x256x4 values. {fix}, "
            "or bring your own nets to `AdversarialModel`."
        )


def get_max_batch_size(shape: tuple[int, ...]) -> int:
    """How many samples of this shape a batch or an image may hold."""
    return min(_MAX_BATCH_SIZE, max(_MAX_BATCH_VALUES // math.prod(shape), 1))
