"""The measurements of the speed suite. The command runs each in its own process."""

import resource
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import keras
import numpy as np

from keras_gapctl import Dashboard, SaddleGapController
from keras_gapctl.experiments import programs
from keras_gapctl.experiments.speed.cases import CASES
from keras_gapctl.experiments.speed.expert_loop import STEPS_PER_CALL, Timer
from keras_gapctl.experiments.speed.timers import FitTimer, Workload, get_epoch_steps

Seconds = dict[str, list[float]]
"""By timer, the duration of each round."""


def measure_throughput(
    name: str, baselines: Sequence[str], dtype_policy: str, steps: int, rounds: int
) -> Seconds:
    keras.config.set_dtype_policy(dtype_policy)
    with open_workload(name, steps) as workload:
        timers = {"controlled": _build_controlled_timer(workload, steps)}
        timers |= {key: timer for key in baselines if (timer := workload.build_timer(key))}
        return _time_rounds(timers, steps, rounds)


def measure_dashboard(name: str, steps: int, rounds: int) -> Seconds:
    with open_workload(name, steps) as workload:
        timers = {
            "with": _build_controlled_timer(workload, steps, has_dashboard=True),
            "without": _build_controlled_timer(workload, steps),
        }
        return _time_rounds(timers, steps, rounds)


def measure_custom_step(name: str, steps: int, rounds: int) -> Seconds:
    program, batch_size = programs.PROGRAMS[name], 32
    shape = get_epoch_steps(steps) * batch_size, 28, 28, 1
    images = np.random.default_rng(0).uniform(0, 1, shape).astype(np.float32)
    arrays = program.get_arrays(images, np.arange(len(images), dtype=np.int32) % 10)
    build_model = program.build_custom_model
    if keras.backend.backend() == "torch":
        from keras_gapctl.experiments.speed.torch_step import TorchGan

        build_model = TorchGan
    models = [build_model(*program.build_nets(shape[1:])) for _ in range(2)]
    controlled = FitTimer(models[0], arrays, batch_size, lambda: [SaddleGapController()])
    with tempfile.TemporaryDirectory() as directory:
        timers: dict[str, Timer] = {
            "with": _prepare_controlled_timer(controlled, Path(directory, "a.weights.h5"), steps),
            "without": FitTimer(models[1], arrays, batch_size),
        }
        return _time_rounds(timers, steps, rounds)


def measure_peak_memory(name: str, timer_name: str, steps: int) -> float:
    """Returns the process's peak resident size in megabytes."""
    with open_workload(name, steps) as workload:
        workload.build_fit_timer(timer_name)(steps)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@contextmanager
def open_workload(name: str, steps: int) -> Iterator[Workload]:
    arrays = CASES[name].generate_arrays(get_epoch_steps(steps))
    with tempfile.TemporaryDirectory() as directory:
        yield Workload(CASES[name], arrays, Path(directory))


def _build_controlled_timer(workload: Workload, steps: int, has_dashboard: bool = False) -> Timer:
    extras = [partial(Dashboard, workload.directory / "logs")] * has_dashboard
    checkpoint = workload.directory / f"dashboard-{has_dashboard}.weights.h5"
    timer = workload.build_fit_timer("controlled", *extras)
    return _prepare_controlled_timer(timer, checkpoint, steps)


def _prepare_controlled_timer(fit_timer: FitTimer, checkpoint: Path, steps: int) -> Timer:
    timer = fit_timer.restart_each_run(checkpoint)
    timer(steps)  # a controller compiles some functions late in a run
    return timer


def _time_rounds(timers: Mapping[str, Timer], steps: int, rounds: int) -> Seconds:
    """Times interleaved rounds in alternating order, after a warm-up."""
    for timer in timers.values():
        timer(STEPS_PER_CALL)
    seconds: Seconds = {name: [] for name in timers}
    for index in range(rounds):
        for name in list(timers)[:: 1 if index % 2 else -1]:
            seconds[name].append(timers[name](steps))
    return seconds
