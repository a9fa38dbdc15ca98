"""One side of a game: a Keras model, or a list or dict of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import (
    deduplicate,
    get_all_layers,
    get_isolated_seed_generator,
    get_state_variables,
)


class Net:
    """A player's models, its feasible set, and how to read their logits.

    Args:
        variables: The weights to train, if not all the trainable ones.

    Attributes:
        structure: The model, list or dict that the user passed.
        models: The flattened `structure`.
        logit_readers: By a model's `id`, the function that computes its logits.
        last_activations: By a model's `id`, the name of its last activation.
    """

    def __init__(
        self,
        role: str,
        structure: Any,
        bounds: tuple[float, float] | None = None,
        variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        self.role, self.structure, self.bounds, self._variables = role, structure, bounds, variables
        self.models: list[keras.Model] = keras.tree.flatten(structure)
        expected_type = keras.Layer if variables else keras.Model
        if not self.models or not all(isinstance(model, expected_type) for model in self.models):
            raise TypeError(
                f"The {role} must be a `keras.Model`, or a list or dict of them. "
                f"Received: {structure!r}."
            )
        layers = (layer for model in self.models for layer in get_all_layers(model))
        if any(isinstance(x, keras.layers.TorchModuleWrapper) and x.weights for x in layers):
            raise TypeError(
                f"The {role} holds a `torch.nn.Module`, which cannot be evaluated at trial "
                "weights. Build it from Keras layers, or use `CriticalRateController`."
            )
        self.logit_readers: dict[int, Callable] = {}
        self.last_activations: dict[int, str] = {}
        get_isolated_seed_generator()  # a variable cannot be created in a trace

    @property
    def built(self) -> bool:
        return all(model.built for model in self.models)

    @property
    def variables(self) -> list[keras.Variable]:
        return deduplicate(self._variables or (w for m in self.models for w in m.trainable_weights))

    @property
    def state(self) -> list[keras.Variable]:
        """Every variable that a training step may assign to."""
        return deduplicate([*get_state_variables(self.models), *self.variables])

    def get_model(self, key: Any) -> keras.Model:
        """Returns the model with this index or name. A player of one model needs none."""
        if key is None and len(self.models) == 1:
            return self.models[0]
        keys = self.structure if isinstance(self.structure, Mapping) else range(len(self.models))
        if key not in keys or isinstance(self.structure, keras.Model):
            raise ValueError(f"Select a {self.role}: `net=` one of {list(keys)}.")
        return self.structure[key]

    def read_weights(self) -> list[Tensor]:
        return [backend.read_variable(variable) for variable in self.variables]

    def assign(self, weights: list[Tensor]) -> None:
        for variable, value in zip(self.variables, self.project(weights), strict=True):
            variable.assign(value)

    def project(self, weights: list[Tensor]) -> list[Tensor]:
        """Returns the nearest feasible weights: layer constraints, then the game's bounds."""
        weights = [
            variable.constraint(weight) if variable.constraint else weight
            for variable, weight in zip(self.variables, weights, strict=True)
        ]
        return [ops.clip(weight, *self.bounds) for weight in weights] if self.bounds else weights
