"""The unit of control: one optimizer and the weights that it updates."""

from collections.abc import Sequence
from dataclasses import dataclass

import keras

from keras_gapctl.compat.models import deduplicate, get_state_variables


@dataclass(eq=False)
class Player:
    """One optimizer, with its variables and the nets that hold them.

    Attributes:
        name: The prefix of its logs. It is empty in a model with one optimizer.
        role: "generator" or "discriminator", in a game.
    """

    name: str
    nets: Sequence[keras.Layer]
    optimizer: keras.optimizers.Optimizer
    variables: Sequence[keras.Variable]
    role: str = ""

    @property
    def weights(self) -> list[keras.Variable]:
        """Its variables and the other state of its nets."""
        return deduplicate([*get_state_variables(self.nets), *self.variables])

    def prefix_name(self, name: str) -> str:
        """Returns "generator_loss" for "loss", or `name` itself if the player has no name."""
        return f"{self.name}_{name}" if self.name else name


def get_exclusive_ids(player: Player, players: Sequence[Player]) -> set[int]:
    """Returns the `id`s of the variables that only `player` updates, or else of all its own."""
    own = set(map(id, player.variables))
    return own - {id(v) for other in players if other is not player for v in other.variables} or own
