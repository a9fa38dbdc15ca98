"""How varied a batch of samples is."""

from keras import ops

from keras_gapctl.backend import Tensor

_GROUP_SIZE, _MAX_GROUPS = 8, 4


def compute_spacing(samples: Tensor) -> Tensor:
    """The mean distance from a sample to its nearest neighbour within a group of eight.

    It is near zero if the samples are all alike, and also if they repeat two or three outputs,
    which a variance would not show. Small groups make it the same at any larger batch size.
    """
    size = min(samples.shape[0], _GROUP_SIZE)
    groups = min(samples.shape[0] // size, _MAX_GROUPS)
    rows = ops.reshape(samples[: groups * size], (groups, size, -1))
    # Each pair is met by one of these rotations, from one side or the other.
    nearest = []
    for offset in range(1, size // 2 + 1):
        squared = ops.sum(ops.square(rows - ops.roll(rows, offset, 1)), 2)
        nearest += [squared, ops.roll(squared, -offset, 1)]
    return ops.mean(ops.sqrt(ops.min(ops.stack(nearest), 0)))
