"""The size of a recurrent layer's hidden state."""

from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import get_all_layers
from keras_gapctl.compat.patching import observe_calls
from keras_gapctl.laws.critical.records import Sighting
from keras_gapctl.observables.base import Subject, Watcher
from keras_gapctl.utils.validation import check_count, check_range

_SATURATED, _EXPLODED = 0.9, 10.0


@dataclass(frozen=True)
class StateNorm:
    """The root mean square of the hidden states that a recurrent layer returns.

    Args:
        layer: The layer's name. By default, the model's first recurrent layer.
        limit: Where the unstable side begins. By default 0.9 for tanh units, which saturate,
            and 10 for others, which explode.
        every: Updates between measurements. Each costs one forward pass.
    """

    layer: str | None = None
    limit: float | None = None
    every: int = 10

    def __post_init__(self) -> None:
        check_count("every", self.every)
        if self.limit is not None:
            check_range("limit", self.limit, 0)

    def watch(self, subject: Subject) -> Watcher:
        layer = self._find(subject.network)
        bounded = getattr(layer.cell, "activation", None) is keras.activations.tanh
        limit = self.limit or (_SATURATED if bounded else _EXPLODED)

        def norm(batch: Any) -> Tensor:
            outputs: list[Tensor] = []
            with observe_calls(layer, "call", lambda result, *_, **__: outputs.append(result)):
                subject.loss(
                    [backend.read_variable(v) for v in subject.network.trainable_weights], batch
                )
            states = ops.cast(keras.tree.flatten(outputs)[0], "float32")
            return ops.sqrt(ops.mean(ops.square(states)))

        compiled = subject.compile(norm)

        def sight(batch: Any, rate: float) -> Sighting:
            value = float(compiled(batch))
            return Sighting(value, value / limit)

        return sight

    def _find(self, network: keras.Model) -> keras.layers.RNN:
        layers = [one for one in get_all_layers(network) if isinstance(one, keras.layers.RNN)]
        for layer in layers:
            if self.layer in (None, layer.name):
                return layer
        named = f" named {self.layer!r}" if self.layer else ""
        raise ValueError(
            f"StateNorm needs a recurrent layer{named}, but {network.name!r} has "
            f"{[layer.name for layer in layers] or 'none'}. Name one, or use another observable."
        )
