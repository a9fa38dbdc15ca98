"""Serialization of an `AdversarialModel`, always with the averaged weights in the generator."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import wraps
from typing import Any, Self

import keras
import numpy as np

from keras_gapctl import backend
from keras_gapctl.compat.optimizers import get_ema_pairs
from keras_gapctl.control import migrations
from keras_gapctl.control.state import decode_state
from keras_gapctl.measurement.probe import Probe
from keras_gapctl.optimizers.access import get_optimizer_variables, unwrap


def _with_average(method: Callable) -> Callable:
    @wraps(method)
    def call(self: "SerializableGame", *args: Any, **kwargs: Any) -> Any:
        with self.averaged():
            return method(self, *args, **kwargs)

    return call


def _with_restored_average(method: Callable) -> Callable:
    @wraps(method)
    def call(self: "SerializableGame", *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if self.adapter is None:
            self.swap_in_average()
        else:
            self.average.resume_training()

    return call


def _to_public_module(value: Any) -> Any:
    """Keras records an optimizer's subclass for PyTorch, which other backends cannot run."""
    is_torch_class = isinstance(value, str) and ".backend.torch.optimizers." in value
    return "keras.optimizers" if is_torch_class else value


class SerializableGame(keras.Model):
    predict = _with_average(keras.Model.predict)
    predict_on_batch = _with_average(keras.Model.predict_on_batch)
    get_weights = _with_average(keras.Model.get_weights)
    save = _with_average(keras.Model.save)
    save_weights = _with_average(keras.Model.save_weights)
    set_weights = _with_restored_average(keras.Model.set_weights)
    load_weights = _with_restored_average(keras.Model.load_weights)

    def swap_in_average(self) -> None:
        """Assigns the averaged weights to the generator, until training continues."""
        if self._sync_average():
            self.average.swap_in()

    def averaged(self) -> AbstractContextManager:
        """Returns a context in which the generator has its averaged weights, also during `fit`."""
        if not self._sync_average():
            return nullcontext()
        return self.average.swapped_in()

    def get_config(self) -> dict[str, Any]:
        evaluator = self.meter.evaluator
        return {
            "format_version": migrations.FORMAT_VERSION,
            "name": self.name,
            "generator": keras.saving.serialize_keras_object(evaluator.generator.structure),
            "discriminator": keras.saving.serialize_keras_object(evaluator.discriminator.structure),
            "game": "auto" if self.awaits_game else keras.saving.serialize_keras_object(self.game),
            "probe": self.probe and asdict(self.probe),
            "discriminator_steps": self.discriminator_steps,
            "update": self.update,
            "seed": self.run_state.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        migrations.check_version(config.pop("format_version"))
        for name in ("generator", "discriminator", "game"):
            config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        config["probe"] = config["probe"] and Probe(**config["probe"])
        return cls(**config)

    def get_build_config(self) -> dict[str, Any]:
        return {"input_shape": None} if self.built else {}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not self.built:
            self.build()

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        automatic = self.steps_per_execution_is_auto
        config = keras.saving.serialize_keras_object(
            {
                "generator_optimizer": self.generator_optimizer,
                "discriminator_optimizer": self.discriminator_optimizer,
                "jit_compile": self.meter.compiler.jit,
                "steps_per_execution": "auto" if automatic else self.steps_per_execution,
                "run_eagerly": self.run_eagerly,
                "cpu_kernels": self.meter.compiler.cpu_kernels,
            }
        )
        return keras.tree.map_structure(_to_public_module, config)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def save_own_variables(self, store: Any) -> None:
        store["noise_counter"] = self.noise_counter.numpy()
        store["state"] = self.run_state.encode()

    def load_own_variables(self, store: Any) -> None:
        self.run_state.assign(decode_state(store)[0])
        self.noise_counter.assign(np.asarray(store["noise_counter"]).astype(backend.SEED_DTYPE))

    @_with_average
    def get_state_tree(self, value_format: str = "backend_tensor") -> dict[str, Any]:
        """As in Keras, but by position: two nets and two optimizers may repeat their names."""
        formats = {"backend_tensor": backend.read_variable, "numpy_array": lambda one: one.numpy()}
        if value_format not in formats:
            raise ValueError(f"`value_format` must be one of {list(formats)}.")
        tree = {
            group: {f"{n}_{one.name}": formats[value_format](one) for n, one in enumerate(members)}
            for group, members in self._get_variable_groups().items()
        }
        tree["non_trainable_variables"]["run_state"] = self.run_state.encode()
        return tree

    @_with_restored_average
    def set_state_tree(self, state_tree: dict[str, Any]) -> None:
        groups = self._get_variable_groups()
        for group, values in state_tree.items():
            for name, value in values.items():
                if name == "run_state":
                    self.run_state.assign(decode_state({"state": value})[0])
                else:
                    groups[group][int(name.split("_")[0])].assign(value)

    def _sync_average(self) -> bool:
        """With `use_ema`, copies the optimizer's average first."""
        if self.trainer.session:  # pending steps may still be rolled back
            self.trainer.session.synchronize()
        has_optimizer = self.built and self.compiled
        if has_optimizer and (pairs := get_ema_pairs(unwrap(self.generator_optimizer))):
            self.average.copy_from(pairs)
        return self.built

    def _get_variable_groups(self) -> dict[str, list[keras.Variable]]:
        optimizers = self.trainer.get_optimizers().values() if self.compiled else ()
        return {
            "trainable_variables": self.trainable_weights,
            "non_trainable_variables": self.non_trainable_weights,
            "optimizer_variables": [v for one in optimizers for v in get_optimizer_variables(one)],
            "metrics_variables": self.metrics_variables,
        }
