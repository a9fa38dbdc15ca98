"""Every private name of Keras or TensorFlow that the package uses. Each has a contract test."""

from functools import cache
from importlib import import_module
from typing import Any

import keras


class UnsupportedRelease(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"keras-gapctl needs `{name}`, which this release of Keras ({keras.__version__}) or of "
            "its backend has moved. Upgrade keras-gapctl, or go back to an earlier release."
        )


def get_private_attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise UnsupportedRelease(f"{type(owner).__name__}.{name}") from error


@cache
def import_internal(module: str, name: str) -> Any:
    """Imported at its first use, so that a moved name breaks only what needs it."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedRelease(f"{module}.{name}") from error
