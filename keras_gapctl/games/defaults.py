"""Which game suits the data, for a user who has named none."""

from typing import Any

import numpy as np

from keras_gapctl.games.gan import GanGame
from keras_gapctl.games.losses import NonSaturating, Relativistic

_LEAST_ROWS = 16  # in fewer, other columns can look like classes by chance


def get_table_game() -> GanGame:
    """Without both penalties, a table's rare classes are lost."""
    return Relativistic(r1=0.1, r2=0.1)


def choose_game(samples: Any) -> GanGame:
    is_table = isinstance(samples, np.ndarray) and samples.ndim == 2 and len(samples) >= _LEAST_ROWS
    return get_table_game() if is_table and _has_one_hot_group(samples) else NonSaturating()


def _has_one_hot_group(rows: np.ndarray) -> bool:
    """Whether, in some run of two-valued columns, each row has the higher value exactly once."""
    is_high = rows > rows.min(0)
    has_two_values = (~is_high | (rows == rows.max(0))).all(0)
    counts = np.cumsum(np.where(has_two_values, is_high, 2), 1)
    seen = {bytes(counts[:, 0].nbytes)}
    for column in counts.T:
        if (column - 1).tobytes() in seen:
            return True
        seen.add(column.tobytes())
    return False
