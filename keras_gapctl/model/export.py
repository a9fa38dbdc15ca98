"""Exporting a trained generator."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

_CONVERTER = """
import pickle, sys
import keras, keras_gapctl
source, path, options = pickle.load(sys.stdin.buffer)
generator = keras.saving.load_model(source, compile=False, safe_mode=False)
keras_gapctl.export_generator(generator, path, **options)
"""


def export_generator(
    generator: keras.Model, path: Any, format: str = "tf_saved_model", **options: Any
) -> None:
    """Exports a model with a dynamic batch size.

    Args:
        generator: A Keras model with finite weights.
        path, format, **options: As for `keras.Model.export`.
    """
    for weight in generator.weights:
        if not np.isfinite(weight.numpy()).all():
            raise ValueError(
                f"The generator's weight {weight.path!r} is not finite, so nothing was exported. "
                "Load an earlier checkpoint, or train with `SaddleGapController()`, which recovers."
            )
    if keras.backend.backend() == "torch" and format == "tf_saved_model":
        _export_on_tensorflow(generator, path, options)
        return
    if "input_signature" not in options and getattr(generator, "inputs", None):
        inputs = generator.inputs[0] if len(generator.inputs) == 1 else generator.input
        options["input_signature"] = [keras.tree.map_structure(_create_input_spec, inputs)]
    generator.export(str(path), format, **{"verbose": False} | options)


def _create_input_spec(spec: Any) -> keras.InputSpec:
    return keras.InputSpec(dtype=spec.dtype, shape=(None, *spec.shape[1:]), name=spec.name)


def _export_on_tensorflow(generator: keras.Model, path: Any, options: dict[str, Any]) -> None:
    """From PyTorch, Keras writes a SavedModel only through `torch_xla`, and with one input."""
    with tempfile.TemporaryDirectory() as directory:
        generator.save(source := Path(directory, "generator.keras"))
        process = subprocess.run(
            [sys.executable, "-c", _CONVERTER],
            input=pickle.dumps((source, str(path), options)),
            env=os.environ | {"KERAS_BACKEND": "tensorflow"},
            capture_output=True,
        )
    if process.returncode:
        raise RuntimeError(
            "TensorFlow could not load and export the generator. With custom layers, call "
            "`generator.save`, then load and export that file in a program that defines them and "
            f"runs with KERAS_BACKEND=tensorflow.\n{process.stderr[-1000:].decode(errors='ignore')}"
        )
