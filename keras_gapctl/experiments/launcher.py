"""Runs the `gapctl` command in a subprocess, as a user would."""

import subprocess
import sysconfig
from pathlib import Path

EXECUTABLE = str(Path(sysconfig.get_path("scripts"), "gapctl"))


def run_gapctl(*arguments: object) -> None:
    """Raises `RuntimeError` with the command's error output if it fails."""
    command = [EXECUTABLE, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed: {process.stderr.strip()}")
