"""A run's directory, and which run may use it."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from keras_gapctl.utils.files import PARTIAL_PREFIX, write_atomically

METADATA_PATH = Path("assets.extra", "gapctl.json")
_LOCK = ".lock"

Settings = dict[str, Any]
FindDifferences = Callable[["RunDirectory"], list[str]]
"""Lists the settings in which the present job differs from a directory's run."""


class RunDirectory:
    """A directory belongs to the settings in its run.json."""

    def __init__(self, path: Path) -> None:
        self.path, self._record = path, path / "run.json"
        self.checkpoint, self.export = path / "checkpoint.keras", path / "generator"
        self.samples_image, self.logs = path / "samples.png", path / "logs"

    def write_record(self, settings: Settings, finished: bool) -> None:
        text = json.dumps({"settings": settings, "finished": finished}, indent=2)
        write_atomically(self._record, lambda path: path.write_text(text))

    def read_record(self) -> tuple[Settings, bool] | None:
        """The run's settings and whether it finished, if this is the directory of a run."""
        try:
            record = json.loads(self._record.read_text())
            return dict(record["settings"]), record["finished"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def find_conflict(self, find_differences: FindDifferences, reuse_finished: bool) -> str:
        """Why this run may not use the directory, if there is a reason."""
        if not self.path.exists():
            return ""
        if not self.path.is_dir():
            return "is a file"
        if not (record := self.read_record()):
            names = [entry.name for entry in self.path.iterdir()]
            foreign = any(name != _LOCK and not name.startswith(PARTIAL_PREFIX) for name in names)
            return "already holds other files" if foreign else ""
        _, finished = record
        if not (finished or self.checkpoint.exists() or self.export.exists()):
            return ""  # that run failed before it had anything to lose
        if finished and not reuse_finished:
            return "holds a finished run"
        changed = find_differences(self)
        return f"holds a run that differs in {', '.join(changed)}" if changed else ""


def read_metadata(export: Path) -> dict[str, Any]:
    """What `gapctl train` recorded beside an export. It is empty for any other."""
    return (
        json.loads((export / METADATA_PATH).read_text())
        if (export / METADATA_PATH).exists()
        else {}
    )


@contextmanager
def lock_run_directory(
    requested: Path | None, dataset: str, find_differences: FindDifferences
) -> Iterator[RunDirectory]:
    """Lock `requested`, or else the first free or resumable directory in saved_models/."""
    name = re.sub(r"[^\w-]+", "_", Path(dataset).expanduser().resolve().stem)
    numbered = (Path("saved_models", f"{name}-{number}") for number in itertools.count(2))
    for path in (
        [requested] if requested else itertools.chain([Path("saved_models", name)], numbered)
    ):
        directory = RunDirectory(path)
        if conflict := directory.find_conflict(find_differences, reuse_finished=bool(requested)):
            continue
        lock = FileLock(path / _LOCK, timeout=0)
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            conflict = "is in use by another gapctl"
            continue
        except OSError as error:
            raise OSError(
                f"Cannot write to {path}: {error.strerror}. Give another --out."
            ) from error
        try:
            if conflict := directory.find_conflict(
                find_differences, reuse_finished=bool(requested)
            ):
                continue  # another run got there between the check and the lock
            yield directory
            return
        finally:
            lock.release()
    raise ValueError(f"{requested} {conflict}. Choose another --out.")
