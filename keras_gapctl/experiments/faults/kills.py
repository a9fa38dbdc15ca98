"""Kills `gapctl train` repeatedly, and compares its final weights with an uninterrupted run's."""

import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from keras_gapctl.experiments.launcher import EXECUTABLE


class Outcome(NamedTuple):
    kills: int
    kills_during_save: int
    largest_weight_difference: float


def measure_kills(kills: int, steps: int, *options: str) -> Outcome:
    """Each kill comes up to 0.5 s after a checkpoint. One is written after every measurement."""
    delays = random.Random(0)
    command = [EXECUTABLE, "train", f"--steps={steps}", *options]
    with tempfile.TemporaryDirectory() as root:
        reference, interrupted = Path(root, "reference"), Path(root, "interrupted")
        kill_count = kills_during_save = 0
        for _ in range(kills):
            checkpoint_time = _get_checkpoint_time(interrupted)
            with subprocess.Popen(
                [*command, f"--out={interrupted}", "--checkpoint-seconds=0"],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as process:
                while (
                    process.poll() is None and _get_checkpoint_time(interrupted) == checkpoint_time
                ):
                    time.sleep(0.01)
                time.sleep(delays.uniform(0, 0.5))
                process.kill()
            kill_count += process.returncode < 0
            kills_during_save += any(interrupted.glob(".partial-checkpoint*"))
        for directory in (interrupted, reference):
            subprocess.run([*command, f"--out={directory}"], check=True, capture_output=True)
        final_weights = [
            keras.models.load_model(f / "checkpoint.keras").get_weights()
            for f in (reference, interrupted)
        ]
    pairs = [(a, b) for a, b in zip(*final_weights, strict=True) if a.dtype.kind == "f"]
    difference = max(float(np.abs(a - b).max()) for a, b in pairs)
    return Outcome(kill_count, kills_during_save, difference)


def _get_checkpoint_time(directory: Path) -> int | None:
    checkpoint = directory / "checkpoint.keras"
    return checkpoint.stat().st_mtime_ns if checkpoint.exists() else None
