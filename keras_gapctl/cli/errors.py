"""Reduces the command's stderr to one message for each failure."""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

_BACKENDS = ("tensorflow", "jax", "jaxlib", "torch", "openvino")
_EXPECTED_ERRORS = (ValueError, OSError, RuntimeError, ImportError)
_DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Hide native libraries' start-up logs, which no log level disables. `sys.stderr` is kept."""
    if os.environ.get("GAPCTL_DEBUG") or sys.stderr is not sys.__stderr__:
        yield
        return
    with os.fdopen(os.dup(2), "w", buffering=1) as terminal, Path(os.devnull).open("w") as null:
        os.dup2(null.fileno(), 2)
        try:
            with redirect_stderr(terminal):
                yield
        finally:
            os.dup2(terminal.fileno(), 2)


@contextmanager
def suppress_thread_disk_errors() -> Iterator[None]:
    """TensorBoard's thread prints a traceback, and then hands the same error to the run."""
    original = threading.excepthook
    threading.excepthook = lambda failure: (
        _find_disk_full_message(failure.exc_value) or original(failure)
    )
    try:
        yield
    finally:
        threading.excepthook = original


def format_error(error: Exception) -> str:
    text = str(error).strip()
    if cause := _find_disk_full_message(error):
        return (
            f"Cannot write any more: {cause}. What was saved before is intact; free space and run "
            "the same command again."
        )
    missing = isinstance(error, ModuleNotFoundError) and str(error.name).split(".")[0] in _BACKENDS
    if missing or text.startswith(("Unsupported backend", "Unable to import backend")):
        return (
            f"{text}. Set KERAS_BACKEND to tensorflow, jax or torch, and install that package "
            "with pip. Exports always need tensorflow."
        )
    if isinstance(error, MemoryError) or "ResourceExhausted" in type(error).__name__:
        return (
            "There is not enough memory. Give a smaller --batch-size or --image-size, or save "
            "the data as a .npy file, which need not fit in memory."
        )
    if isinstance(error, _EXPECTED_ERRORS):
        return text
    first_line = text.partition("\n")[0]
    return f"{type(error).__name__}: {first_line} (GAPCTL_DEBUG=1 shows the traceback.)"


def _find_disk_full_message(error: BaseException | None) -> str:
    """Match the text, since TensorFlow wraps the system's error in exceptions of its own."""
    return next((message for message in _DISK_FULL_MESSAGES if message in str(error)), "")
