"""A directory of finished runs, so that a benchmark can be stopped and resumed."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from keras_gapctl.experiments.code_version import hash_sources
from keras_gapctl.utils.files import write_atomically

ANY_VERSION = "*"


class Store:
    """One JSON file per run, keyed by its settings and by the version of the code that it ran.

    `version` is a result of `hash_sources`. It defaults to the hash of the whole package.
    """

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)

    def get(self, settings: Mapping[str, Any], version: str = "") -> Any:
        """Returns the run's result, or None. With `ANY_VERSION`, it returns the newest."""
        paths = self.directory.glob(_get_filename(settings, version))
        path = max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)
        return json.loads(path.read_text())["result"] if path else None

    def put(self, settings: Mapping[str, Any], result: Any, version: str = "") -> None:
        text = json.dumps({"settings": settings, "result": result}, default=float)
        path = self.directory / _get_filename(settings, version)
        write_atomically(path, lambda temporary: temporary.write_text(text))

    def get_or_run(
        self, settings: Mapping[str, Any], run: Callable[[], Any], version: str = ""
    ) -> Any:
        if self.get(settings, version) is None:
            self.put(settings, run(), version)
        return self.get(settings, version)


def _get_filename(settings: Mapping[str, Any], version: str) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{digest[:20]}-{version or hash_sources()}.json"
