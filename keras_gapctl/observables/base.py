"""The contract between an observable and the network it watches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import keras

from keras_gapctl import backend
from keras_gapctl.backend import Tensor
from keras_gapctl.laws.critical.records import Sighting
from keras_gapctl.optimizers.access import get_optimizer_variables

Watcher = Callable[[Any, float], Sighting]
"""`(batch, rate) -> sighting`, at the live weights, which it leaves as they are."""


@dataclass(frozen=True)
class Subject:
    """What an observable watches.

    Attributes:
        network, optimizer: Those of the player.
        loss: `loss(weights, batch)` is its training loss at other trainable weights, with no
            side effect.
        model: The model that is being trained, of which `network` may be a part.
    """

    network: keras.Model
    optimizer: keras.optimizers.Optimizer
    loss: Callable[[list[Tensor], Any], Tensor]
    model: keras.Model

    def compile(self, function: Callable) -> Callable:
        """Returns `function`, compiled. It may read the model's and the optimizer's variables."""
        variables = [*self.model.variables, *get_optimizer_variables(self.optimizer)]
        return backend.compile_function(function, variables, jit=backend.STATELESS, writes=False)


class Observable(Protocol):
    """A measurement that costs a pass of its own, and so is taken once in `every` updates."""

    @property
    def every(self) -> int: ...

    def watch(self, subject: Subject) -> Watcher: ...
