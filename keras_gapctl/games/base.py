"""The interface of a two-player game."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import keras

from keras_gapctl.backend import Tensor
from keras_gapctl.compat.models import deduplicate
from keras_gapctl.games.batch import Batch

Loss = Tensor | Mapping[str, Tensor]
"""A scalar, or named scalars that are summed and logged."""


class Game(ABC):
    """A payoff f(x, y) that the generator x minimises and the discriminator y maximises.

    Write the methods in `keras.ops` and draw random numbers from the batch, as in docs/games.md.

    Attributes:
        value: The payoff at equilibrium, if known. It keeps a stalled run's gap away from zero.
        ceiling: The payoff's upper bound, if any. With `value`, it lets the controller detect a
            saturated discriminator.
        generator_bounds, discriminator_bounds: `(low, high)` for every weight of that player.
    """

    value: float | None = None
    ceiling: float | None = None
    generator_bounds: tuple[float, float] | None = None
    discriminator_bounds: tuple[float, float] | None = None
    augment: Any = None
    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        game = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        game._arguments = dict(zip(names, args, strict=False)) | kwargs
        return game

    @abstractmethod
    def payoff(self, generator: Any, discriminator: Any, batch: Batch) -> Loss:
        """Computes the function whose saddle gap is measured.

        Args:
            generator, discriminator: Callables like the Keras models, in the same list or dict.
            batch: The step's data and random numbers.

        Returns:
            A mean over the batch: a scalar, or a dict of scalars that are summed.
        """

    def generator_loss(self, generator: Any, discriminator: Any, batch: Batch) -> Loss:
        return self.payoff(generator, discriminator, batch)

    def discriminator_loss(self, generator: Any, discriminator: Any, batch: Batch) -> Loss:
        payoff = self.payoff(generator, discriminator, batch)
        return keras.tree.map_structure(lambda term: -term, payoff)

    def samples(
        self, generator: Any, discriminator: Any, batch: Batch
    ) -> tuple[Tensor, Tensor] | None:
        """Returns real and generated samples, whose diversity is monitored, or None."""
        return None

    def discriminator_penalty(
        self, generator: Any, discriminator: Any, batch: Batch
    ) -> Tensor | None:
        """Returns what the payoff subtracts to regularize the discriminator, if anything.

        The discriminator's advantage is measured without it, since it need not vanish at `value`.
        """
        return None

    def supervised_loss(self, generator: Any, discriminator: Any, batch: Batch) -> Loss | None:
        """Returns the part of `generator_loss` that needs no discriminator, if there is one.

        Such a generator is never slowed below your rate to wait for the discriminator.
        """
        return None

    def check(self, generator: Any, discriminator: Any, batch: Batch) -> None:  # noqa: B027
        """Raises `ValueError` if the players do not match the data. Runs once, eagerly."""

    @property
    def frozen_nets(self) -> list[keras.Layer]:
        """The layers and models among its attributes. They are saved with it, and never trained."""
        attributes = keras.tree.flatten(list(vars(self).values()))
        return deduplicate(value for value in attributes if isinstance(value, keras.Layer))

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return dict(self._arguments)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})
