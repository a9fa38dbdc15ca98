"""Whole programs, timed from their launch."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from keras_gapctl.experiments.launcher import run_gapctl


def measure_train_command(sample_count: int, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        dataset, shape = Path(directory, "images.npy"), (sample_count, 28, 28)
        np.save(dataset, np.random.default_rng(0).integers(256, size=shape, dtype="uint8"))
        start = time.perf_counter()
        run_gapctl("train", "--dataset", dataset, "--steps", steps, "--out", Path(directory, "run"))
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return {"seconds": seconds, "megabytes": peak / 1024}


def measure_startup(case_name: str, timer_name: str) -> dict[str, float]:
    """Returns the seconds from launch to the end of the imports, and of the first 25 steps."""
    program = f"""if True:
        import time
        start = time.perf_counter()
        from keras_gapctl.experiments.speed.measurements import open_workload
        print(time.perf_counter() - start)
        with open_workload({case_name!r}, 25) as workload:
            workload.build_fit_timer({timer_name!r})(25)
        print(time.perf_counter() - start)
    """
    process = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    return dict(zip(("imports", "training"), map(float, process.stdout.split()), strict=True))
