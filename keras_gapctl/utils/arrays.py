"""Conversion of tensors and NumPy arrays to numeric arrays."""

from typing import Any

import numpy as np


def to_array(value: Any) -> np.ndarray:
    """`np.asarray`, also for a PyTorch tensor that is on a GPU or has a gradient."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def unbox_objects(array: np.ndarray) -> np.ndarray:
    """Converts an object array of numbers to a numeric dtype. None becomes NaN.

    NumPy creates such an array from a DataFrame whose columns differ in dtype.
    """
    has_rows = array.ndim and array.size  # a lone None is no data, and not a missing number
    if array.dtype != object or not has_rows or isinstance(array.flat[0], str | bytes):
        return array
    try:
        values = np.array(array.tolist())
        # A table's dtype must not depend on which rows are in the batch.
        if values.dtype == object or (array.ndim > 1 and is_numeric(values)):
            values = values.astype(np.float32)
    except (TypeError, ValueError):
        return array
    return values if is_numeric(values) else array


def is_numeric(field: Any) -> bool:
    """Strings, objects and dates cannot be passed to a compiled step."""
    return not isinstance(field, np.ndarray) or field.dtype.kind not in "OSUTMm"
