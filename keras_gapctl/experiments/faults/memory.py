"""Memory over a long run of a small model, under either controller."""

import resource
import tempfile
from typing import Any

import keras

import keras_gapctl as gapctl
from keras_gapctl.experiments import nets


def _build_gan_run() -> tuple[keras.Model, Any, keras.callbacks.Callback]:
    model = gapctl.AdversarialModel(*nets.toy(width=16), seed=0)
    model.compile()
    return model, gapctl.streams.ring(), gapctl.SaddleGapController()


def _build_classifier_run() -> tuple[keras.Model, Any, keras.callbacks.Callback]:
    hidden = keras.layers.Dense(16, "relu")
    model = keras.Sequential([keras.Input((2,)), hidden, keras.layers.Dense(8, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=20)
    return model, gapctl.streams.ring(spread=1.0, labels=True), gapctl.CriticalRateController()


BUILDERS = {"saddle-gap": _build_gan_run, "critical-rate": _build_classifier_run}


def report_memory(name: str, steps: int) -> None:
    model, stream, controller = BUILDERS[name]()
    epoch_steps = steps // 10

    def print_peak_memory(epoch: int, logs: dict) -> None:
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"Step {(epoch + 1) * epoch_steps:,}: peak memory {megabytes:.1f} MB", flush=True)

    with tempfile.TemporaryDirectory() as log_directory:
        printer = keras.callbacks.LambdaCallback(on_epoch_end=print_peak_memory)
        callbacks = [controller, gapctl.Dashboard(log_directory), printer]
        model.fit(stream, None, None, 10, 0, callbacks, steps_per_epoch=epoch_steps)
