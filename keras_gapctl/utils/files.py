"""Writing a file or directory so that a crash or a full disk loses nothing."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

PARTIAL_PREFIX = ".partial-"


def write_atomically(final: Path, save: Callable[[Path], Any]) -> None:
    """Let `save` write under another name, then move the result into place."""
    partial, replaced = (
        final.with_name(f"{PARTIAL_PREFIX}{mark}{final.name}") for mark in ("", "old-")
    )
    _remove(partial)
    try:
        save(partial)
        if partial.is_file():
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        elif final.exists():  # a directory cannot replace another in one move
            _remove(replaced)
            final.replace(replaced)
        partial.replace(final)
        _remove(replaced)
    except OSError as error:
        raise OSError(f"Cannot write {final}: {error.strerror or error}.") from error
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
