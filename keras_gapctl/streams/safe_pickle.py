"""Reading an array of Python objects, which NumPy pickles, without running code from the file.

Saving a DataFrame's values or a column of text gives such an array. Even NumPy's own classes are
unsafe to unpickle, so inert placeholders collect what the file says about them.
"""

import pickle
from typing import IO, Any

import numpy as np


class _Placeholder:
    """Replaces an array, a dtype or a NumPy scalar."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy":
            return _Placeholder
        raise pickle.UnpicklingError(f"it holds objects of the type {module}.{name}")


def read_objects(file: IO[bytes]) -> np.ndarray:
    """From a .npy file that has been read up to the end of its header."""
    _, shape, _, _, items = _RestrictedUnpickler(file).load().state
    return np.fromiter(map(_to_scalar, items), object).reshape(shape)


def _to_scalar(item: Any) -> Any:
    if not isinstance(item, _Placeholder):
        return item
    if hasattr(item, "state"):
        raise pickle.UnpicklingError("it holds separate arrays, which may differ in shape")
    dtype, content = item.arguments
    return np.frombuffer(content, dtype.state[1] + dtype.arguments[0]).item()
