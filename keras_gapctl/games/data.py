"""Converts every batch to a tuple `(x,)` or `(x, y)` of NumPy arrays, or of nests of them."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_gapctl.utils.arrays import is_numeric, to_array, unbox_objects

_ALIGNMENT = 64  # bytes; the backends copy any array that is not aligned


def as_batch(data: Any) -> tuple[Any, ...]:
    parts = tuple(data) if isinstance(data, tuple | list) else (data,)
    if len(parts) > 2 and parts[2] is not None:
        raise ValueError(
            f"A batch has {len(parts)} parts, but a game takes `x` or `(x, y)` and no sample "
            "weights. Resample the data, or put further fields in a dict."
        )
    x, y = _convert_required(parts[0]), _drop_non_numeric(parts[1]) if len(parts) > 1 else None
    return (x,) if y is None else (x, y)


def get_batch_size(data: Any) -> int:
    return len(keras.tree.flatten(data)[0])


def count_bytes(data: Any) -> int:
    return sum(part.nbytes for part in keras.tree.flatten(data))


def stack_batches(batches: Sequence[Any], capacity: int) -> Any:
    """Stacks batches of one shape along a new first axis, zero-padded to `capacity`."""

    def stack_parts(*parts: np.ndarray) -> np.ndarray:
        shape, dtype = (capacity, *parts[0].shape), parts[0].dtype
        size = math.prod(shape) * dtype.itemsize
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        stacked = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
        np.stack(parts, out=stacked[: len(parts)])
        return stacked

    return keras.tree.map_structure(stack_parts, *batches)


def is_finite(data: Any) -> bool:
    parts = (to_array(part) for part in keras.tree.flatten(data) if hasattr(part, "__array__"))
    return all(np.isfinite(part).all() for part in parts if is_numeric(part))


def take_rows(data: Any, rows: Any) -> Any:
    return keras.tree.map_structure(lambda part: part[rows], data)


def _convert_required(part: Any) -> Any:
    if type(part) is np.ndarray and part.dtype == np.float32:  # the usual case, kept fast
        return part
    if (numbers := _drop_non_numeric(part)) is None:
        raise ValueError(
            f"The data must be numbers, but an array has dtype {np.asarray(part).dtype}. "
            'Convert it, as with `x.astype("float32")`, or leave it out.'
        )
    return numbers


def _drop_non_numeric(part: Any) -> Any:
    """Drops non-numeric fields, such as tfds' file names. Returns None if `part` is one."""
    if isinstance(part, dict):
        fields = {name: _drop_non_numeric(field) for name, field in part.items()}
        return {name: field for name, field in fields.items() if field is not None}
    if isinstance(part, tuple | list):
        return tuple(map(_convert_required, part))  # dropping one would shift the indices
    array = unbox_objects(to_array(part))
    if not is_numeric(array):
        return None
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array.astype(keras.config.floatx(), copy=False) if array.dtype == np.float64 else array
