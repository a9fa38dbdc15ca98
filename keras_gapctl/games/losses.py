"""The named GAN games. `r` and `f` below are the logits of real and generated samples."""

import math

import keras
from keras import ops

from keras_gapctl.backend import Tensor
from keras_gapctl.games.base import Game
from keras_gapctl.games.gan import GanGame

_register = keras.saving.register_keras_serializable("gapctl")


@_register
class Minimax(GanGame):
    """Payoff E log σ(r) + E log(1 - σ(f)), which the generator minimises directly."""

    value, ceiling = -math.log(4), 0.0

    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -ops.mean(ops.softplus(-real)) - ops.mean(ops.softplus(fake))

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -ops.mean(ops.softplus(fake))


@_register
class NonSaturating(Minimax):
    """The minimax payoff, with the generator trained on -E log σ(f)."""

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return ops.mean(ops.softplus(-fake))


@_register
class Hinge(GanGame):
    """Payoff -E max(0, 1 - r) - E max(0, 1 + f), with the generator trained on -E f."""

    value, ceiling = -2.0, 0.0

    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -ops.mean(ops.relu(1 - real)) - ops.mean(ops.relu(1 + fake))

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -ops.mean(fake)


@_register
class LeastSquares(GanGame):
    """Payoff -½E(r - 1)² - ½E f², with the generator trained on ½E(f - 1)²."""

    value, ceiling = -0.25, 0.0

    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -(ops.mean(ops.square(real - 1)) + ops.mean(ops.square(fake))) / 2

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return ops.mean(ops.square(fake - 1)) / 2


@_register
class WassersteinGP(GanGame):
    """Payoff E r - E f less the gradient penalty, with the generator trained on -E f."""

    value, gradient_penalty = 0.0, 10.0

    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return ops.mean(real) - ops.mean(fake)

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -ops.mean(fake)


@_register
class Relativistic(GanGame):
    """Payoff E log σ(r - f) over pairs, with the generator trained on -E log σ(f - r)."""

    value, ceiling = -math.log(2), 0.0

    def payoff_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return -ops.mean(ops.softplus(fake - real))

    def generator_loss_from_logits(self, real: Tensor, fake: Tensor) -> Tensor:
        return ops.mean(ops.softplus(real - fake))


BY_NAME: dict[str, type[GanGame]] = {
    "non_saturating": NonSaturating,
    "minimax": Minimax,
    "hinge": Hinge,
    "least_squares": LeastSquares,
    "wasserstein_gp": WassersteinGP,
    "relativistic": Relativistic,
}


def get(game: str | Game) -> Game:
    """Resolves a game by name.

    Args:
        game: A key of `BY_NAME`, or a `Game`.

    Returns:
        A new instance for a name, and otherwise `game` itself.
    """
    if isinstance(game, Game):
        return game
    if isinstance(game, str) and game in BY_NAME:
        return BY_NAME[game]()
    raise ValueError(
        f"Unknown game {game!r}. Pass one of {', '.join(BY_NAME)}, "
        "or an instance of your own subclass of `gapctl.Game`."
    )
