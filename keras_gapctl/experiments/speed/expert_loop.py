"""The expert's loop: XLA, many steps per call, and the whole data set on the device."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_gapctl.experiments.speed.handwritten import get_state_variables

STEPS_PER_CALL = 50
Timer = Callable[[int], float]
"""Trains for a number of steps, and returns the seconds that they took."""
_Loop = Callable[[Any, Any], None]


def build_expert_timer(model: keras.Model, arrays: Sequence[np.ndarray], batch_size: int) -> Timer:
    """Returns the fastest way to loop over `model.train_step` on this backend and device."""
    device_arrays = tuple(map(keras.ops.convert_to_tensor, arrays))
    random = np.random.default_rng(0)

    def build_timer(loop: _Loop) -> Timer:
        def time_steps(steps: int) -> float:
            start, shape = time.perf_counter(), (STEPS_PER_CALL, batch_size)
            for _ in range(steps // STEPS_PER_CALL):
                loop(device_arrays, random.integers(len(arrays[0]), size=shape, dtype=np.int32))
            for weight in model.trainable_weights[0], model.trainable_weights[-1]:
                weight.numpy()  # waits for the device
            return time.perf_counter() - start

        time_steps(STEPS_PER_CALL)  # compiles
        return time_steps

    is_cpu = all(device.startswith("cpu") for device in keras.distribution.list_devices())
    # Inside an XLA loop, a CPU's convolutions are slower by orders of magnitude.
    can_compile_loop = not (is_cpu and any(weight.ndim > 2 for weight in model.weights))
    if keras.backend.backend() == "jax":
        loops = [_build_jax_loop(model, compile_loop=True)] if can_compile_loop else []
        loops += [_build_jax_loop(model, compile_loop=False)] if is_cpu else []
    elif keras.backend.backend() == "torch":
        loops = [partial(_run_torch_steps, model)]
    else:
        batch = tuple(array[:batch_size] for array in device_arrays)
        modes = [(False, False), (True, False), *[(True, True)] * can_compile_loop]
        loops = [_build_tensorflow_loop(model, batch, *mode) for mode in modes]
    timers = list(map(build_timer, loops))
    return min(timers, key=lambda timer: min(timer(STEPS_PER_CALL) for _ in range(2)))


def _build_tensorflow_loop(
    model: keras.Model, batch: Any, compile_step: bool, compile_loop: bool
) -> _Loop:
    import tensorflow as tf

    train_step = tf.function(model.train_step, jit_compile=compile_step)
    train_step.get_concrete_function(batch)  # variables cannot be created inside the loop

    def run_steps(arrays: Any, indices: Any) -> None:
        for rows in indices:
            train_step(tuple(tf.gather(array, rows) for array in arrays))

    return tf.function(run_steps, jit_compile=compile_loop)


def _run_torch_steps(model: keras.Model, arrays: Any, indices: Any) -> None:
    for rows in keras.ops.convert_to_tensor(indices):
        model.train_step(tuple(array[rows] for array in arrays))


def _build_jax_loop(model: keras.Model, compile_loop: bool) -> _Loop:
    import jax

    def run_step(state: Any, arrays: Any, rows: Any) -> Any:
        return model.train_step(state, tuple(array[rows] for array in arrays))[1]

    def scan_steps(state: Any, arrays: Any, indices: Any) -> Any:
        return jax.lax.scan(lambda s, rows: (run_step(s, arrays, rows), None), state, indices)[0]

    compiled = jax.jit(scan_steps if compile_loop else run_step, donate_argnums=0)
    groups = get_state_variables(model)

    def run_steps(arrays: Any, indices: Any) -> None:
        state = tuple([variable.value for variable in group] for group in groups)
        for rows in [indices] if compile_loop else indices:
            state = compiled(state, arrays, rows)
        for variable, value in zip(*map(keras.tree.flatten, (groups, state)), strict=True):
            variable.assign(value)

    return run_steps
